"""Chooses each step's batch, and splits a batch into micro-batches that waste little on padding."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import numpy.typing as npt

from raybench.models.contract import Example


@lru_cache(maxsize=1)
def _epoch_order(count: int, seed: int, epoch: int) -> npt.NDArray[np.int64]:
    # The legacy generator is the one whose stream NumPy promises to keep.
    return np.random.RandomState([seed, epoch]).permutation(count)


def batch_at(examples: Sequence[Example], batch_size: int, seed: int, step: int) -> list[Example]:
    """Returns the batch of a step, which depends on the seed and the step alone. An epoch may end on a short batch."""
    epoch, index = divmod(step, math.ceil(len(examples) / batch_size))
    order = _epoch_order(len(examples), seed, epoch)
    return [examples[i] for i in order[index * batch_size : (index + 1) * batch_size]]


def count_target_tokens(examples: Sequence[Example]) -> int:
    return sum(len(example.target) for example in examples)


def micro_batches(batch: Sequence[Example], overhead: int, max_tokens: int) -> list[list[Example]]:
    """Sorts a batch by length, and splits it to minimize the padded tokens plus `overhead` for each micro-batch.

    No micro-batch has more than `max_tokens` with its padding, unless one example does.
    """
    ordered = sorted(batch, key=lambda example: len(example.source) + len(example.target))
    if not ordered:
        return []
    lengths = np.array([(len(example.source), len(example.target)) for example in ordered])
    padded_tokens = len(ordered) * lengths.max(0).sum()
    if padded_tokens <= min(lengths.sum() + overhead, max_tokens):
        return [ordered]  # no split could save more padding than its overhead

    # cost[end] is the least cost of the first `end` examples, and sizes[end] the size of their last micro-batch.
    cost = np.zeros(len(ordered) + 1)
    sizes = [0]
    for end in range(1, len(ordered) + 1):
        # tokens[k] is the padded size of a last micro-batch of k + 1 examples.
        backwards = lengths[:end][::-1][: max(1, max_tokens // lengths[end - 1].sum())]
        tokens = np.maximum.accumulate(backwards).sum(1) * np.arange(1, len(backwards) + 1)
        tokens = tokens[: max(1, (tokens <= max_tokens).sum())]
        options = cost[:end][::-1][: len(tokens)] + tokens + overhead
        cost[end] = options.min()
        sizes.append(int(options.argmin()) + 1)

    parts = []
    end = len(ordered)
    while end:
        parts.append(ordered[end - sizes[end] : end])
        end -= sizes[end]
    return parts
