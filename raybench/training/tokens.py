"""Tokenizes pairs into the cache, once. Every worker on a machine memory-maps the same file."""

import logging
import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from raybench import cache
from raybench.corpora.dataset import Pairs, View
from raybench.digests import digest
from raybench.models.contract import Example, Seq2Seq

_CHUNK = 2000  # pairs that are tokenized at once
_LOG_FROM_PAIRS = 200_000  # tokenizing fewer is too quick to mention

log = logging.getLogger(__name__)


class _TokenFile:
    """The token ids of one view.

    The file `ids` holds source, target, source, target and so on, and `ends` the offsets between them.
    """

    def __init__(self, model: Seq2Seq, view: View) -> None:
        self._rows = np.arange(len(view))
        if 2 * len(view) > len(view.store):
            # Each seed leaves out a few other pairs. Tokenizing the whole store lets all seeds share one file.
            self._rows = view.rows
            view = View(view.store, np.arange(len(view.store)), view.direction)
        model.select_direction(view.direction)
        pairs = Pairs([view])
        key = digest(model.tokenization, pairs.fingerprint, pairs.system_fingerprint)
        folder = cache.built_once("tokens", key, lambda folder: _write(folder, model, view))
        self._ends = np.asarray(np.memmap(folder / "ends", np.int64, "r"))
        self.file_pairs = len(self._ends) // 2
        bytes_per_id = (folder / "ids").stat().st_size // self._ends[-1]
        self._ids = np.asarray(np.memmap(folder / "ids", f"u{bytes_per_id}", "r"))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        return self._example_in(self._rows[index])

    def _example_in(self, row: int) -> Example:
        first = 2 * row
        start, middle, end = self._ends[first : first + 3].tolist()
        return Example(self._ids[start:middle].tolist(), self._ids[middle:end].tolist())

    @property
    def lengths(self) -> npt.NDArray[np.int64]:
        """The tokens of each source and target, as (pairs, 2)."""
        return np.diff(self._ends).reshape(-1, 2)[self._rows]

    def sample(self, share: float) -> list[Example]:
        """Returns about `share` of the file's pairs. Seeds that leave out other pairs of it get the same ones."""
        rows = np.linspace(0, self.file_pairs - 1, math.ceil(min(1, share) * self.file_pairs), dtype=np.int64)
        return [self._example_in(row) for row in rows]

    @cached_property
    def longest(self) -> tuple[int, int]:
        """The tokens of the longest source, and of the longest target."""
        source, target = (np.diff(self._ends)[side::2][self._rows].max() for side in (0, 1))
        return int(source), int(target)

    def count_over_double(self) -> int:
        lengths = np.diff(self._ends)
        return int((lengths[1::2] > 2 * lengths[::2])[self._rows].sum())


def _write(folder: Path, model: Seq2Seq, view: View) -> None:
    """Tokenizes a view into the files `ids` and `ends`."""
    if len(view) >= _LOG_FROM_PAIRS:
        log.info("Tokenizing %s pairs. This is done once, and kept in %s.", f"{len(view):,}", cache.root())
    dtype = np.uint16 if model.token_count <= 2**16 else np.uint32
    pairs = iter(view)
    end = 0
    with (folder / "ids").open("wb") as ids, (folder / "ends").open("wb") as ends:
        ends.write(bytes(8))  # the first source starts at 0
        while chunk := list(islice(pairs, _CHUNK)):
            sources = model.encode_sources([pair.source for pair in chunk])
            targets = model.encode_targets([pair.target for pair in chunk])
            sides = list(chain.from_iterable(zip(sources, targets, strict=True)))
            ids.write(np.fromiter(chain.from_iterable(sides), dtype).tobytes())
            positions = end + np.cumsum(list(map(len, sides)), dtype=np.int64)
            ends.write(positions.tobytes())
            end = int(positions[-1])


class Examples(Sequence[Example]):
    """The tokenized pairs of one split. With `for_training`, each is truncated as the model trains on it."""

    def __init__(self, model: Seq2Seq, pairs: Pairs, *, for_training: bool = False) -> None:
        self._parts = [_TokenFile(model, view) for view in pairs.views if len(view)]
        self._starts = [0, *accumulate(map(len, self._parts))]
        self._cut = model.cut_for_training if for_training else None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        example = self._parts[part][index - self._starts[part]]
        return self._cut(example) if self._cut else example

    @property
    def longest_target(self) -> int:
        """The tokens of the longest target, before any truncation for training."""
        return max((part.longest[1] for part in self._parts), default=0)

    def count_over_double(self) -> int:
        """Counts the targets that have more than twice their source's tokens."""
        return sum(part.count_over_double() for part in self._parts)

    def sample(self, count: int) -> list[Example]:
        """Returns about `count` examples of typical lengths, or all. A few may be pairs that a seed holds out."""
        examples = [example for part in self._parts for example in part.sample(count / self._file_pairs)]
        return list(map(self._cut, examples)) if self._cut else examples

    @property
    def _file_pairs(self) -> int:
        return sum(part.file_pairs for part in self._parts)

    def longest_pair(self) -> Example:
        """Returns the example with the most tokens on its two sides together."""
        example: Example = self[int(np.concatenate([part.lengths.sum(1) for part in self._parts]).argmax())]
        return example

    @cached_property
    def longest(self) -> Example:
        """A dummy example whose source and target are as long as the longest here."""
        source = max((part.longest[0] for part in self._parts), default=0)
        example = Example([0] * source, [0] * self.longest_target)
        return self._cut(example) if self._cut else example


def target_lengths(splits: Sequence[Examples]) -> tuple[int, float]:
    """Returns the longest target's tokens, and the share of the targets that have over twice their source's."""
    over_double = sum(examples.count_over_double() for examples in splits)
    return max(examples.longest_target for examples in splits), over_double / max(1, sum(map(len, splits)))
