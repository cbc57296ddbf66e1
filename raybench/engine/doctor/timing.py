"""Times an experiment's own steps and evaluations, on the node where this runs."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from raybench.engine.doctor.workload import WorkUnit
from raybench.executors.layout import SlotLayout
from raybench.metrics.registry import curve_metrics
from raybench.optimizers.registry import optimizer_info
from raybench.spec.experiment import Metric
from raybench.spec.recipe import Recipe
from raybench.spec.resources import Resources
from raybench.storage.inputs import Inputs

if TYPE_CHECKING:
    from raybench.training.model_and_data import ModelAndData

ENOUGH_SECONDS = 1.0  # for one measurement

_FEWEST_PAIRS = 8
_FEWEST_ON_AN_ACCELERATOR = 512  # which takes as long for a few pairs as for a full batch


class Timings(NamedTuple):
    device: str
    seconds: dict[WorkUnit, float]  # that each takes a slot


def time_units(
    recipes: Mapping[str, Sequence[Recipe]], unpack: Callable[[], Inputs], layout: SlotLayout, resources: Resources
) -> Timings:
    """`recipes` has one for each optimizer, by dataset. Of several processes in a slot, one's share is timed."""
    import torch

    from raybench.training.accelerators import open_accelerator
    from raybench.training.model_and_data import ModelAndData

    torch.set_num_threads(layout.threads)
    inputs = unpack()
    accelerator, seconds = open_accelerator(layout.device, resources), {}
    for name, own in recipes.items():
        first = inputs.localized(own[0])
        model_and_data = ModelAndData(first.model, inputs.dataset(first.data), accelerator)
        for recipe in own:
            seconds[WorkUnit("step", name, recipe.optimizer)] = _step(
                model_and_data, inputs.localized(recipe), layout.processes
            )
        pairs = {split: len(pairs) / layout.processes for split, pairs in model_and_data.dataset.splits.items()}
        objective = _pair(model_and_data, first, [metric for metric in first.metrics if metric.name == first.objective])
        along = _pair(model_and_data, first, in_curve := curve_metrics(first))
        at_last = along if in_curve == first.metrics else _pair(model_and_data, first, first.metrics)
        tested = pairs["test"] + pairs["validation"] * (in_curve != first.metrics)
        seconds[WorkUnit("objective", name)] = objective * pairs["validation"]
        seconds[WorkUnit("metrics", name)] = along * pairs["validation"]
        seconds[WorkUnit("test", name)] = at_last * tested
        del model_and_data  # frees its model before the next is loaded
    return Timings(accelerator.describe(), seconds)


def _step(model_and_data: "ModelAndData", recipe: Recipe, processes: int) -> float:
    from raybench.training.trainer import Trainer

    if optimizer_info(recipe.optimizer).full_batch:  # one step of it is an epoch, which is too long to wait for
        by_batches = recipe.model_copy(update={"optimizer": "sgd", "hyperparameters": {"lr": 1e-3}})
        return _step(model_and_data, by_batches, processes) * max(
            1, len(model_and_data.examples["train"]) / recipe.train.batch_size
        )
    share = {"batch_size": math.ceil(recipe.train.batch_size / processes), "schedule": "constant"}
    training = Trainer(model_and_data, recipe.model_copy(update={"train": recipe.train.model_copy(update=share)}))

    def train(steps: int) -> float:
        started = time.perf_counter()
        training.train(training.step + steps)
        model_and_data.accelerator.wait()
        return time.perf_counter() - started

    return _seconds_each(train, 1, recipe.steps)


def _pair(model_and_data: "ModelAndData", recipe: Recipe, metrics: Sequence[Metric]) -> float:
    """Seconds to score one validation pair."""
    from raybench.training.model_and_data import ModelAndData

    dataset, settings = model_and_data.dataset, model_and_data.with_output_limit(recipe.generate)
    validation = dataset.splits["validation"]

    def score(pairs: int) -> float:
        sample = replace(dataset, splits=dataset.splits | {"validation": validation.sample(pairs)})
        small = ModelAndData(model_and_data.spec, sample, model_and_data.accelerator, model_and_data.model)
        started = time.perf_counter()
        small.score("validation", metrics, settings)
        return time.perf_counter() - started

    fewest = _FEWEST_PAIRS if model_and_data.accelerator.device.type == "cpu" else _FEWEST_ON_AN_ACCELERATOR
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
