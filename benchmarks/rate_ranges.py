"""Does each optimizer's range of learning rates hold its best one?

    python benchmarks/rate_ranges.py lstm MULTI30K_TOK_FOLDER
    python benchmarks/rate_ranges.py t5 SAMSUM_FOLDER [OPTIMIZER ...]

It trains briefly at evenly spaced learning rates over each range, ends included, and prints the validation losses.
The range holds the best learning rate if one inside it beats both ends.
"""

import argparse
import math
from typing import Any

import torch

from raybench.engine.plan import prepare, recipe_for
from raybench.optimizers.registry import OPTIMIZERS
from raybench.spec import loading
from raybench.training.accelerators import Accelerator
from raybench.training.model_and_data import ModelAndData
from raybench.training.trainer import Trainer

SPECS: dict[str, dict[str, Any]] = {
    "lstm": {
        "data": {
            "source": "de",
            "target": "en",
            "limit": {"train": 4000, "validation": 200},
            "validation_sample": "by_seed",
        },
        "model": {"family": "lstm", "units": 32, "vocabulary": "words", "vocabulary_size": 500, "max_train_tokens": 14},
        "train": {"steps": 100, "batch_size": 16, "evals": 1},
    },
    "t5": {
        "data": {"limit": {"train": 400, "validation": 16}, "validation_sample": "by_seed"},
        "model": {"family": "t5", "max_source_tokens": 64, "add_characters": False},
        "train": {"steps": 8, "batch_size": 2, "evals": 1},
    },
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=SPECS)
    parser.add_argument("corpus")
    parser.add_argument("optimizers", nargs="*", default=[n for n, row in OPTIMIZERS.items() if not row.full_batch])
    parser.add_argument("--points", type=int, default=5)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    overrides = {"data.path": arguments.corpus, "optimizers": arguments.optimizers, "metrics": []}
    spec, datasets, optimizers = prepare(loading.load(SPECS[arguments.family], overrides))
    [dataset] = datasets.values()
    model_and_data = ModelAndData(spec.model, dataset, Accelerator(torch.device("cpu")))
    for optimizer in optimizers:
        recipe, losses = recipe_for(spec, dataset, optimizer, seed=1), {}
        for point in range(arguments.points):
            rate = optimizer.info.space["lr"].at(point / (arguments.points - 1))
            training = Trainer(model_and_data, recipe.with_params({"lr": rate}))
            training.train(recipe.steps)
            losses[rate] = training.evaluate(recipe.metrics).scores.get("loss", math.inf)
        inside = 0 < list(losses).index(min(losses, key=losses.__getitem__)) < arguments.points - 1
        tried = "  ".join(f"{rate:.0e}: {loss:6.3f}" for rate, loss in losses.items())
        print(f"{optimizer.entry.name:<20}{'inside' if inside else 'AT AN END':<11}{tried}", flush=True)
