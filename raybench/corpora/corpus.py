"""A corpus as the spec describes it, from which each seed draws its dataset."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

from raybench.corpora import named, splits
from raybench.corpora.dataset import SPLITS, Dataset, Direction, Pairs, Split
from raybench.corpora.store import PairStore
from raybench.errors import AllHeldOut, BadSpec
from raybench.spec.data import Data

_SHARED_SEED = 1  # draws the validation pairs that all seeds share


def overlap_of(data: Data) -> Literal["remove", "keep"]:
    """Says what becomes of training pairs whose source is held out too. A named corpus stays as it was published."""
    return data.overlap or ("keep" if named.look_up(data.name) else "remove")


class StoredPart(NamedTuple):
    """A part that has been read, and the split that it belongs to."""

    split: Split
    name: str  # of the part
    store: PairStore


@dataclass(frozen=True)
class Corpus:
    """All the pairs that were read for one `data` section, before any seed cuts or limits them."""

    data: Data  # with its name, task, source and target filled in
    directions: list[Direction]
    t5_prefix: str
    readings: dict[Direction, list[StoredPart]]
    splits: dict[Split, Pairs]  # those that the files have
    findings: tuple[str, ...] = ()  # sentences on what is wrong with it, or was left out

    @property
    def name(self) -> str:
        return str(self.data.name)

    @property
    def part_names(self) -> str:
        return ", ".join(part.name for part in self.readings[self.directions[0]])

    @property
    def left_out(self) -> Counter[str]:
        """Returns the number of records that gave no pair, for each reason."""
        return self._counted("left_out")

    @property
    def changed(self) -> Counter[str]:
        """Returns the number of pairs whose text differs from the file's, for each reason."""
        return self._counted("changed")

    def _counted(self, fact: str) -> Counter[str]:
        stores = [part.store for parts in self.readings.values() for part in parts]
        return sum((Counter(store.facts[fact]) for store in stores), Counter())

    def draw(self, seed: int) -> Dataset:
        """Returns the seed's dataset for training, and refuses one with an empty split."""
        if "train" not in self.splits:
            problem = f"{self.name} has no file named train. Set data.splits.train to one of: {self.part_names}."
            raise BadSpec("data", problem)
        dataset = self.as_it_is(seed, cut=True)
        if dataset.overlapping and not dataset.available["train"]:
            raise AllHeldOut(
                "data",
                f"every training source of {self.name} also stands in validation or test, which leaves nothing to "
                "train on. Give other pairs or, to score a model on what it was trained on, set data.overlap: keep.",
            )
        for split in SPLITS:
            if not dataset.splits[split]:
                remedy = "Raise data.limit.characters" if self.data.limit.characters else "Give it more pairs"
                raise BadSpec("data", f"{self.name} leaves no pairs for {split}. {remedy}.")
        return dataset

    def as_it_is(self, seed: int, *, cut: bool) -> Dataset:
        """Returns the seed's dataset, whose splits may be empty. With `cut`, missing splits are cut from train."""
        seeds = dict.fromkeys(SPLITS, seed)
        if self.data.validation_sample == "shared":
            seeds["validation"] = _SHARED_SEED
        whole = self.splits
        if cut and "train" in whole and len(whole) < len(SPLITS):
            whole = splits.complete(whole, seeds, self._pivot(), self._largest_cuts())
        overlapping = 0
        if "train" in whole and overlap_of(self.data) == "remove":
            before = len(whole["train"])
            whole = splits.without_overlap(whole)
            overlapping = before - len(whole["train"])
        drawn = {split: Pairs() for split in SPLITS} | splits.limit(whole, self.data.limit, seeds)
        assert self.data.task is not None
        return Dataset(
            self.data.task,
            self.directions,
            self.data.prefix,
            self.t5_prefix,
            drawn,
            available={split: len(whole.get(split, ())) for split in SPLITS},
            cut_from_train=[split for split in whole if split not in self.splits],
            overlapping=overlapping,
            findings=self.findings,
        )

    def _largest_cuts(self) -> dict[Split, int]:
        """Returns the most sources that a cut may take from train, for each split whose file was added to train.

        Whoever adds a held-out file to train wants more pairs there, so the cut takes back at most half as many.
        """
        parts = [part for part in self.readings.get(self.directions[0], []) if part.split == "train"]
        names = [splits.named_in(part.name.rpartition("/")[2]) or splits.named_in(part.name) for part in parts]
        added = [part for part, named in zip(parts, names, strict=True) if named and "train" not in named]
        if not added or len(added) == len(parts):
            return {}
        missing = [split for split in SPLITS if split not in self.splits]
        replaced = missing if any("test" in named for named in names) else ["validation"]
        most = max(1, sum(len(part.store) for part in added) // (2 * len(replaced)))
        return {split: most for split in missing if split in replaced}

    def _pivot(self) -> str | None:
        """Returns the language that every direction has on one side."""
        for language in self.directions[0].tags:
            if all(language in direction.tags for direction in self.directions):
                return language
        raise BadSpec(
            "data",
            f"no language is in every direction of {self.name}, so a cut could put a test sentence's translation "
            "in train. Give validation and test files, or keep one language on one side.",
        )
