"""Recovers from running out of a device's memory, by going on with smaller micro-batches."""

import gc
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from raybench.errors import BadSpec
from raybench.training.accelerators import Accelerator

T = TypeVar("T")

log = logging.getLogger(__name__)


class MicroBatchLimit:
    """The most tokens that a micro-batch may have in training, evaluation or decoding. It only ever shrinks."""

    def __init__(self, accelerator: Accelerator, activity: str) -> None:
        self.tokens = accelerator.micro_batch_tokens
        self._accelerator = accelerator
        self._activity = activity  # names it in messages, as in "training"
        self._rows = self._width = 0

    def record_shape(self, *sides: Sequence[Sequence[int]], copies: int = 1) -> None:
        """Records the size of the next micro-batch, in case it doesn't fit. Beam search holds `copies` of each row."""
        self._rows = len(sides[0])
        self._width = copies * sum(max(map(len, side)) for side in sides)

    def run(self, attempt: Callable[[], T]) -> T:
        """Returns what `attempt` returns. Each time that runs out of memory, it halves the limit and tries again.

        `attempt` must start afresh each time, and make no collective call: other workers may not repeat theirs.
        """
        while True:
            try:
                return attempt()
            except torch.OutOfMemoryError:
                pass  # the traceback holds the attempt's tensors until this block ends
            gc.collect()
            self._accelerator.empty_cache()
            if self._rows <= 1:
                raise out_of_memory_error(
                    self._accelerator, f"{self._activity} on one example of {self._width:,} tokens"
                )
            self.tokens = max(1, self._rows * self._width // 2)
            log.warning("Out of memory in %s. Micro-batches now have at most %d tokens.", self._activity, self.tokens)


def out_of_memory_error(accelerator: Accelerator, what: str) -> BadSpec:
    """Returns the error for work that no smaller micro-batch would make fit."""
    return BadSpec(
        "model",
        f"{what} needs more memory than a trial has ({accelerator.describe()}). Lower model.max_source_tokens, "
        "model.max_target_tokens or resources.slots_per_gpu, or use a smaller model or a larger card.",
    )
