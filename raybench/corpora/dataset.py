"""A corpus's pairs, split for one seed. These classes are views of stores, and hold no text themselves."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from raybench.corpora.store import SPLITS, Pair, PairStore, Rows, Split, system_message, with_system_message
from raybench.digests import digest
from raybench.spec.data import Task

__all__ = ["SPLITS", "Dataset", "Direction", "Pair", "Pairs", "Split", "View", "by_fingerprint"]


class Direction(NamedTuple):
    """The languages of the source and the target, as ISO 639 codes, where they are known."""

    source: str | None = None
    target: str | None = None
    prefix: str = ""  # before each source. It tells one model that learns several directions which is wanted
    # A script or region, such as `Hant` or `CH`. It is set only where it tells two directions of a corpus apart.
    source_variant: str = ""
    target_variant: str = ""

    @property
    def tags(self) -> tuple[str | None, str | None]:
        """Returns the sides' languages with their variants, such as `en` and `de-CH`."""
        source = f"{self.source}-{self.source_variant}" if self.source_variant else self.source
        target = f"{self.target}-{self.target_variant}" if self.target_variant else self.target
        return source, target

    def __str__(self) -> str:
        source, target = (str(tag).replace("-", "_") for tag in self.tags)
        return f"{source}-{target}"


@dataclass(frozen=True, eq=False)
class View:
    """Some rows of one store, read in one direction."""

    store: PairStore
    rows: Rows
    direction: Direction

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Pair]:
        pairs = self.store.read(self.rows)
        prefix = self.direction.prefix
        return (_prefixed(pair, prefix) for pair in pairs) if prefix else pairs

    def column(self, name: str) -> npt.NDArray[Any]:
        """Returns one column of the store's index, with a value for each row."""
        return np.asarray(self.store.index[name][self.rows])

    def where(self, chosen: Any) -> "View":
        """Returns the rows that a mask, a slice or an array of positions selects."""
        return replace(self, rows=self.rows[chosen])


def _prefixed(pair: Pair, prefix: str) -> Pair:
    return pair._replace(source=with_system_message(prefix + pair.source, system_message(pair.source)))


class Pairs(Sequence[Pair]):
    """The pairs of several views, one after another. Iterating is fast, and indexing is slow."""

    def __init__(self, views: Sequence[View] = ()) -> None:
        self.views = list(views)

    def __len__(self) -> int:
        return sum(map(len, self.views))

    def __iter__(self) -> Iterator[Pair]:
        return (pair for view in self.views for pair in view)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        position = range(len(self))[index]  # this resolves a negative index, and raises IndexError
        [pair] = self.take(np.array([position]))
        return pair

    def take(self, positions: Rows) -> "Pairs":
        """Returns the pairs at the positions, which must be in rising order."""
        views = []
        start = 0
        for view in self.views:
            inside = (positions >= start) & (positions < start + len(view))
            views.append(view.where(positions[inside] - start))
            start += len(view)
        return Pairs(views)

    def sample(self, most: int) -> "Pairs":
        """Returns at most `most` evenly spaced pairs."""
        return self if len(self) <= most else self.take(np.arange(most) * len(self) // most)

    def column(self, name: str) -> npt.NDArray[Any]:
        """Returns one column of the stores' indexes, with a value for each pair."""
        return np.concatenate([view.column(name) for view in self.views] or [np.zeros(0, np.uint64)])

    @cached_property
    def fingerprint(self) -> str:
        """Returns a digest of the text, whatever its place, its format or its division into files."""
        counts: dict[str, int] = {}
        for view in self.views:
            counts[view.direction.prefix] = counts.get(view.direction.prefix, 0) + len(view)
        hashes = [hashlib.sha256(self.column(side).data).hexdigest() for side in ("source", "target")]
        return digest(list(counts.items()), hashes)

    @cached_property
    def system_fingerprint(self) -> str:
        """Returns a digest of the system messages, which `fingerprint` leaves out, or "" if there are none."""
        hashes = self.column("system")
        return hashlib.sha256(hashes.data).hexdigest()[:16] if hashes.any() else ""

    def usual_system_message(self) -> str:
        """Returns the commonest system message, if every pair has one, and otherwise ""."""
        hashes = self.column("system")
        if not (len(hashes) and hashes.all()):
            return ""
        _, first_positions, counts = np.unique(hashes, return_index=True, return_counts=True)
        return system_message(self[int(first_positions[counts.argmax()])].source)


@dataclass(frozen=True)
class Dataset:
    """The train, validation and test pairs that one seed draws from a corpus."""

    task: Task
    directions: list[Direction]
    prefix: str | None  # `data.prefix`, which goes before each source of a pretrained model
    t5_prefix: str  # how T5's pretraining named this task. With several directions, the sources start with theirs
    splits: dict[Split, Pairs]
    available: dict[Split, int] = field(default_factory=dict)  # the pairs that each split had before `data.limit`
    cut_from_train: Sequence[Split] = ()
    overlapping: int = 0  # the pairs that were left out of train because their source is held out
    findings: tuple[str, ...] = ()  # the corpus's warnings
    is_stand_in: bool = False  # it has the size of a corpus that isn't downloaded yet, and made-up text

    @cached_property
    def fingerprint(self) -> str:
        """Returns a digest of all that a model sees of the data, unless it reads system messages."""
        languages = [direction.target for direction in self.directions]
        texts = [self.splits[split].fingerprint for split in SPLITS]
        return digest(self.task, languages, self.prefix, self.t5_prefix, texts)

    def fingerprint_for(self, *, system_messages: bool) -> str:
        """Returns `fingerprint`, or for a model that reads system messages, one that covers any that there are."""
        messages = [self.splits[split].system_fingerprint for split in SPLITS if system_messages]
        return digest(self.fingerprint, messages) if any(messages) else self.fingerprint

    @property
    def whole_corpus(self) -> str:
        """Returns a checksum of all the corpus's pairs, drawn or not. No order or division into files changes it."""
        total = 0
        for store in self.stores:
            index = store.index
            total += int((index["source"] ^ (index["target"] >> 1)).sum())
        return f"{total % 2**64:016x}"

    @property
    def stores(self) -> set[PairStore]:
        return {view.store for pairs in self.splits.values() for view in pairs.views}


def by_fingerprint(datasets: Collection[Dataset]) -> dict[str, Dataset]:
    """Returns the datasets under each fingerprint that a recipe may have for them."""
    # Of two with the same pairs, the one without system messages must keep the fingerprint that both have.
    with_system = {dataset.fingerprint_for(system_messages=True): dataset for dataset in datasets}
    return {dataset.fingerprint: dataset for dataset in datasets} | with_system
