"""Times an experiment's own steps and evaluations, on the node where this runs."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from raybench.engine.doctor import gains
from raybench.engine.doctor.workload import WorkUnit
from raybench.executors.layout import SlotLayout
from raybench.metrics.registry import curve_metrics
from raybench.optimizers.registry import optimizer_info
from raybench.spec.metric import Metric
from raybench.spec.recipe import Recipe
from raybench.spec.resources import Resources
from raybench.storage.inputs import Inputs

if TYPE_CHECKING:
    from raybench.training.model_and_data import ModelAndData

ENOUGH_SECONDS = 1.0  # for one measurement

_MIN_PAIRS = 8
_MIN_PAIRS_ON_ACCELERATOR = 512  # which takes as long for a few pairs as for a full batch


class Timings(NamedTuple):
    """What was measured on one device."""

    device: str
    seconds: dict[WorkUnit, float]  # how long one slot takes for each unit
    gains: list[gains.Gains]  # of each model


def time_units(
    recipes: Mapping[str, Sequence[Recipe]], get_inputs: Callable[[], Inputs], layout: SlotLayout, resources: Resources
) -> Timings:
    """Times each unit of work. `recipes` has one recipe for each optimizer, by dataset.

    Where a slot has several processes, one process's shard is timed.
    """
    import torch

    from raybench.training.accelerators import open_accelerator
    from raybench.training.model_and_data import ModelAndData

    torch.set_num_threads(layout.threads)
    inputs = get_inputs()
    accelerator = open_accelerator(layout.device, resources)
    seconds = {}
    gains_by_model = {}
    for name, of_dataset in recipes.items():
        first = inputs.localized(of_dataset[0])
        loaded = ModelAndData(first.model, inputs.dataset(first.data), accelerator)
        for recipe in of_dataset:
            step_seconds = _time_step(loaded, inputs.localized(recipe), layout.processes)
            seconds[WorkUnit("step", name, recipe.optimizer)] = step_seconds
        model = first.model.model_dump_json()
        if model not in gains_by_model:
            gains_by_model[model] = gains.measure(loaded, first)

        pairs = {split: len(pairs) / layout.processes for split, pairs in loaded.dataset.splits.items()}
        objective = [metric for metric in first.metrics if metric.name == first.objective]
        seconds[WorkUnit("objective", name)] = _time_scoring(loaded, first, objective) * pairs["validation"]
        in_curve = curve_metrics(first)
        per_pair = _time_scoring(loaded, first, in_curve)
        seconds[WorkUnit("metrics", name)] = per_pair * pairs["validation"]
        tested_pairs = pairs["test"]
        if in_curve != first.metrics:  # the other metrics then score validation once, along with test
            per_pair = _time_scoring(loaded, first, first.metrics)
            tested_pairs += pairs["validation"]
        seconds[WorkUnit("test", name)] = per_pair * tested_pairs
        del loaded  # frees its model before the next is loaded
    return Timings(accelerator.describe(), seconds, list(gains_by_model.values()))


def _time_step(loaded: "ModelAndData", recipe: Recipe, processes: int) -> float:
    """Returns the seconds of one training step."""
    from raybench.training.trainer import Trainer

    if optimizer_info(recipe.optimizer).full_batch:  # one step of it is an epoch, which is too long to wait for
        by_batches = recipe.model_copy(update={"optimizer": "sgd", "hyperparameters": {"lr": 1e-3}})
        batches_per_epoch = max(1, len(loaded.examples["train"]) / recipe.train.batch_size)
        return _time_step(loaded, by_batches, processes) * batches_per_epoch
    one_worker = {"batch_size": math.ceil(recipe.train.batch_size / processes), "schedule": "constant"}
    trainer = Trainer(loaded, recipe.model_copy(update={"train": recipe.train.model_copy(update=one_worker)}))

    def train(steps: int) -> float:
        started = time.perf_counter()
        trainer.train(trainer.step + steps)
        loaded.accelerator.synchronize()
        return time.perf_counter() - started

    return _seconds_each(train, 1, recipe.steps)


def _time_scoring(loaded: "ModelAndData", recipe: Recipe, metrics: Sequence[Metric]) -> float:
    """Returns the seconds that scoring one validation pair takes."""
    from raybench.training.model_and_data import ModelAndData

    dataset = loaded.dataset
    settings = loaded.with_output_limit(recipe.generate)
    validation = dataset.splits["validation"]

    def score(pairs: int) -> float:
        sample = replace(dataset, splits=dataset.splits | {"validation": validation.sample(pairs)})
        small = ModelAndData(loaded.spec, sample, loaded.accelerator, loaded.model)
        started = time.perf_counter()
        small.score("validation", metrics, settings)
        return time.perf_counter() - started

    min_pairs = _MIN_PAIRS if loaded.accelerator.device.type == "cpu" else _MIN_PAIRS_ON_ACCELERATOR
    return _seconds_each(score, min(min_pairs, len(validation)), len(validation))


def _seconds_each(timed: Callable[[int], float], count: int, max_count: int) -> float:
    """Returns the seconds for each item, raising `count` until `timed(count)` lasts long enough twice in a row.

    Only the second time counts, since the first may have compiled or loaded something.
    """
    while True:
        seconds = timed(count)
        if seconds >= ENOUGH_SECONDS or count == max_count:
            seconds = timed(count)
            if seconds >= ENOUGH_SECONDS / 2 or count == max_count:
                return seconds / count
        count = min(4 * count, max_count)
