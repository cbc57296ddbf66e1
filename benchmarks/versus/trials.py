"""Trials an hour on one card: whole trainings at random learning rates, in batches of 16, with three evaluations each.

raybench runs a random search with its default resources, and a peer runs one trial after another. Each side is timed
from the start of its first trial, before it loads its model, to the end of its last.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from raybench.results.index import FolderIndex
from raybench.spec import loading
from raybench.spec.experiment import ExperimentSpec
from versus import work
from versus.pool import TRIALS
from versus.turns import Turns
from versus.work import Setting

BATCH_SIZE, EVALS = 16, 3
LSTM_OUTPUT = 30  # the most tokens that are decoded for a validation pair


class Trials(NamedTuple):
    """One round's work."""

    steps: int
    rates: tuple[float, float]  # narrow enough that no trial diverges, which would end it early
    own_count: int
    peer_count: int  # fewer, since its rate doesn't depend on it
    validation_pairs: int

    @classmethod
    def of_t5(cls, setting: Setting) -> "Trials":
        """Three epochs of FLORES, judged by the validation loss."""
        return cls(300, (3e-5, 3e-4), 48, 3, 201) if setting.gpu else cls(3, (3e-5, 3e-4), 2, 1, 8)

    @classmethod
    def of_lstm(cls, setting: Setting) -> "Trials":
        """Judged by greedy BLEU, since JoeyNMT decodes at every validation."""
        return cls(600, (5e-4, 3e-3), 48, 3, 1014) if setting.gpu else cls(6, (5e-4, 3e-3), 2, 1, 32)

    def peer_rates(self, seed: int) -> list[float]:
        low, high = self.rates
        dice = random.Random(seed)
        return [low * (high / low) ** dice.random() for _ in range(self.peer_count)]

    def search(self, spec: ExperimentSpec, optimizer: str, **overrides: Any) -> ExperimentSpec:
        """Returns a spec's random search."""
        searched = {
            "data.limit": {"validation": self.validation_pairs, "test": 1},
            "optimizers": [{"name": optimizer, "space": {"lr": {"log": list(self.rates)}}}],
            "modes": ["basic"],
            "strategies": ["random"],
            "seeds": 1,
            "train": {"steps": self.steps, "batch_size": BATCH_SIZE, "evals": EVALS},
            "search.budget": self.own_count,
        }
        return loading.load(spec, searched | overrides)


def t5_spec(setting: Setting) -> ExperimentSpec:
    return Trials.of_t5(setting).search(setting.t5("flores", BATCH_SIZE), "adamw")


def t5(turns: Turns, setting: Setting) -> None:
    _run(turns, setting, t5_spec(setting), Trials.of_t5(setting))


def lstm(turns: Turns, setting: Setting) -> None:
    trials = Trials.of_lstm(setting)
    bleu = {"metrics": ["bleu_tokenized"], "search.objective": "bleu_tokenized", "generate.max_new_tokens": LSTM_OUTPUT}
    _run(turns, setting, trials.search(setting.lstm(), "adam", **bleu), trials)


def _run(turns: Turns, setting: Setting, spec: ExperimentSpec, trials: Trials) -> None:
    if not setting.gpu:
        spec = loading.load(spec, {"resources.slots": 1, "resources.threads": 1})  # as the peer has
    for _ in range(work.ROUNDS):
        turns.begin()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path, out = Path(folder) / "spec.yaml", Path(folder) / "out"
            path.write_text(loading.to_yaml(spec))
            started = time.time()
            subprocess.run([sys.executable, "-m", "raybench", "run", path, "--out", out], check=True)
            whole_seconds = time.time() - started
            results = FolderIndex.read(out)
        if sum(job.trained for job in results.work) != trials.own_count * trials.steps:
            sys.exit("Some of raybench's trials ended early, so its rate would be too high.")
        seconds = max(job.ended for job in results.work if job.trained) - min(job.started for job in results.work)
        turns.figures[TRIALS].append(3600 * trials.own_count / seconds)
        turns.figures["seconds of those trials"].append(seconds)
        turns.figures["seconds of the whole command"].append(whole_seconds)
        turns.figures["slots"].append(len({job.slot for job in results.work}))
