"""Chooses a few fixed shapes, for a device that compiles a program, or records a graph, for each shape."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from raybench.models.contract import Example, Ids, Padded
from raybench.training.packing import Lengths, Row, lengths_of, share_rows

_MIN_WIDTH = 16  # tokens
_MAX_SHAPES = 9
_ENOUGH_PADDING = 0.16  # as a share of the tokens computed. Less isn't worth another program
_LEAST_SAVING = 0.01, 24  # that is worth another program: a share of the tokens computed, and tokens per micro-batch
_TRIAL_BATCHES = 128
_ROW_TOKENS = 256  # on both sides together. Attention costs a narrower row little less
_ROW_PER_LONG_EXAMPLE = 1.25  # a row's mean tokens on a side, over those of an example at the 99th percentile


class BatchShape(NamedTuple):
    """The size of a padded batch."""

    rows: int
    source: int  # tokens
    target: int  # tokens


class FilledShape(NamedTuple):
    """A micro-batch before it is laid out. Filler rows will make up the shape's number."""

    shape: BatchShape
    rows: list[Row]


class MicroBatchShapes:
    """At most nine shapes for the loss of a corpus's batches, chosen by trying batches of its lengths.

    Packed, a batch is spread evenly over a fixed number of rows, so only their widths vary, and by little. Otherwise
    each example has a row. The shapes depend on the arguments alone, so a resumed training meets the same.
    """

    def __init__(
        self, sample: Lengths, largest: BatchShape, max_widths: tuple[int, int] | None, max_tokens: int, chips: int
    ) -> None:
        """`sample` holds typical lengths, and `largest` a full batch's examples and the longest of each side.

        The rows are packed unless `max_widths` limits their two sides. `max_tokens` is the limit for each chip.
        """
        self.is_packed = max_widths is None
        self._max_widths = max_widths or (math.inf, math.inf)
        self._max_tokens = max_tokens
        self._chips = chips
        per_row = _examples_per_row(sample, max_tokens) if self.is_packed else 1
        self._rows_per_chip = math.ceil(largest.rows / chips / per_row)
        self._shares_rows = per_row > 1
        self._full_batch = largest.rows

        random = np.random.RandomState(0)
        size = min(largest.rows, len(sample))
        rows = math.ceil(self._rows_per_chip * chips * size / largest.rows)
        batches = (sample[random.choice(len(sample), size, replace=False)] for _ in range(_trial_batches(size)))
        needs = np.array([need for batch in batches for need in self._needs(batch, rows)])
        self._widest = self._rounded(*np.maximum(needs[:, :2].max(0), largest[1:]))
        self.shapes = [self._shape(*widths) for widths in _choose_widths(needs, self._widest)]

    def _needs(self, batch: Lengths, row_count: int) -> list[tuple[int, int, int, int]]:
        """Returns for each micro-batch of a batch the two widths that it needs, its rows, and its real tokens."""
        loads = batch
        if self._shares_rows:
            loads = np.array([batch[row].sum(0) for row in share_rows(batch, row_count)])
        loads = loads[np.argsort(-loads.sum(1), kind="stable")]
        rows = min(row_count, self._shape(*self._rounded(*loads.max(0))).rows)
        parts = np.split(loads, range(rows, len(loads), rows))
        return [(*self._rounded(*part.max(0)), rows, part.sum()) for part in parts]

    def _rounded(self, source: int, target: int) -> tuple[int, int]:
        """Rounds widths up to multiples of 8, which a GPU's kernels need, and to five binary digits."""
        steps = (2 ** max(3, int(width).bit_length() - 5) for width in (source, target))
        widths = (math.ceil(width / step) * step for width, step in zip((source, target), steps, strict=True))
        source, target = (int(min(width, most)) for width, most in zip(widths, self._max_widths, strict=True))
        return source, target

    def _shape(self, source: int, target: int) -> BatchShape:
        return BatchShape(
            _equal_part(self._rows_per_chip, self._max_tokens // (source + target)) * self._chips, source, target
        )

    def _smallest_for(self, source: int, target: int) -> BatchShape:
        return next(shape for shape in self.shapes if shape.source >= source and shape.target >= target)

    def _rows_for(self, examples: int) -> int:
        """Returns over how many rows to spread a batch. A short one fills fewer micro-batches, if there are several."""
        rows = self._rows_per_chip * self._chips
        in_one = self.shapes[-1].rows
        return min(rows, math.ceil(rows * examples / self._full_batch / in_one) * in_one)

    def split_batch(self, examples: Sequence[Example]) -> list[FilledShape]:
        """Returns each micro-batch's shape and rows. The widest rows go first, and narrower ones fill up."""
        lengths = lengths_of(examples)
        rows = [[index] for index in range(len(examples))]
        if self._shares_rows and examples:
            rows = share_rows(lengths, self._rows_for(len(examples)), self._widest)
        pairs = lengths.tolist()
        loads = [(sum(pairs[index][0] for index in row), sum(pairs[index][1] for index in row)) for row in rows]
        micro_batches: list[FilledShape] = []
        filled: list[Row] = []
        widths = 0, 0
        for load, row in sorted(zip(loads, rows, strict=True), key=lambda pair: -sum(pair[0])):
            widths = max(widths[0], load[0]), max(widths[1], load[1])
            if filled and len(filled) < self._smallest_for(*widths).rows:
                micro_batches.pop()
            else:
                filled = []
                widths = load
            filled.append([examples[index] for index in row])
            micro_batches.append(FilledShape(self._smallest_for(*widths), filled))
        return micro_batches


def _examples_per_row(sample: Lengths, max_tokens: int) -> int:
    """Returns how many examples a row holds on average. It is as narrow as packs well, since attention is quadratic."""
    means = sample.mean(0)
    long = np.quantile(sample, 0.99, axis=0)
    if means.sum() > (1 - _ENOUGH_PADDING) * long.sum():
        return 1
    longer_side = means.argmax()
    wanted = max(_ROW_PER_LONG_EXAMPLE * long[longer_side] / means[longer_side], _ROW_TOKENS / means.sum())
    return max(1, min(math.ceil(wanted), int(max_tokens / means.sum() / 2)))


def _trial_batches(size: int) -> int:
    return max(1, min(_TRIAL_BATCHES, 64 * _TRIAL_BATCHES // size))


def _equal_part(rows: int, most: int) -> int:
    """Divides rows into parts of at most `most`. Equal ones leave the fewest filler rows: 64 by 60 are 32 and 32."""
    return math.ceil(rows / math.ceil(rows / max(1, most)))


def _choose_widths(needs: Lengths, widest: tuple[int, int]) -> list[tuple[int, int]]:
    """Starts from the widest, and adds the widths that save the most, while that pays. The narrowest come first."""
    sources, targets, rows, real = needs.T
    options = np.array([(source, target) for source in np.unique(sources) for target in np.unique(targets)])
    fits = (options[:, :1] >= sources) & (options[:, 1:] >= targets)
    costs = np.where(fits, options.sum(1, keepdims=True), sum(widest)) * rows  # (options, micro-batches), in tokens

    def cost_with(chosen: list[int]) -> Lengths:
        cost: Lengths = np.min([sum(widest) * rows, *costs[chosen]], axis=0)
        return cost

    def best_beside(chosen: list[int]) -> int:
        return int(np.minimum(costs, cost_with(chosen)).sum(1).argmin())

    chosen: list[int] = []
    while len(chosen) + 1 < _MAX_SHAPES and real.sum() < (1 - _ENOUGH_PADDING) * cost_with(chosen).sum():
        more = [*chosen, best_beside(chosen)]
        for _ in range(2 * len(more)):  # each earlier choice may now have a better place
            more = [*more[1:], best_beside(more[1:])]
        before = cost_with(chosen).sum()
        if before - cost_with(more).sum() < max(_LEAST_SAVING[0] * before, _LEAST_SAVING[1] * len(needs)):
            break
        chosen = more
    return sorted(
        {widest, *((source, target) for source, target in options[chosen].tolist())}, key=lambda w: (sum(w), w)
    )


class FixedShapes:
    """The shapes for decoding: three source widths, with one number of rows for each."""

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
        rows_per_chip = _equal_part(math.ceil(self._rows / self._chips), self._max_tokens // (source + target))
        return BatchShape(rows_per_chip * self._chips, source, target)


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
