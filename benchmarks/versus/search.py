"""A whole search of AdamW's rate for T5-small on SAMSum, from the command on, with all cores.

Both sides have the same range, batches and validation pairs. The peer runs all its trials. raybench then runs until one
of its evaluations is as good as the peer's best, or for as long as the peer took.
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
from typing import Any

import joblib

import raybench
from raybench.spec import loading
from raybench.spec.experiment import Experiment
from versus import work
from versus.work import Setting

RATES, BATCH_SIZE, EVALS, VALIDATION_PAIRS = (1e-5, 1e-2), 8, 3, 32


def spec_for(setting: Setting, seed: int, steps: int) -> Experiment:
    slots = 1 if setting.gpu else joblib.cpu_count()
    overrides = {
        "data.limit": {"train": steps * BATCH_SIZE, "validation": VALIDATION_PAIRS, "test": 1},
        "optimizers": [{"name": "adamw", "fixed": {"weight_decay": 0}, "space": {"lr": {"log": list(RATES)}}}],
        "seeds": seed,
        "train": {"steps": steps, "batch_size": BATCH_SIZE, "evals": EVALS},
        "search": {"budget": 100, "parallel": slots},
        "resources.slots": slots,
    }
    return loading.load(setting.t5("samsum", BATCH_SIZE), overrides)


def race(setting: Setting, seed: int, steps: int, trials: int, log: Path) -> dict[str, float]:
    # The MLflow writer of an interrupted run may still be closing its runs when the folder goes.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, log.open("a") as file:
        folder, started = Path(scratch), time.time()
        arguments = json.dumps([str(setting.corpora), setting.pretrained, setting.gpu, seed, steps, trials, scratch])
        subprocess.run([sys.executable, "-m", "versus.search", arguments], stdout=file, stderr=file, check=True)
        whole = time.time() - started
        target, found = min(json.loads((folder / "evaluations.json").read_text()))

        (folder / "spec.yaml").write_text(loading.to_yaml(spec_for(setting, seed, steps)))
        command = [sys.executable, "-m", "raybench", "run", f"{folder}/spec.yaml", "--out", f"{folder}/out"]
        figures = {"peer's best loss": target, "found after": found - started, "whole search": whole}
        best, started, journal, seen = math.inf, time.time(), folder / "out/journal.jsonl", 0
        with subprocess.Popen(command, stdout=file, stderr=file) as run:
            while best > target and time.time() - started < whole and run.poll() is None:
                time.sleep(0.5)
                with suppress(raybench.BadInput, FileNotFoundError):  # it has written nothing yet
                    if (size := journal.stat().st_size) > seen:
                        results, seen = raybench.load_results(folder / "out"), size
                        losses = (e.scores.get("loss") for key in results.underway for e in results.evaluations(key))
                        best = min(filter(None, losses), default=math.inf)
            reached = time.time() - started if best <= target else math.nan
            run.send_signal(signal.SIGTERM)
    return figures | {"our best loss": best, "reached after": reached, "ratio": figures["found after"] / reached}


def _peer(setting: Setting, seed: int, steps: int, trials: int, folder: str) -> None:
    import optuna
    import transformers

    from raybench.training.batches import batch_at
    from versus.huggingface import trainer_for

    examples, evaluations = work.tokenized(spec_for(setting, seed, steps)), []
    validation = sorted(examples["validation"], key=lambda example: len(example.source))

    class Trainer(transformers.Seq2SeqTrainer):
        """Its own validation loss is a mean of batches' means. This is the mean over tokens, as raybench's is."""

        def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
            loss, *rest = super().prediction_step(model, inputs, *args, **options)
            share = (inputs["labels"] != -100).sum() / work.target_tokens([validation])
            return loss * share * math.ceil(len(validation) / BATCH_SIZE), *rest

    def objective(metrics: dict[str, float]) -> float:
        if math.isfinite(metrics["eval_loss"]):
            evaluations.append((metrics["eval_loss"], time.time()))
        return metrics["eval_loss"]

    batches = [batch_at(examples["train"], BATCH_SIZE, seed, step) for step in range(steps)]
    Trainer(
        **trainer_for(setting, batches, folder, eval_strategy="steps", eval_steps=steps // EVALS, seed=seed),
        eval_dataset=[validation[at : at + BATCH_SIZE] for at in range(0, len(validation), BATCH_SIZE)],  # type: ignore[arg-type]
    ).hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", *RATES, log=True)},
        objective,
        n_trials=trials,
        backend="optuna",
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),  # by default it would prune none of the first five
    )
    Path(folder, "evaluations.json").write_text(json.dumps(evaluations))


if __name__ == "__main__":
    corpora, pretrained, gpu, *rest = json.loads(sys.argv[1])
    _peer(Setting(Path(corpora), pretrained, gpu), *rest)
