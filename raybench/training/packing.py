"""Spreads examples evenly over rows, and lays such rows out as tensors."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from raybench.models.contract import Example, Ids, Packed, PackedBatch, Padded, Seq2Seq

PACKING = "packing examples into rows"  # the fast path's name

Lengths = npt.NDArray[np.int64]  # (examples, 2): the tokens of each source and target
Row = list[Example]

_GROUP_ROWS = 256  # more rows are filled in groups, since each example looks at every row of its group


def lengths_of(examples: Sequence[Example]) -> Lengths:
    return np.array([(len(source), len(target)) for source, target in examples], np.int64).reshape(-1, 2)


def share_rows(lengths: Lengths, count: int, widths: tuple[int, int] | None = None) -> list[list[int]]:
    """Returns the indices of the examples in each of up to `count` rows, which are about equally full on both sides.

    An example that would make a row wider than `widths` starts a further row.
    """
    longest_first = np.argsort(-lengths.sum(1), kind="stable")
    groups = math.ceil(count / _GROUP_ROWS)
    rows = []
    for group in range(groups):
        rows += _fill(lengths, longest_first[group::groups], len(range(group, count, groups)), widths)
    return rows


def _fill(lengths: Lengths, indices: Lengths, count: int, widths: tuple[int, int] | None) -> list[list[int]]:
    """Puts each example into the row where it adds least to the sum of the squares of the rows' tokens."""
    most_source, most_target = widths or (math.inf, math.inf)
    # Without these weights, the shorter side would count for next to nothing.
    weighted = lengths[indices] * lengths[indices].sum(0)[::-1]
    loads = np.zeros((count, 2), np.int64)
    rows: list[list[int]] = [[] for _ in range(count)]
    for index, (source, target), weights in zip(indices.tolist(), lengths[indices].tolist(), weighted, strict=True):
        costs = loads @ weights
        row = costs.argmin()
        if loads[row, 0] + source > most_source or loads[row, 1] + target > most_target:
            with_room = np.flatnonzero((loads <= (most_source - source, most_target - target)).all(1))
            row = with_room[costs[with_room].argmin()] if len(with_room) else np.intp(len(rows))
        if row == len(rows):
            loads = np.pad(loads, ((0, 1), (0, 0)))
            rows.append([])
        loads[row] += source, target
        rows[row].append(index)
    return [row for row in rows if row]


def packed_batch(model: Seq2Seq, rows: Sequence[Row], shape: tuple[int, int, int]) -> PackedBatch:
    """Lays the rows out on the host, in a shape of (rows, source tokens, target tokens). Filler rows are padding."""
    count, source_width, target_width = shape
    source = _packed([[example.source for example in row] for row in rows], count, source_width)
    target = _packed([[example.target for example in row] for row in rows], count, target_width)
    # The model shifts each target by its own rule: mBART, for one, starts from the target's last token.
    padded = Padded.of([example.target for row in rows for example in row], torch.device("cpu"))
    previous = torch.zeros_like(target.ids).masked_scatter_(target.mask, model.shift_right(padded)[padded.mask])
    return PackedBatch(source, target, previous)


def _packed(rows: Sequence[Sequence[Ids]], count: int, width: int) -> Packed:
    tensors = ids, segments, positions = np.zeros((3, count, width), np.int64)
    counting = np.arange(width)
    for index, row in enumerate(rows):
        start = 0
        for segment, text in enumerate(row, 1):
            end = start + len(text)
            ids[index, start:end] = text
            segments[index, start:end] = segment
            positions[index, start:end] = counting[: len(text)]
            start = end
    return Packed(*map(torch.from_numpy, tensors))
