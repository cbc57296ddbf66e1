"""Fits micro-batches into a few fixed shapes, for a device that compiles a program for each shape that it meets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from raybench.models.contract import Example, Ids, Padded

_MIN_WIDTH = 16  # tokens


class BatchShape(NamedTuple):
    """The size of a padded batch."""

    rows: int
    source: int  # tokens
    target: int  # tokens


class FixedShapes:
    """At most nine shapes: three source widths by three target widths, with one number of rows for each pair."""

    def __init__(self, largest: BatchShape, max_widths: tuple[int, int], max_tokens: int, chips: int) -> None:
        """No batch may have more rows or longer ones than `largest`. `max_tokens` is the limit for each chip."""
        self._source_widths = _widths(largest.source, max_widths[0])
        self._target_widths = _widths(largest.target, max_widths[1])
        self._rows = largest.rows
        self._max_tokens = max_tokens
        self._chips = chips

    def for_lengths(self, source: int, target: int = 0) -> BatchShape:
        """Returns the smallest shape for rows of these lengths. Without a target, the shape is for decoding."""
        source = next(width for width in self._source_widths if width >= source)
        if target:
            target = next(width for width in self._target_widths if width >= target)
        # Equal parts leave the fewest filler rows: 64 rows with room for 60 are 32 and 32.
        rows_per_chip = math.ceil(self._rows / self._chips)
        parts = math.ceil(rows_per_chip / max(1, self._max_tokens // (source + target)))
        return BatchShape(math.ceil(rows_per_chip / parts) * self._chips, source, target)

    def for_examples(self, examples: Sequence[Example]) -> BatchShape:
        """Returns the smallest shape that is wide enough for all these examples."""
        return self.for_lengths(max(len(e.source) for e in examples), max(len(e.target) for e in examples))

    def split_batch(self, examples: Sequence[Example]) -> list[list[Example]]:
        """Returns micro-batches that fit their shapes. The longest examples go first, and shorter ones fill up."""
        shaped = [(self.for_examples([example]), example) for example in examples]
        micro_batches: list[list[Example]] = []
        source = target = 0
        for shape, example in sorted(shaped, key=lambda pair: (pair[0].target, pair[0].source), reverse=True):
            rows, source, target = self.for_lengths(max(source, shape.source), max(target, shape.target))
            if not micro_batches or len(micro_batches[-1]) >= rows:
                micro_batches.append([])
                _, source, target = shape
            micro_batches[-1].append(example)
        return micro_batches


def _widths(longest: int, max_width: int) -> list[int]:
    """Returns the widths to pad to, in tokens: the widest, and about its half and its quarter.

    The widest is `longest` rounded up to 16, 24, 32, 48, 64 and so on, so that similar corpora get the same.
    """
    step = 2 ** max(3, (longest - 1).bit_length() - 2)
    widest = max(_MIN_WIDTH, math.ceil(longest / step) * step)
    return sorted({min(max_width, max(_MIN_WIDTH, math.ceil(widest / part / 8) * 8)) for part in (1, 2, 4)})


def filled_sources(sources: Sequence[Ids], shape: BatchShape) -> Padded:
    """Pads sources to the shape, on the host. Filler rows repeat the first, as attention over padding is NaN."""
    filler = [sources[0]] * (shape.rows - len(sources))
    return Padded.of([*sources, *filler], torch.device("cpu"), shape.source)


def filled_targets(targets: Sequence[Ids], shape: BatchShape) -> Padded:
    """Pads targets to the shape, on the host. Filler rows are all padding, and add nothing to the loss."""
    filler: list[Ids] = [[]] * (shape.rows - len(targets))
    return Padded.of([*targets, *filler], torch.device("cpu"), shape.target)
