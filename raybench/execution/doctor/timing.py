"""Times an experiment's own steps and evaluations, on the node where this runs."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from raybench.execution.doctor.workload import Unit
from raybench.metrics.table import curve_metrics
from raybench.optimizers.table import method_of
from raybench.runtime.shape import Shape
from raybench.spec.experiment import Metric
from raybench.spec.recipe import Recipe
from raybench.spec.resources import Resources
from raybench.storage.inputs import Inputs

if TYPE_CHECKING:
    from raybench.training.bench import Bench

ENOUGH_SECONDS = 1.0  # for one measurement

_FEWEST_PAIRS = 8
_FEWEST_ON_AN_ACCELERATOR = 512  # which takes as long for a few pairs as for a full batch


class Timings(NamedTuple):
    device: str
    seconds: dict[Unit, float]  # that each takes a slot


def time_units(
    recipes: Mapping[str, Sequence[Recipe]], unpack: Callable[[], Inputs], shape: Shape, resources: Resources
) -> Timings:
    """`recipes` has one for each optimizer, by dataset. Of several processes in a slot, one's share is timed."""
    import torch

    from raybench.training.bench import Bench
    from raybench.training.devices import open_place

    torch.set_num_threads(shape.threads)
    inputs = unpack()
    place, seconds = open_place(shape.device, resources), {}
    for name, own in recipes.items():
        first = inputs.localized(own[0])
        bench = Bench(first.model, inputs.dataset(first.data), place)
        for recipe in own:
            seconds[Unit("step", name, recipe.optimizer)] = _step(bench, inputs.localized(recipe), shape.processes)
        pairs = {split: len(pairs) / shape.processes for split, pairs in bench.dataset.splits.items()}
        objective = _pair(bench, first, [metric for metric in first.metrics if metric.name == first.objective])
        along = _pair(bench, first, in_curve := curve_metrics(first))
        at_last = along if in_curve == first.metrics else _pair(bench, first, first.metrics)
        tested = pairs["test"] + pairs["validation"] * (in_curve != first.metrics)
        seconds[Unit("objective", name)] = objective * pairs["validation"]
        seconds[Unit("metrics", name)] = along * pairs["validation"]
        seconds[Unit("test", name)] = at_last * tested
        del bench  # frees its model before the next is loaded
    return Timings(place.describe(), seconds)


def _step(bench: "Bench", recipe: Recipe, processes: int) -> float:
    from raybench.training.loop import Training

    if method_of(recipe.optimizer).full_batch:  # one step of it is an epoch, which is too long to wait for
        by_batches = recipe.model_copy(update={"optimizer": "sgd", "hyperparameters": {"lr": 1e-3}})
        return _step(bench, by_batches, processes) * max(1, len(bench.examples["train"]) / recipe.train.batch_size)
    share = {"batch_size": math.ceil(recipe.train.batch_size / processes), "schedule": "constant"}
    training = Training(bench, recipe.model_copy(update={"train": recipe.train.model_copy(update=share)}))

    def train(steps: int) -> float:
        started = time.perf_counter()
        training.advance(training.step + steps)
        bench.place.wait()
        return time.perf_counter() - started

    return _seconds_each(train, 1, recipe.steps)


def _pair(bench: "Bench", recipe: Recipe, metrics: Sequence[Metric]) -> float:
    """Seconds to score one validation pair."""
    from raybench.training.bench import Bench

    dataset, settings = bench.dataset, bench.with_room(recipe.generate)
    validation = dataset.splits["validation"]

    def score(pairs: int) -> float:
        sample = replace(dataset, splits=dataset.splits | {"validation": validation.sample(pairs)})
        small = Bench(bench.spec, sample, bench.place, bench.model)
        started = time.perf_counter()
        small.score("validation", metrics, settings)
        return time.perf_counter() - started

    fewest = _FEWEST_PAIRS if bench.place.device.type == "cpu" else _FEWEST_ON_AN_ACCELERATOR
    return _seconds_each(score, min(fewest, len(validation)), len(validation))


def _seconds_each(timed: Callable[[int], float], count: int, most: int) -> float:
    """Does ever more, until it lasts long enough twice running. A first time may have compiled or loaded something."""
    while True:
        seconds = timed(count)
        if seconds >= ENOUGH_SECONDS or count == most:
            seconds = timed(count)
            if seconds >= ENOUGH_SECONDS / 2 or count == most:
                return seconds / count
        count = min(4 * count, most)
