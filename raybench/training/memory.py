"""Running out of a device's memory, and going on with smaller micro-batches."""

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
    """The most tokens that one micro-batch of some work may have. It only ever shrinks."""

    def __init__(self, accelerator: Accelerator, work: str) -> None:
        self.tokens = accelerator.most_tokens
        self._accelerator, self._work = accelerator, work
        self._rows = self._width = 0

    def trying(self, *sides: Sequence[Sequence[int]], copies: int = 1) -> None:
        """Notes the micro-batch that comes next. A beam search holds several `copies` of each row."""
        self._rows, self._width = len(sides[0]), copies * sum(max(map(len, side)) for side in sides)

    def fit(self, attempt: Callable[[], T]) -> T:
        """Repeats `attempt` until it fits.

        It must start afresh each time, and not talk to other workers: they may have room, and not repeat theirs.
        """
        while True:
            try:
                return attempt()
            except torch.OutOfMemoryError:
                pass  # the traceback holds the attempt's tensors until this block ends
            gc.collect()
            self._accelerator.release()
            if self._rows <= 1:
                raise too_large(self._accelerator, f"{self._work} on one example of {self._width:,} tokens")
            self.tokens = max(1, self._rows * self._width // 2)
            log.warning("Out of memory in %s. Micro-batches now have at most %d tokens.", self._work, self.tokens)


def too_large(accelerator: Accelerator, what: str) -> BadSpec:
    return BadSpec(
        "model",
        f"{what} needs more memory than a trial has ({accelerator.describe()}). Lower model.max_source_tokens, "
        "model.max_target_tokens or resources.slots_per_gpu, or use a smaller model or a larger card.",
    )
