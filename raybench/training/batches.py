"""Which examples make each step's batch, and how a batch is cut to waste little on padding."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import numpy.typing as npt

from raybench.models.contract import Example


@lru_cache(maxsize=1)
def _order(examples: int, seed: int, epoch: int) -> npt.NDArray[np.int64]:
    # The legacy generator is the one whose stream NumPy promises to keep.
    return np.random.RandomState([seed, epoch]).permutation(examples)


def batch_at(examples: Sequence[Example], batch_size: int, seed: int, step: int) -> list[Example]:
    """Depends on the seed and the step alone, so the step is the data position. An epoch may end on a short batch."""
    epoch, index = divmod(step, math.ceil(len(examples) / batch_size))
    return [examples[i] for i in _order(len(examples), seed, epoch)[index * batch_size : (index + 1) * batch_size]]


def micro_batches(batch: Sequence[Example], overhead: int, most_tokens: int) -> list[list[Example]]:
    """Sorts by length, and cuts where the padded tokens, plus `overhead` for each piece, are fewest.

    No piece has more than `most_tokens` with its padding, unless one example does.
    """
    ordered = sorted(batch, key=lambda example: len(example.source) + len(example.target))
    lengths = np.array([(len(example.source), len(example.target)) for example in ordered])
    if not ordered or len(ordered) * lengths.max(0).sum() <= min(lengths.sum() + overhead, most_tokens):
        return [ordered] if ordered else []  # no cut could pay for itself

    # cost[end] is the least cost of the first `end` examples, and sizes[end] the size of their last piece.
    cost, sizes = np.zeros(len(ordered) + 1), [0]
    for end in range(1, len(ordered) + 1):
        backwards = lengths[:end][::-1][: max(1, most_tokens // lengths[end - 1].sum())]
        tokens = np.maximum.accumulate(backwards).sum(1) * np.arange(1, len(backwards) + 1)
        tokens = tokens[: max(1, (tokens <= most_tokens).sum())]
        options = cost[:end][::-1][: len(tokens)] + tokens + overhead
        cost[end] = options.min()
        sizes.append(int(options.argmin()) + 1)

    pieces, end = [], len(ordered)
    while end:
        pieces.append(ordered[end - sizes[end] : end])
        end -= sizes[end]
    return pieces
