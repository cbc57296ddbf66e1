"""A few fixed shapes for micro-batches, on a device that compiles a program for each shape that it meets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from raybench.models.contract import Example, Ids, Padded

_NARROWEST = 16  # tokens


class BatchShape(NamedTuple):
    rows: int
    source: int  # tokens
    target: int


class FixedShapes:
    """Three widths of source by three of target at most, and one number of rows for each pair: nine shapes."""

    def __init__(self, largest: BatchShape, most_widths: tuple[int, int], most_tokens: int, chips: int) -> None:
        """No batch of the work has more rows or longer ones than `largest`. `most_tokens` is for each chip."""
        self._sources, self._targets = _widths(largest.source, most_widths[0]), _widths(largest.target, most_widths[1])
        self._rows, self._most_tokens, self._chips = largest.rows, most_tokens, chips

    def holding(self, source: int, target: int = 0) -> BatchShape:
        """The smallest shape for rows of these lengths. Without a target, it is for decoding."""
        source = next(width for width in self._sources if width >= source)
        target = target and next(width for width in self._targets if width >= target)
        # Equal parts leave the fewest filler rows: 64 rows with room for 60 are 32 and 32.
        each = math.ceil(self._rows / self._chips)
        parts = math.ceil(each / max(1, self._most_tokens // (source + target)))
        return BatchShape(math.ceil(each / parts) * self._chips, source, target)

    def of(self, piece: Sequence[Example]) -> BatchShape:
        return self.holding(max(len(e.source) for e in piece), max(len(e.target) for e in piece))

    def cut(self, examples: Sequence[Example]) -> list[list[Example]]:
        """Into pieces that fit their shapes. The longest go first, and the next longest fill their rows."""
        shaped = [(self.of([example]), example) for example in examples]
        pieces: list[list[Example]] = []
        source = target = 0
        for own, example in sorted(shaped, key=lambda pair: (pair[0].target, pair[0].source), reverse=True):
            rows, source, target = self.holding(max(source, own.source), max(target, own.target))
            if not pieces or len(pieces[-1]) >= rows:
                pieces.append([])
                _, source, target = own
            pieces[-1].append(example)
        return pieces


def _widths(longest: int, most: int) -> list[int]:
    """The longest rounded up to 16, 24, 32, 48, 64 and so on, so that like data get the same. Its half and quarter."""
    step = 2 ** max(3, (longest - 1).bit_length() - 2)
    widest = max(_NARROWEST, math.ceil(longest / step) * step)
    return sorted({min(most, max(_NARROWEST, math.ceil(widest / part / 8) * 8)) for part in (1, 2, 4)})


def filled_sources(sources: Sequence[Ids], shape: BatchShape) -> Padded:
    """On the host. Filler rows repeat the first: attention over a source that is all padding would give NaN."""
    return Padded.of([*sources, *[sources[0]] * (shape.rows - len(sources))], torch.device("cpu"), shape.source)


def filled_targets(targets: Sequence[Ids], shape: BatchShape) -> Padded:
    """On the host. Filler rows are all padding, so they add nothing to a loss or a gradient."""
    return Padded.of([*targets, *[[]] * (shape.rows - len(targets))], torch.device("cpu"), shape.target)
