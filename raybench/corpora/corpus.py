"""A corpus as the spec describes it, from which each seed draws its dataset."""

import logging
import re
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from raybench.corpora import assignment, downloads, fields, files, hub, languages, named, splits
from raybench.corpora.dataset import SPLITS, Dataset, Direction, Pairs, Split, View
from raybench.corpora.languages import Language
from raybench.corpora.parts import Part, Wanted
from raybench.corpora.store import Store
from raybench.errors import BadSpec, unknown
from raybench.spec.data import Data, Task

log = logging.getLogger(__name__)


class Reading(NamedTuple):
    """What one part gave."""

    split: Split
    name: str
    store: Store


@dataclass(frozen=True)
class Corpus:
    data: Data  # with its name, task, source and target filled in
    directions: list[Direction]
    t5_prefix: str
    readings: dict[Direction, list[Reading]]
    splits: dict[Split, Pairs]  # those that the files have

    @property
    def name(self) -> str:
        return str(self.data.name)

    @property
    def dropped(self) -> int:
        """Pairs with an empty side."""
        return sum(reading.store.facts["dropped"] for readings in self.readings.values() for reading in readings)

    def draw(self, seed: int) -> Dataset:
        """For training, so every split has pairs."""
        if "train" not in self.splits:
            names = ", ".join(reading.name for reading in self.readings[self.directions[0]])
            raise BadSpec("data", f"{self.name} has no file named train. Set data.splits.train to one of: {names}.")
        dataset = self.as_it_is(seed, cut=True)
        for split in SPLITS:
            if not dataset.splits[split]:
                raise BadSpec("data", f"{self.name} leaves no pairs for {split}. Give it more pairs.")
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
    row = named.look_up(data.name or (data.path.resolve().name if data.path else None))
    if not (data.path or data.hub or row):
        raise BadSpec("name", f"{unknown('corpus', data.name, named.CORPORA)} For files of your own, set data.path.")
    sides = _sides(data, row)
    several = len(sides) > 1
    readings: dict[Direction, list[Reading]] = {}
    for source, target in sides:
        wanted = Wanted(source, target, data.references, data.target_lists, data.columns, data.encoding, several)
        own = _read(data, row, wanted, to_score)
        found = [own[0].store.facts[side] for side in ("source", "target")]
        pair = [
            languages.of_field(given) or languages.of_field(field)
            for given, field in zip((source, target), found, strict=True)
        ]
        pair[1] = languages.identify(data.language or "") or pair[1]
        if several and not all(pair):
            raise BadSpec("target", f"several directions need languages, and {source} → {target} aren't both one.")
        prefix = t5_prefix(*pair) if several else ""
        readings[Direction(pair[0] and pair[0].code, pair[1] and pair[1].code, prefix)] = own

    present = _splits(readings, marked=not data.splits.model_dump(exclude_none=True))
    task = data.task or _guess_task(found[1], pair, next(iter(present.values())))
    filled = {
        "task": task,
        "source": data.source or _only(sides, 0, found),
        "target": data.target or _only(sides, 1, found),
    }
    filled["name"] = data.name or _label(data, list(readings), task)
    prefix = "summarize: " if task == "summarization" else "" if several else t5_prefix(*pair)
    return Corpus(data.model_copy(update=filled), list(readings), prefix, readings, present)


def t5_prefix(source: Language | None, target: Language | None) -> str:
    return f"translate {source.name} to {target.name}: " if source and target else ""


def _only(sides: list[tuple[str | None, str | None]], index: int, found: list[str]) -> str:
    return sides[0][index] or found[index]


def _sides(data: Data, row: named.Named | None) -> list[tuple[str | None, str | None]]:
    """Each direction's source and target."""
    sources, targets = ([side] if isinstance(side, str | None) else side for side in (data.source, data.target))
    if row and not data.hub and (not data.path or (data.name and languages.identify(row.sides[0]))):
        if sources == [None]:
            sources = [next(side for side in row.sides if not any(languages.matches(t or "", side) for t in targets))]
        if targets == [None]:
            targets = [next(t for t in row.sides[::-1] if not any(languages.matches(s or "", t) for s in sources))]
    sides = [(source, target) for source in sources for target in targets if source != target or source is None]
    if not sides:
        raise BadSpec("target", f"source and target are both {sources[0]!r}. Name two different sides.")
    return sides


def _parts(data: Data, row: named.Named | None, wanted: Wanted) -> list[Part]:
    everywhere = bool(data.splits.model_dump(exclude_none=True))
    if data.path:
        return files.find([data.path], wanted, everywhere=everywhere)
    if data.hub:
        return hub.parts(hub.Hub(data.hub, data.config, data.revision))
    assert row is not None
    codes = {language.code if (language := languages.identify(side or "")) else side for side in wanted[:2]}
    origin = next((origin for key, origin in row.origins.items() if not key or codes == {"en", key}), None)
    if origin is None:
        problem = f"{data.name} has English with {', '.join(row.origins)}, not {wanted.source} with {wanted.target}."
        raise BadSpec("target", problem)
    if isinstance(origin, hub.Hub):
        return hub.parts(origin)
    return origin() if callable(origin) else files.find(downloads.fetch(origin), wanted, everywhere=everywhere)


def _read(data: Data, row: named.Named | None, wanted: Wanted, to_score: bool) -> list[Reading]:
    parts, given = _parts(data, row, wanted), data.splits
    if to_score and assignment.is_flores(parts) and not given.test:
        given = given.model_copy(update={"test": ["devtest"]})
    origin = str(data.path or data.hub or data.name)
    codes = [language.code for side in wanted[:2] if (language := languages.identify(str(side)))]
    prefer = [*(row.prefer if row else ()), f"*{'-'.join(codes)}*"]
    readings, warnings = [], []
    for split, own in assignment.assign(parts, given, prefer, origin).items():
        for part in own:
            store = part.stored(wanted)
            readings.append(Reading(split, part.name, store))
            warnings += store.facts["warnings"]
            if len(part.files) != 2:  # the first table settles the fields of the others
                wanted = wanted._replace(
                    source=wanted.source or store.facts["source"], target=wanted.target or store.facts["target"]
                )
    for warning in dict.fromkeys(warnings):
        log.warning("%s: %s", origin, warning)
    return readings


def _splits(readings: dict[Direction, list[Reading]], *, marked: bool) -> dict[Split, Pairs]:
    """With `marked`, a lone table's own column may give its rows their splits."""
    views: dict[Split, list[View]] = {}
    for direction, own in readings.items():
        for split, _, store in own:
            view = View(store, np.arange(len(store)), direction)
            if marked and len(own) == 1 and (marks := view.column("split")).any():
                for mark in np.unique(marks):
                    views.setdefault(SPLITS[mark - 1], []).append(view.where(marks == mark))
            else:
                views.setdefault(split, []).append(view)
    for split, own_views in views.items():
        if lacking := [str(d) for d in readings if all(view.direction != d for view in own_views)]:
            raise BadSpec("path", f"{', '.join(lacking)} has no {split} split, and another direction has. Add it.")
    if not any(len(view) for own_views in views.values() for view in own_views):
        raise BadSpec("path", "no pair has text on both sides. Check data.source and data.target.")
    return {split: Pairs(views[split]) for split in SPLITS if split in views}


def _guess_task(target: str, pair: list[Language | None], pairs: Pairs) -> Task:
    if all(pair) and pair[0] != pair[1]:
        return "translation"
    # In bytes, a translation is seldom under half as long as its source, in any script.
    ratios = [len(one.source.encode()) / len(one.target.encode()) for one in pairs.sample(200)] or [1]
    return (
        "summarization" if fields.plain(target) in fields.SUMMARIES or statistics.median(ratios) > 3 else "translation"
    )


def _label(data: Data, directions: list[Direction], task: Task) -> str:
    path = data.path or Path(str(data.hub))
    label = path.resolve().name if path.is_dir() else path.name.split(".")[0]
    if task == "translation" and all(directions[0][:2]):
        sides = "-".join("+".join(dict.fromkeys(map(str, side))) for side in list(zip(*directions, strict=True))[:2])
        label += "" if label.endswith(sides) else f"-{sides}"
    return re.sub(r"[^\w.+-]+", "-", label)[-80:].strip(".+-") or "corpus"
