"""Measures how busy a trial keeps its card, and the most memory that one takes. It needs a process of its own."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import psutil
import torch

from raybench.corpora.dataset import Dataset, Pairs
from raybench.spec.recipe import Recipe
from raybench.spec.resources import Device, Resources
from raybench.storage.inputs import Inputs
from raybench.training.accelerators import Accelerator, open_accelerator
from raybench.training.accelerators.card import Card
from raybench.training.checkpoints import Snapshot
from raybench.training.model_and_data import ModelAndData
from raybench.training.trainer import Trainer

_WARM_UP_STEPS = 30  # in which most shapes of micro-batch are met
_MEASURED_STEPS = 10
_WARM_UP_SECONDS = 10  # after which a slow model takes fewer steps


class TrialLoad(NamedTuple):
    """What one trial asks of a card and of its host."""

    busy: float  # the share of a training step in which the card works
    card_bytes: float  # at the peak of the largest trial
    available_bytes: float  # of the card
    host_bytes: float


def measure(
    trials: Sequence[tuple[Recipe, Recipe]],
    device: Device,
    resources: Resources,
    card: Card,
    get_inputs: Callable[[], Inputs],
) -> TrialLoad | None:
    """`trials` are pairs of a usual trial, which is timed, and the largest, which is run on the longest texts.

    It returns None for a card that admits only one process.
    """
    if card.is_exclusive():
        return None
    torch.set_num_threads(1)
    inputs = get_inputs()
    accelerator = open_accelerator(device, resources)
    available_bytes = card.available_bytes()
    shares = []
    host_bytes = 0
    for usual, largest in trials:
        dataset = inputs.dataset(usual.data)
        shares.append(_busy_share(inputs.localized(usual), dataset, accelerator, card))
        _free(accelerator)
        host_bytes = max(host_bytes, _run_on_longest_texts(inputs.localized(largest), dataset, accelerator))
        _free(accelerator)
    card_bytes = available_bytes if card.has_run_out_of_memory() else card.peak_bytes()
    return TrialLoad(statistics.mean(shares), card_bytes, available_bytes, host_bytes)


def _free(accelerator: Accelerator) -> None:
    gc.collect()
    accelerator.empty_cache()


def _busy_share(recipe: Recipe, dataset: Dataset, accelerator: Accelerator, card: Card) -> float:
    """The same steps are timed and then profiled, since the profiler slows the host."""
    trainer = Trainer(ModelAndData(recipe.model, dataset, accelerator), recipe)
    started = time.perf_counter()
    for step in range(min(_WARM_UP_STEPS, recipe.length)):
        trainer.train(step + 1)
        if time.perf_counter() - started > _WARM_UP_SECONDS:
            break
    steps = min(trainer.step, _MEASURED_STEPS)

    def train() -> None:
        trainer.step = 0  # the batches whose shapes it has met
        trainer.train(steps)
        accelerator.synchronize()

    accelerator.synchronize()
    started = time.perf_counter()
    train()
    seconds = time.perf_counter() - started
    busy_seconds = card.busy_seconds(train)
    if not busy_seconds:
        raise RuntimeError("torch's profiler saw no work on the card")
    return min(1.0, busy_seconds / seconds)


def _run_on_longest_texts(recipe: Recipe, dataset: Dataset, accelerator: Accelerator) -> int:
    """Trains and scores, so that the card's memory reaches its peak. Returns the bytes that the host then holds."""
    whole = ModelAndData(recipe.model, dataset, accelerator)
    train = dataset.splits["train"]
    filling = 2 * math.ceil(accelerator.micro_batch_tokens / len(whole.examples["train"].longest.source))
    scored = _longest(train, min(filling, max(len(dataset.splits["validation"]), len(dataset.splits["test"]))))
    batch = _longest(train, recipe.train.batch_size)
    longest = replace(dataset, splits={**dataset.splits, "train": batch, "validation": scored})
    loaded = ModelAndData(recipe.model, longest, accelerator, whole.model)

    trainer = Trainer(loaded, recipe)
    trainer.train(min(2, recipe.length))  # the second has the optimizer's state beside its activations
    loaded.score("validation", recipe.metrics, whole.with_output_limit(recipe.generate))
    held = trainer.evaluated_weights(), Snapshot.of(trainer.state_dict(), copy=False)
    host_bytes = psutil.Process().memory_info().rss
    del held
    return int(host_bytes)


def _longest(pairs: Pairs, count: int) -> Pairs:
    characters = pairs.column("source_length") + pairs.column("target_length")
    return pairs.take(np.sort(np.argsort(characters, kind="stable")[-count:]))
