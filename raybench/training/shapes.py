"""Chooses a few fixed shapes, for a device that compiles a program, or records a graph, for each shape."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle, islice, product
from typing import NamedTuple

import numpy as np
import torch

from raybench.models.contract import Example, Ids, Padded
from raybench.training.packing import Lengths, Row, lengths_of, share_rows

_MIN_WIDTH = 16  # tokens
_MAX_SHAPES = 9
# A further shape is a further program. It is added only above this share of padding, and if it saves this much.
_ENOUGH_PADDING = 0.18
_LEAST_SHARE_SAVED = 0.01
_LEAST_TOKENS_SAVED = 24  # in a micro-batch, on average
_TRIAL_BATCHES = 256
_TRIAL_EXAMPLES = 2**14
_WIDEST_QUANTILES = (0.9, 0.95, 0.97, 0.98, 0.99, 1)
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
        self,
        sample: Lengths,
        longest: Sequence[int],
        sizes: Sequence[int],
        max_widths: tuple[int, int] | None,
        max_tokens: int,
        chips: int,
    ) -> None:
        """`sample` holds typical lengths, `longest` each side's longest, and `sizes` the sizes of an epoch's batches.

        The rows are packed unless `max_widths` limits their two sides. `max_tokens` is the limit for each chip.
        """
        self.is_packed = max_widths is None
        self._max_widths = max_widths or (math.inf, math.inf)
        self._max_tokens = max_tokens
        self._chips = chips
        self._full_batch = max(sizes)
        per_row = _examples_per_row(sample, max_tokens) if self.is_packed else 1
        self._rows_per_chip = math.ceil(self._full_batch / chips / per_row)
        self._shares_rows = per_row > 1
        typical_row = sample.mean(0) * self._full_batch / self._rows_per_chip / chips
        self._typical_rows = self._shape(*self._rounded(*np.ceil(typical_row))).rows  # of a micro-batch

        needs = np.array([need for batch in _trial_batches(sample, sizes) for need in self._needs(batch)])
        # The widest shape needn't hold every packed batch: the few that overflow it take a second micro-batch.
        quantiles = np.quantile(needs[:, :2], _WIDEST_QUANTILES if self._shares_rows else [1], axis=0, method="higher")
        candidates = sorted({self._rounded(*np.maximum(widths, longest)) for widths in quantiles})
        choice = min((_choose_widths(needs, widest) for widest in candidates), key=_Choice.rank)
        self._widest = choice.widths[-1]
        self.shapes = [self._shape(*widths) for widths in choice.widths]

    def _needs(self, batch: Lengths) -> list[tuple[int, int, int, int]]:
        """Returns for each micro-batch of a batch the two widths that it needs, its rows, and its real tokens."""
        loads = batch
        if self._shares_rows:
            loads = np.array([batch[row].sum(0) for row in share_rows(batch, self._rows_for(len(batch)))])
        loads = loads[np.argsort(-loads.sum(1), kind="stable")]
        rows = self._shape(*self._rounded(*loads.max(0))).rows
        parts = np.split(loads, range(rows, len(loads), rows))
        return [(*self._rounded(*part.max(0)), rows, part.sum()) for part in parts]

    def _rounded(self, source: int, target: int) -> tuple[int, int]:
        """Rounds widths up to multiples of 8, which a GPU's kernels need, and to six binary digits."""
        steps = (2 ** max(3, int(width).bit_length() - 6) for width in (source, target))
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
        micro_batches = math.ceil(rows * examples / self._full_batch / self._typical_rows)
        return min(rows, micro_batches * self._typical_rows)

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


def _trial_batches(sample: Lengths, sizes: Sequence[int]) -> Iterator[Lengths]:
    """Draws batches of these sizes in turn, until there are enough batches or examples. They are always the same."""
    random = np.random.RandomState(0)
    count = max(2, min(_TRIAL_BATCHES, _TRIAL_EXAMPLES // max(sizes)))
    for size in islice(cycle(sizes), count):
        size = min(size, _TRIAL_EXAMPLES)
        yield sample[random.choice(len(sample), size, replace=size > len(sample))]


def _equal_part(rows: int, most: int) -> int:
    """Divides rows into parts of at most `most`. Equal ones leave the fewest filler rows: 64 by 60 are 32 and 32."""
    return math.ceil(rows / math.ceil(rows / max(1, most)))


class _Choice(NamedTuple):
    """The source and target widths of a set of shapes, narrowest first, and their padding on the trial batches."""

    widths: list[tuple[int, int]]
    padding: float  # as a share of the tokens computed

    def rank(self) -> tuple[float, int, float]:
        """Puts the fewest shapes first, among those with little enough padding."""
        return max(self.padding, _ENOUGH_PADDING), len(self.widths), self.padding


def _choose_widths(needs: Lengths, widest: tuple[int, int]) -> _Choice:
    """Starts from the widest, and adds the widths that save the most, while that pays."""
    sources, targets, rows, real = needs.T
    options = np.array([widest, *product(np.unique(sources), np.unique(targets))])
    options = options[(options <= widest).all(1)]
    fits = (options[:, :1] >= sources) & (options[:, 1:] >= targets)
    costs = np.where(fits, options.sum(1, keepdims=True), 2 * sum(widest)) * rows  # tokens, (options, micro-batches)

    def tokens_with(chosen: list[int]) -> int:
        return int(costs[[0, *chosen]].min(0).sum())

    def best_beside(chosen: list[int]) -> int:
        return int(np.minimum(costs, costs[[0, *chosen]].min(0)).sum(1).argmin())

    chosen: list[int] = []
    while len(chosen) + 1 < _MAX_SHAPES and 1 - real.sum() / tokens_with(chosen) > _ENOUGH_PADDING:
        more = [*chosen, best_beside(chosen)]
        for _ in range(2 * len(more)):  # each earlier choice may now have a better place
            more = [*more[1:], best_beside(more[1:])]
        least_saving = max(_LEAST_SHARE_SAVED * tokens_with(chosen), _LEAST_TOKENS_SAVED * len(needs))
        if tokens_with(chosen) - tokens_with(more) < least_saving:
            break
        chosen = more
    widths = {(source, target) for source, target in options[[0, *chosen]].tolist()}
    return _Choice(sorted(widths, key=lambda pair: (sum(pair), pair)), 1 - real.sum() / tokens_with(chosen))


class DecodingShapes:
    """The shapes of the sources that are decoded: three widths, with one number of rows for each."""

    def __init__(self, largest: BatchShape, max_width: int, max_tokens: int, chips: int) -> None:
        """No batch may have more rows or longer sources than `largest`. `max_tokens` is the limit for each chip."""
        self._widths = _widths(largest.source, max_width)
        self._rows = largest.rows
        self._max_tokens = max_tokens
        self._chips = chips

    def for_length(self, longest: int) -> BatchShape:
        """Returns the smallest shape for sources of up to this length."""
        width = next(width for width in self._widths if width >= longest)
        rows_per_chip = _equal_part(math.ceil(self._rows / self._chips), self._max_tokens // width)
        return BatchShape(rows_per_chip * self._chips, width, 0)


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
