"""A corpus as the spec describes it, from which each seed draws its dataset."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from raybench.corpora import splits
from raybench.corpora.dataset import SPLITS, Dataset, Direction, Pairs, Split
from raybench.corpora.store import Store
from raybench.errors import BadSpec
from raybench.spec.data import Data


class Stored(NamedTuple):
    split: Split
    name: str  # of the part
    store: Store


@dataclass(frozen=True)
class Corpus:
    data: Data  # with its name, task, source and target filled in
    directions: list[Direction]
    t5_prefix: str
    readings: dict[Direction, list[Stored]]
    splits: dict[Split, Pairs]  # those that the files have

    @property
    def name(self) -> str:
        return str(self.data.name)

    @property
    def part_names(self) -> str:
        return ", ".join(part.name for part in self.readings[self.directions[0]])

    @property
    def left_out(self) -> Counter[str]:
        """The number of records that gave no pair, by the reason."""
        stores = [part.store for parts in self.readings.values() for part in parts]
        return sum((Counter(store.facts["left_out"]) for store in stores), Counter())

    def draw(self, seed: int) -> Dataset:
        """For training, so every split has pairs."""
        if "train" not in self.splits:
            problem = f"{self.name} has no file named train. Set data.splits.train to one of: {self.part_names}."
            raise BadSpec("data", problem)
        dataset = self.as_it_is(seed, cut=True)
        for split in SPLITS:
            if not dataset.splits[split]:
                remedy = "Raise data.limit.characters" if self.data.limit.characters else "Give it more pairs"
                raise BadSpec("data", f"{self.name} leaves no pairs for {split}. {remedy}.")
        return dataset

    def as_it_is(self, seed: int, *, cut: bool) -> Dataset:
        """With `cut`, the splits that the files lack come from train, if there is one."""
        present = self.splits
        if cut and "train" in present and len(present) < len(SPLITS):
            present = splits.complete(present, seed, self._pivot())
        drawn = {split: Pairs() for split in SPLITS} | splits.limit(present, self.data.limit, seed)
        assert self.data.task is not None
        return Dataset(self.data.task, self.directions, self.data.prefix, self.t5_prefix, drawn)

    def _pivot(self) -> str | None:
        for language in self.directions[0][:2]:
            if all(language in direction[:2] for direction in self.directions):
                return language
        raise BadSpec(
            "data",
            f"no language is in every direction of {self.name}, so a cut could put a test sentence's translation "
            "in train. Give validation and test files, or keep one language on one side.",
        )
