"""Tokenized pairs. They are written to the cache once, and every worker on a machine maps the same file."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from raybench import cache
from raybench.corpora.dataset import Pairs, View
from raybench.digests import digest
from raybench.models.contract import Example, Seq2Seq

_CHUNK = 2000  # pairs that are tokenized at once
_WORTH_A_WORD = 200_000  # pairs

log = logging.getLogger(__name__)


class _Tokens:
    """`ids` has source, target, source, target and so on. `ends` says where each starts and ends."""

    def __init__(self, model: Seq2Seq, view: View) -> None:
        self._rows = np.arange(len(view))
        if 2 * len(view) > len(view.store):  # each seed cuts another few pairs from it, and all can share the whole
            self._rows, view = view.rows, View(view.store, np.arange(len(view.store)), view.direction)
        model.select_direction(view.direction)
        key = digest(model.tokenization, Pairs([view]).fingerprint)
        folder = cache.built_once("tokens", key, lambda folder: _write(folder, model, view))
        self._ends = np.asarray(np.memmap(folder / "ends", np.int64, "r"))
        width = (folder / "ids").stat().st_size // self._ends[-1]
        self._ids = np.asarray(np.memmap(folder / "ids", f"u{width}", "r"))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        first = 2 * self._rows[index]
        start, middle, end = self._ends[first : first + 3].tolist()
        return Example(self._ids[start:middle].tolist(), self._ids[middle:end].tolist())

    @cached_property
    def longest(self) -> tuple[int, int]:
        source, target = (np.diff(self._ends)[side::2][self._rows].max() for side in (0, 1))
        return int(source), int(target)

    def count_over_double(self) -> int:
        lengths = np.diff(self._ends)
        return int((lengths[1::2] > 2 * lengths[::2])[self._rows].sum())


def _write(folder: Path, model: Seq2Seq, view: View) -> None:
    if len(view) >= _WORTH_A_WORD:
        log.info("Tokenizing %s pairs. This is done once, and kept in %s.", f"{len(view):,}", cache.root())
    kind, pairs, end = np.uint16 if model.token_count <= 2**16 else np.uint32, iter(view), 0
    with (folder / "ids").open("wb") as ids, (folder / "ends").open("wb") as ends:
        ends.write(bytes(8))
        while chunk := list(islice(pairs, _CHUNK)):
            sources = model.encode_sources([pair.source for pair in chunk])
            targets = model.encode_targets([pair.target for pair in chunk])
            sides = list(chain.from_iterable(zip(sources, targets, strict=True)))
            ids.write(np.fromiter(chain.from_iterable(sides), kind).tobytes())
            positions = end + np.cumsum(list(map(len, sides)), dtype=np.int64)
            ends.write(positions.tobytes())
            end = int(positions[-1])


class Examples(Sequence[Example]):
    def __init__(self, model: Seq2Seq, pairs: Pairs, *, for_training: bool = False) -> None:
        self._parts = [_Tokens(model, view) for view in pairs.views if len(view)]
        self._starts = [0, *accumulate(map(len, self._parts))]
        self._cut = model.cut_for_training if for_training else None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        example = self._parts[part][index - self._starts[part]]
        return self._cut(example) if self._cut else example

    @property
    def longest_target(self) -> int:
        """Before any cut for training."""
        return max((part.longest[1] for part in self._parts), default=0)

    def count_over_double(self) -> int:
        """Counts the targets that have more than twice their source's tokens."""
        return sum(part.count_over_double() for part in self._parts)

    @cached_property
    def longest(self) -> Example:
        """Made up, with as long a source and as long a target as any here."""
        source = max((part.longest[0] for part in self._parts), default=0)
        example = Example([0] * source, [0] * self.longest_target)
        return self._cut(example) if self._cut else example
