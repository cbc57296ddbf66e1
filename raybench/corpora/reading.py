"""From the spec's `data` to stores: which directions it asks for, where their files are, and what those hold."""

import fnmatch
import logging
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np

from raybench.corpora import assignment, detection, downloads, fields, files, hub, languages, named
from raybench.corpora.corpus import Corpus, Stored
from raybench.corpora.dataset import SPLITS, Direction, Pairs, Split, View
from raybench.corpora.languages import Language
from raybench.corpora.parts import Wanted
from raybench.errors import BadInput, BadSpec, unknown
from raybench.spec.data import Data, SplitFiles, Task

_SUMMARIZED = 3  # times as long as its target, in characters and in bytes: scripts differ in either alone

log = logging.getLogger(__name__)


class Reading(NamedTuple):
    """One direction."""

    source: str  # as the spec says, or else the field that was found
    target: str
    languages: tuple[Language | None, Language | None]
    parts: list[Stored]


def _named(data: Data) -> named.Named | None:
    return named.look_up(data.name or (data.path.resolve().name if data.path else None))


def check_names(data: Data) -> None:
    """Refuses an unknown corpus, language or direction, without reading anything."""
    row = _named(data)
    if not (data.path or data.hub or row):
        raise BadSpec("name", f"{unknown('corpus', data.name, named.CORPORA)} For files of your own, set data.path.")
    if data.language and not languages.identify(data.language):
        raise BadSpec("language", f"{data.language!r} is no language. Give a code such as de.")
    for source, target in sides_of(data, row):
        if row and not (data.path or data.hub):
            origin_key(data, row, Wanted(source, target))


def read(data: Data, *, to_score: bool) -> list[Reading]:
    check_names(data)
    row = _named(data)
    sides, readings = sides_of(data, row), []
    for source, target in sides:
        wanted = Wanted(source, target, data.references, data.target_lists, data.columns, data.encoding, len(sides) > 1)
        parts = _stored(data, row, wanted, to_score)
        found = parts[0].store.facts
        spoken = (
            languages.of_field(source) or languages.of_field(found["source"]),
            languages.of_field(data.language) or languages.of_field(target) or languages.of_field(found["target"]),
        )
        if wanted.one_of_several and not all(spoken):
            raise BadSpec("target", f"several directions need languages, and {source} → {target} aren't both one.")
        if data.path or data.hub:  # a named corpus's own files are known to be right
            _check_order(parts, *spoken, str(data.path or data.hub))
        readings.append(Reading(source or found["source"], target or found["target"], spoken, parts))
    return readings


def _check_order(parts: list[Stored], source: Language | None, target: Language | None, origin: str) -> None:
    if not (source and target):
        return
    for part in parts:
        if detection.is_swapped(part.store, source, target):
            raise BadInput(
                f"{origin}: the sides of {part.name} are swapped. What it labels {source.name} reads as "
                f"{target.name}, and the other way round. Correct the names of its files, fields or columns. "
                "If they don't name languages, exchange data.source and data.target, or set data.columns."
            )


def sides_of(data: Data, row: named.Named | None) -> list[tuple[str | None, str | None]]:
    sources, targets = ([side] if isinstance(side, str | None) else side for side in (data.source, data.target))
    codes = [word for word in named.suffix_of(data.name) if languages.identify(word)]
    if len(codes) not in (0, 2) and not (data.path or data.hub or data.source or data.target):
        raise BadSpec("name", f"{data.name} gives no direction. Write it as in multi30k-en-de, or set data.target.")
    if len(codes) == 2:
        for key, side, code in zip(("source", "target"), (sources, targets), codes, strict=True):
            if side == [None]:
                side[0] = code
            elif languages.of_field(side[0]) not in (None, languages.identify(code)):
                raise BadSpec(key, f"the name {data.name} says {code}, not {side[0]}. Change one of them.")
    # A summarization corpus's fields have usual names, and a local copy may have others.
    if row and not data.hub and (not data.path or (data.name and languages.identify(row.sides[0]))):
        if sources == [None]:
            sources = [side for side in row.sides if not any(languages.matches(t or "", side) for t in targets)][:1]
        if targets == [None]:
            targets = [side for side in row.sides if not any(languages.matches(s or "", side) for s in sources)][-1:]
    sides = [(source, target) for source in sources for target in targets if source != target or source is None]
    if not sides:
        raise BadSpec("target", "source and target are the same. Name two different sides.")
    return sides


def _codes(wanted: Wanted) -> list[str]:
    found = (languages.identify(side or "") for side in (wanted.source, wanted.target))
    return [language.code for language in found if language]


def origin_key(data: Data, row: named.Named, wanted: Wanted) -> str:
    for key in row.origins:
        if not key or {*_codes(wanted)} == {"en", key}:
            return key
    problem = f"{data.name} has English with {', '.join(row.origins)}, not {wanted.source} with {wanted.target}."
    raise BadSpec("target", problem)


def _parts(data: Data, row: named.Named | None, wanted: Wanted) -> files.Found:
    if data.path:
        return files.find([data.path], wanted, everywhere=data.splits.given)
    if data.hub:
        return files.Found(hub.parts(hub.Hub(data.hub, data.config, data.revision)))
    assert row is not None
    origin = row.origins[origin_key(data, row, wanted)]
    if isinstance(origin, hub.Hub):
        return files.Found(hub.parts(origin))
    if callable(origin):
        return files.Found(origin())
    return files.find(downloads.fetch(origin), wanted, everywhere=data.splits.given)


def _stored(data: Data, row: named.Named | None, wanted: Wanted, to_score: bool) -> list[Stored]:
    (parts, passed_over), given = _parts(data, row, wanted), data.splits
    if to_score and assignment.is_flores(parts) and not given.test:
        given = SplitFiles(validation=["dev"], test=["devtest"])
    origin = str(data.path or data.hub or data.name)

    def goes_this_way(name: str) -> bool:
        return all(match[1] == "-".join(_codes(wanted)) for match in languages.directions_in(name)[-1:])

    prefer = [re.compile(fnmatch.translate(pattern)).match for pattern in (row.prefer if row else ())]
    assigned = assignment.assign(parts, given, [*prefer, goes_this_way], origin)
    if not given.given:
        assignment.check_nothing_is_passed_over(passed_over, assigned, origin)
    stored: list[Stored] = []
    for split, own in assigned.items():
        for part in own:
            stored.append(Stored(split, part.name, part.stored(wanted)))
            first = stored[0].store.facts  # it settles the fields of the others
            source, target = wanted.source or first["source"], wanted.target or first["target"]
            wanted = wanted._replace(source=source, target=target, like=first.get("fields"))
    for warning in dict.fromkeys(warning for part in stored for warning in part.store.facts["warnings"]):
        log.warning("%s: %s", origin, warning)
    return stored


def read_corpus(data: Data, *, to_score: bool = False) -> Corpus:
    """Raises `BadSpec` with keys below `data`. `to_score` keeps FLORES's devtest as its test split."""
    readings = read(data, to_score=to_score)
    first, several = readings[0], len(readings) > 1
    parts = {direction: reading.parts for direction, reading in zip(_directions(readings), readings, strict=True)}
    present = _splits(parts, marked=not data.splits.given)
    task = data.task or _guess_task(first, next(iter(present.values())))
    filled = {"task": task, "source": data.source or first.source, "target": data.target or first.target}
    filled["name"] = data.name or _label(data, list(parts), task)
    prefix = "summarize: " if task == "summarization" else "" if several else t5_prefix(*first.languages)
    return Corpus(data.model_copy(update=filled), list(parts), prefix, parts, present)


def _directions(readings: list[Reading]) -> list[Direction]:
    source_variants = _variants([reading.source for reading in readings])
    target_variants = _variants([reading.target for reading in readings])
    directions = []
    for reading in readings:
        source, target = (language and language.code for language in reading.languages)
        variants = source_variants[reading.source], target_variants[reading.target]
        prefix = t5_prefix(*reading.languages, *variants) if len(readings) > 1 else ""
        direction = Direction(source, target, prefix, *variants)
        if direction in directions:
            raise BadSpec("target", f"the direction {direction} is asked for twice. Name each language once.")
        directions.append(direction)
    return directions


def _variants(names: list[str]) -> dict[str, str]:
    """Returns the script or region of each name whose language is asked for in another variant too."""
    variants = {}
    for name in names:
        rivals = {other for other in names if languages.of_field(other) == languages.of_field(name)} - {name}
        variants[name] = languages.variant_of(languages.word_in(name) or "") if rivals else ""
    return variants


def t5_prefix(
    source: Language | None, target: Language | None, source_variant: str = "", target_variant: str = ""
) -> str:
    if not (source and target):
        return ""
    source_name = f"{source.name} ({source_variant})" if source_variant else source.name
    target_name = f"{target.name} ({target_variant})" if target_variant else target.name
    return f"translate {source_name} to {target_name}: "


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
        sources, targets = zip(*(str(direction).split("-") for direction in directions), strict=True)
        sides = "-".join("+".join(dict.fromkeys(side)) for side in (sources, targets))
        label += "" if label.endswith(sides) else f"-{sides}"
    return re.sub(r"[^\w.+-]+", "-", label)[-80:].strip(".+-") or "corpus"
