"""A whole search of AdamW's learning rate for T5-small on SAMSum, from the command on, with all cores.

Both sides have the same space, batches and validation pairs, and no dropout. The peer's rates are seeded random draws,
as Optuna's first ten are, and it runs all its trials. raybench then runs `auto` until one of its evaluations is within
the margin of the peer's best, or for as long as the peer took.
"""

import json
import math
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import joblib

import raybench
from raybench.results.index import FolderIndex
from raybench.search.problem import Problem
from raybench.spec import loading
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.report import LOSS_MARGIN
from versus import work
from versus.work import Setting

RATES, BATCH_SIZE, EVALS, VALIDATION_PAIRS = (1e-5, 1e-2), 8, 3, 32


class Seen(NamedTuple):
    """An evaluation."""

    loss: float
    trial: int
    step: int
    seconds: float  # since its side's command


def spec_for(setting: Setting, seed: int, steps: int) -> ExperimentSpec:
    slots = 1 if setting.gpu else joblib.cpu_count()
    overrides = {
        "data.limit": {"train": steps * BATCH_SIZE, "validation": VALIDATION_PAIRS, "test": 1},
        "data.validation_sample": "by_seed",
        "model.dropout": 0,
        "optimizers": [{"name": "adamw", "fixed": {"weight_decay": 0}, "space": {"lr": {"log": list(RATES)}}}],
        "seeds": seed,
        "train": {"steps": steps, "batch_size": BATCH_SIZE, "evals": EVALS},
        "search": {"parallel": slots},
        "resources.slots": slots,
    }
    return loading.load(setting.t5("samsum", BATCH_SIZE), overrides)


def race(setting: Setting, seed: int, steps: int, trials: int, log: Path) -> dict[str, float]:
    spec = spec_for(setting, seed, steps)
    # The MLflow writer of an interrupted run may still be closing its runs when the folder goes.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        theirs, whole = _peer(setting, spec, trials, Path(scratch), log)
        target = min(theirs)
        ours, busy = _ours(spec, target.loss + LOSS_MARGIN, whole, Path(scratch), log)
    print(f"The peer: {theirs}\nraybench: {ours}", file=sys.stderr)
    best = min(ours)
    reached = best.seconds if best.loss <= target.loss + LOSS_MARGIN else math.nan
    return {
        "the peer's best loss": target.loss,
        "its trial": target.trial + 1,
        "found after, seconds": target.seconds,
        "the peer's whole search": whole,
        "our best loss": best.loss,
        "our trial": best.trial + 1,
        "reached after, seconds": reached,
        "ratio": target.seconds / reached,
        "ratio to its whole search": whole / reached,
        "the peer's first evaluation, seconds": theirs[0].seconds,
        "the peer's seconds for each later one": (theirs[-1].seconds - theirs[0].seconds) / (len(theirs) - 1),
        "our first evaluation, seconds": ours[0].seconds,
        "a slot's busy seconds for each": busy / len(ours),
        "our evaluations": len(ours),
    }


def _peer(setting: Setting, spec: ExperimentSpec, trials: int, folder: Path, log: Path) -> tuple[list[Seen], float]:
    """Also gives the seconds of its whole search. It is handed its tokens."""
    from raybench.training.batches import batch_at

    [seed], steps, examples = spec.search_seeds, spec.train.steps or 0, work.tokenized(spec)
    validation = sorted(examples["validation"], key=lambda example: len(example.source))
    stream = Problem(spec.optimizers[0].space, seed, [steps], 0)
    task = {
        "pretrained": setting.pretrained,
        "gpu": setting.gpu,
        "train": [batch_at(examples["train"], BATCH_SIZE, seed, step) for step in range(steps)],
        "validation": [validation[at : at + BATCH_SIZE] for at in range(0, len(validation), BATCH_SIZE)],
        "eval_steps": steps // EVALS,
        "rates": [stream.draw(number)["lr"] for number in range(trials)],
    }
    (folder / "task.json").write_text(json.dumps(task))
    with log.open("a") as file:
        started = time.time()
        if subprocess.run([sys.executable, "-m", "versus.optuna_search", folder], stdout=file, stderr=file).returncode:
            sys.exit(f"The peer failed:\n{log.read_text()[-4000:]}")
    found = json.loads((folder / "evaluations.json").read_text())
    return [Seen(loss, trial, step, at - started) for loss, trial, step, at in found], time.time() - started


def _ours(spec: ExperimentSpec, target: float, seconds: float, folder: Path, log: Path) -> tuple[list[Seen], float]:
    """Also gives the seconds that the slots spent in training and evaluating."""
    (folder / "spec.yaml").write_text(loading.to_yaml(spec))
    command = [sys.executable, "-m", "raybench", "run", f"{folder}/spec.yaml", "--out", f"{folder}/out"]
    found: dict[tuple[str, int], Seen] = {}
    started, size, busy = time.time(), 0, 0.0
    with log.open("a") as file, subprocess.Popen(command, stdout=file, stderr=file) as run:
        while all(seen.loss > target for seen in found.values()) and time.time() - started < seconds:
            if run.poll():
                sys.exit(f"raybench failed:\n{log.read_text()[-4000:]}")
            if run.returncode == 0:
                break
            time.sleep(0.5)
            with suppress(raybench.BadInput, FileNotFoundError):  # it has written nothing yet
                previous_size = size
                size = (folder / "out/journal.jsonl").stat().st_size
                if size == previous_size:
                    continue
                results, now = FolderIndex.read(folder / "out"), time.time() - started
                for key, trial in results.underway.items():
                    for new in (e for e in results.evaluations(key) if (key, e.step) not in found):
                        found[key, new.step] = Seen(new.scores.get("loss", math.inf), trial.number, new.step, now)
                        busy += new.train_seconds + new.eval_seconds
        run.send_signal(signal.SIGTERM)
    return list(found.values()), busy
