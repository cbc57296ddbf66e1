"""Trains at one learning rate after another, and keeps each validation curve, so that none is trained twice.

The curves are JSON Lines that `raybench replay` reads. Several processes may add to one file.
"""

import json
import logging
import math
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from raybench.replay.reading import CurveLine
from raybench.search.curves import Curve
from raybench.spec import loading
from raybench.spec.experiment import ExperimentSpec

# Each corpus, below the folder of corpora that docs/development.md lists.
CORPORA: dict[str, dict[str, Any]] = {
    "multi30k": {"path": "multi30k/raw", "source": "en", "target": "de"},
    "wmt": {"path": "wmt_de_en/newstest2014", "source": "de", "target": "en"},
    "scitldr": {"path": "scitldr"},
    "xsum": {"path": "xsum/validation.jsonl"},
    "samsum": {"path": "samsum"},
    "iwslt": {
        "path": "iwslt2017",
        "source": "en",
        "target": "fr",
        "splits": {"train": ["tst2010", "tst2011", "tst2012"], "validation": "dev2010", "test": "tst2015"},
    },
}
# Texts are cut short, so that two cores can afford hundreds of trainings.
MODELS: dict[str, dict[str, Any]] = {
    "lstm": {"family": "lstm", "layers": 1, "encoder": "uni", "vocabulary_size": 1000, "max_source_tokens": 32},
    "t5": {"family": "t5", "max_source_tokens": 32},
}
TARGET_TOKENS = 24
VALIDATION_PAIRS = {"lstm": 128, "t5": 16}


class Training(NamedTuple):
    """All that determines a training, besides its optimizer and learning rate."""

    family: str
    corpus: str
    steps: int
    batch_size: int
    units: int = 0  # of an LSTM
    evals: int = 1
    schedule: str = "constant"
    seed: int = 1
    rank: int = 0  # of a LoRA adapter, if there is one
    alpha: int = 0

    def __str__(self) -> str:
        return "/".join(map(str, self if self.rank else self[:-2]))

    def spec(self, corpora: Path, optimizer: str) -> ExperimentSpec:
        corpus = CORPORA[self.corpus]
        limit = {"train": 4000, "validation": VALIDATION_PAIRS[self.family], "test": 8}
        model = MODELS[self.family] | {"max_target_tokens": TARGET_TOKENS}
        if self.rank:
            model["lora"] = {"rank": self.rank, "alpha": self.alpha}
        train = {"steps": self.steps, "batch_size": self.batch_size, "evals": self.evals, "schedule": self.schedule}
        return loading.load(
            {
                "data": corpus | {"path": str(corpora / corpus["path"]), "limit": limit},
                "model": model | ({"units": self.units} if self.units else {}),
                "optimizers": [optimizer],
                "seeds": [self.seed],
                "train": train,
                "metrics": [],
            }
        )


class Recorder:
    """Gives the curves of one training, from the file if they are there."""

    def __init__(self, training: Training, corpora: Path, file: Path) -> None:
        self.training = training
        self._corpora = corpora
        self._file = file
        self._curves: dict[tuple[str, float], Curve] = {}
        for text in file.read_text().splitlines() if file.exists() else []:
            line = CurveLine.model_validate_json(text)
            task, _, optimizer = line.task.rpartition("/")
            if task == str(training):
                self._curves[optimizer, float(line.params["lr"] or 0)] = line.to_curve()

    def curve(self, optimizer: str, rate: float) -> Curve:
        if (optimizer, rate) not in self._curves:
            steps, losses = self._train(optimizer, rate)
            line = {"task": f"{self.training}/{optimizer}", "params": {"lr": rate}, "steps": steps, "curve": losses}
            with self._file.open("a") as file:
                file.write(json.dumps(line, separators=(",", ":")) + "\n")
            self._curves[optimizer, rate] = CurveLine.model_validate(line).to_curve()
        return self._curves[optimizer, rate]

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        """The checked spec, and its model with its data."""
        import torch

        from raybench.engine.plan import prepare
        from raybench.training.accelerators import Accelerator
        from raybench.training.model_and_data import ModelAndData

        torch.set_num_threads(1)
        logging.getLogger("raybench").setLevel(logging.ERROR)
        spec, datasets, _ = prepare(self.training.spec(self._corpora, "sgd"))
        [dataset] = datasets.values()
        return spec, ModelAndData(spec.model, dataset, Accelerator(torch.device("cpu")))

    def _train(self, optimizer: str, rate: float) -> tuple[list[int], list[float | None]]:
        from raybench.engine.plan import recipe_for
        from raybench.engine.spaces import optimizer_entries
        from raybench.training.trainer import Trainer

        spec, loaded = self._loaded
        [entry] = optimizer_entries(self.training.spec(self._corpora, optimizer))
        recipe = recipe_for(spec, loaded.dataset, entry, self.training.seed).with_params({"lr": rate})
        trainer = Trainer(loaded, recipe)
        losses: list[float | None] = []
        for step in recipe.grid:
            trainer.train(step)
            loss = trainer.evaluate(recipe.metrics).scores.get("loss", math.inf)
            losses.append(round(loss, 4) if math.isfinite(loss) else None)
            if losses[-1] is None:
                break
        return recipe.grid[: len(losses)], losses


@cache
def recorder(training: Training, corpora: Path, file: Path) -> Recorder:
    """Returns this process's recorder of a training, so that its model is loaded once."""
    return Recorder(training, corpora, file)
