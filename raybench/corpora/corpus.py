"""A corpus as the spec describes it, from which each seed draws its dataset."""

import logging
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raybench.corpora import fields, splits
from raybench.corpora.dataset import SPLITS, Dataset, Direction, Pairs, Split, View
from raybench.corpora.languages import Language
from raybench.corpora.reading import Reading, Stored, read
from raybench.errors import BadSpec
from raybench.spec.data import Data, Task

_SUMMARIZED = 3  # times as long as its target, in characters and in bytes: scripts differ in either alone

log = logging.getLogger(__name__)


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
    def dropped(self) -> int:
        """Pairs with an empty side."""
        return sum(reading.store.facts["dropped"] for readings in self.readings.values() for reading in readings)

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


def read_corpus(data: Data, *, to_score: bool = False) -> Corpus:
    """Raises `BadSpec` with keys below `data`. `to_score` keeps FLORES's devtest as its test split."""
    readings = read(data, to_score=to_score)
    first, several = readings[0], len(readings) > 1
    parts = {}
    for reading in readings:
        source, target = (language and language.code for language in reading.languages)
        parts[Direction(source, target, t5_prefix(*reading.languages) if several else "")] = reading.parts
    present = _splits(parts, marked=not data.splits.given)
    task = data.task or _guess_task(first, next(iter(present.values())))
    filled = {"task": task, "source": data.source or first.source, "target": data.target or first.target}
    filled["name"] = data.name or _label(data, list(parts), task)
    prefix = "summarize: " if task == "summarization" else "" if several else t5_prefix(*first.languages)
    return Corpus(data.model_copy(update=filled), list(parts), prefix, parts, present)


def t5_prefix(source: Language | None, target: Language | None) -> str:
    return f"translate {source.name} to {target.name}: " if source and target else ""


def _splits(readings: dict[Direction, list[Stored]], *, marked: bool) -> dict[Split, Pairs]:
    """With `marked`, a lone table's own column may give its rows their splits."""
    views: dict[Split, list[View]] = {}
    for direction, own in readings.items():
        for split, name, store in own:
            view = View(store, np.arange(len(store)), direction)
            marks = view.column("split")
            if marked and len(own) == 1 and marks.any():
                for mark in np.unique(marks):
                    views.setdefault(SPLITS[mark - 1], []).append(view.where(marks == mark))
                continue
            views.setdefault(split, []).append(view)
            if marks.min(initial=255) < marks.max(initial=0):
                log.warning("All of %s is %s. Its column of splits counts only in a lone table.", name, split)
    for split, own_views in views.items():
        if lacking := [str(d) for d in readings if all(view.direction != d for view in own_views)]:
            raise BadSpec("path", f"{', '.join(lacking)} has no {split} split, and another direction has. Add it.")
    if not any(len(view) for own_views in views.values() for view in own_views):
        raise BadSpec("path", "no pair has text on both sides. Check data.source and data.target.")
    return {split: Pairs(views[split]) for split in SPLITS if split in views}


def _guess_task(reading: Reading, pairs: Pairs) -> Task:
    if all(reading.languages) and len(set(reading.languages)) == 2:
        return "translation"
    sample = [(pair.source, pair.target) for pair in pairs.sample(200)]
    ratios = [min(len(one) / len(other), len(one.encode()) / len(other.encode())) for one, other in sample] or [1]
    summary = fields.plain(reading.target) in fields.SUMMARIES or statistics.median(ratios) > _SUMMARIZED
    return "summarization" if summary else "translation"


def _label(data: Data, directions: list[Direction], task: Task) -> str:
    path = data.path or Path(str(data.hub))
    label = path.resolve().name if path.is_dir() else path.name.split(".")[0]
    if task == "translation" and all(directions[0][:2]):
        sides = "-".join("+".join(dict.fromkeys(map(str, side))) for side in list(zip(*directions, strict=True))[:2])
        label += "" if label.endswith(sides) else f"-{sides}"
    return re.sub(r"[^\w.+-]+", "-", label)[-80:].strip(".+-") or "corpus"
