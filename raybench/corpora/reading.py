"""Reads the corpus of a spec's `data` section: finds its directions and its files, and stores their pairs."""

import fnmatch
import logging
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from raybench.corpora import assignment, detection, downloads, fields, files, hub, languages, named
from raybench.corpora.corpus import Corpus, StoredPart
from raybench.corpora.dataset import SPLITS, Direction, Pairs, Split, View
from raybench.corpora.languages import Language
from raybench.corpora.parts import ReadOptions
from raybench.errors import BadInput, BadSpec, unknown
from raybench.spec.data import Data, SplitFiles, Task

# A source this many times as long as its target is summarized. That must hold both in characters and in bytes,
# since either alone also differs between scripts.
_SUMMARIZED = 3

log = logging.getLogger(__name__)


class DirectionParts(NamedTuple):
    """The parts that were read for one direction."""

    source: str  # as the spec says, or else the field that was found
    target: str
    languages: tuple[Language | None, Language | None]
    parts: list[StoredPart]


def read_corpus(data: Data, *, to_score: bool = False) -> Corpus:
    """Reads a corpus, or raises `BadSpec` with a key below `data`. `to_score` keeps FLORES's devtest as test."""
    readings = _read_directions(data, to_score=to_score)
    first = readings[0]
    directions = _directions(readings)
    parts = {direction: reading.parts for direction, reading in zip(directions, readings, strict=True)}
    present = _splits(parts, use_split_column=not data.splits.given)
    task = data.task or _guess_task(first, next(iter(present.values())))
    filled = {
        "name": data.name or _label(data, directions, task),
        "task": task,
        "source": data.source or first.source,
        "target": data.target or first.target,
    }
    if task == "summarization":
        prefix = "summarize: "
    elif len(directions) > 1:
        prefix = ""  # each source starts with its own direction
    else:
        prefix = t5_prefix(*first.languages)
    return Corpus(data.model_copy(update=filled), directions, prefix, parts, present)


def _named(data: Data) -> named.NamedCorpus | None:
    return named.look_up(data.name or (data.path.resolve().name if data.path else None))


def check_names(data: Data) -> None:
    """Refuses an unknown corpus, language or direction, without reading anything."""
    entry = _named(data)
    if not (data.path or data.hub or entry):
        raise BadSpec("name", f"{unknown('corpus', data.name, named.CORPORA)} For files of your own, set data.path.")
    if data.language and not languages.identify(data.language):
        raise BadSpec("language", f"{data.language!r} is no language. Give a code such as de.")
    for source, target in sides_of(data, entry):
        if entry and not (data.path or data.hub):
            origin_key(data, entry, ReadOptions(source, target))


def _read_directions(data: Data, *, to_score: bool) -> list[DirectionParts]:
    check_names(data)
    entry = _named(data)
    sides = sides_of(data, entry)
    readings = []
    for source, target in sides:
        options = ReadOptions(
            source, target, data.references, data.target_lists, data.columns, data.encoding, len(sides) > 1
        )
        parts = _stored(data, entry, options, to_score)
        found = parts[0].store.facts
        source_language = languages.of_field(source) or languages.of_field(found["source"])
        target_language = (
            languages.of_field(data.language) or languages.of_field(target) or languages.of_field(found["target"])
        )
        if options.one_of_several and not (source_language and target_language):
            raise BadSpec(
                "target", f"several directions need a language on each side, and {source} → {target} lacks one."
            )
        is_own_corpus = data.path or data.hub  # a named corpus's own files are known to be right
        if is_own_corpus and source_language and target_language:
            _check_order(parts, source_language, target_language, str(data.path or data.hub))
        readings.append(
            DirectionParts(
                source or found["source"], target or found["target"], (source_language, target_language), parts
            )
        )
    return readings


def _check_order(parts: list[StoredPart], source: Language, target: Language, origin: str) -> None:
    """Refuses a part whose text shows that its sides are swapped, in all of it or in many of its pairs."""
    for part in parts:
        order = detection.order_of_store(part.store, source, target)
        if order == "swapped":
            raise BadInput(
                f"{origin}: the sides of {part.name} are swapped. What it labels {source.name} reads as "
                f"{target.name}, and the other way round. Correct the names of its files, fields or columns. "
                "If they don't name languages, exchange data.source and data.target, or set data.columns."
            )
        if order == "mixed":
            raise BadInput(
                f"{origin}: the sides of {part.name} are swapped in many of its pairs, which go from {target.name} to "
                f"{source.name}. Keep each language on one side. To train both directions, give both languages "
                "as data.source and as data.target."
            )


def sides_of(data: Data, entry: named.NamedCorpus | None) -> list[tuple[str | None, str | None]]:
    """Returns the source and target of each direction, as the spec gives them or a named corpus's defaults do."""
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
    if entry and not data.hub and (not data.path or (data.name and languages.identify(entry.sides[0]))):
        if sources == [None]:
            sources = _other_defaults(entry, targets)[:1]
        if targets == [None]:
            targets = _other_defaults(entry, sources)[-1:]
    sides = [(source, target) for source in sources for target in targets if source != target or source is None]
    if not sides:
        raise BadSpec("target", "source and target are the same. Name two different sides.")
    return sides


def _other_defaults(entry: named.NamedCorpus, taken: Sequence[str | None]) -> list[str]:
    """Returns the corpus's default sides, without those that the other side has taken."""
    return [side for side in entry.sides if not any(languages.matches(name or "", side) for name in taken)]


def _codes(options: ReadOptions) -> list[str]:
    found = (languages.identify(side or "") for side in (options.source, options.target))
    return [language.code for language in found if language]


def origin_key(data: Data, entry: named.NamedCorpus, options: ReadOptions) -> str:
    """Returns the key of the named corpus's origin that has this direction."""
    for key in entry.origins:
        if not key or {*_codes(options)} == {"en", key}:
            return key
    problem = f"{data.name} has English with {', '.join(entry.origins)}, not {options.source} with {options.target}."
    raise BadSpec("target", problem)


def _parts(data: Data, entry: named.NamedCorpus | None, options: ReadOptions) -> files.FoundParts:
    if data.path:
        return files.find([data.path], options, everywhere=data.splits.given)
    if data.hub:
        return files.FoundParts(hub.parts(hub.Hub(data.hub, data.config, data.revision)))
    assert entry is not None
    origin = entry.origins[origin_key(data, entry, options)]
    if isinstance(origin, hub.Hub):
        return files.FoundParts(hub.parts(origin))
    if callable(origin):
        return files.FoundParts(origin())
    return files.find(downloads.fetch(origin), options, everywhere=data.splits.given)


def _stored(data: Data, entry: named.NamedCorpus | None, options: ReadOptions, to_score: bool) -> list[StoredPart]:
    """Finds one direction's parts, assigns them to splits, and reads them into stores."""
    parts, passed_over = _parts(data, entry, options)
    given = data.splits
    if to_score and assignment.is_flores(parts) and not given.test:
        given = SplitFiles(validation=["dev"], test=["devtest"])
    origin = str(data.path or data.hub or data.name)

    def goes_this_way(name: str) -> bool:
        directions = languages.directions_in(name)
        return not directions or directions[-1][1] == "-".join(_codes(options))

    patterns = entry.prefer if entry else ()
    prefer = [re.compile(fnmatch.translate(pattern)).match for pattern in patterns]
    assigned = assignment.assign(parts, given, [*prefer, goes_this_way], origin)
    if not given.given:
        assignment.check_nothing_is_passed_over(passed_over, assigned, origin)
    stored: list[StoredPart] = []
    for split, own in assigned.items():
        for part in own:
            stored.append(StoredPart(split, part.name, part.stored(options)))
            first = stored[0].store.facts  # it settles the fields of the others
            options = options._replace(
                source=options.source or first["source"],
                target=options.target or first["target"],
                first_columns=first.get("fields"),
            )
    for warning in dict.fromkeys(warning for part in stored for warning in part.store.facts["warnings"]):
        log.warning("%s: %s", origin, warning)
    return stored


def _directions(readings: list[DirectionParts]) -> list[Direction]:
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
    """Returns T5's prefix for a direction, such as `translate English to German: `, or "" without both languages."""
    if not (source and target):
        return ""
    source_name = f"{source.name} ({source_variant})" if source_variant else source.name
    target_name = f"{target.name} ({target_variant})" if target_variant else target.name
    return f"translate {source_name} to {target_name}: "


def _splits(readings: dict[Direction, list[StoredPart]], *, use_split_column: bool) -> dict[Split, Pairs]:
    """Gathers the parts into splits. With `use_split_column`, a lone table's own column may give each row's split."""
    views: dict[Split, list[View]] = {}
    for direction, own in readings.items():
        for split, name, store in own:
            view = View(store, np.arange(len(store)), direction)
            split_numbers = view.column("split")
            if use_split_column and len(own) == 1 and split_numbers.any():
                for number in np.unique(split_numbers):
                    views.setdefault(SPLITS[number - 1], []).append(view.where(split_numbers == number))
                continue
            views.setdefault(split, []).append(view)
            if split_numbers.min(initial=255) < split_numbers.max(initial=0):
                log.warning("All of %s is %s. Its column of splits counts only in a lone table.", name, split)
    for split, own_views in views.items():
        present = {view.direction for view in own_views}
        lacking = [str(direction) for direction in readings if direction not in present]
        if lacking:
            raise BadSpec("path", f"{', '.join(lacking)} has no {split} split, and another direction has. Add it.")
    if not any(len(view) for own_views in views.values() for view in own_views):
        raise BadSpec("path", "no pair has text on both sides. Check data.source and data.target.")
    return {split: Pairs(views[split]) for split in SPLITS if split in views}


def _guess_task(reading: DirectionParts, pairs: Pairs) -> Task:
    if all(reading.languages) and len(set(reading.languages)) == 2:
        return "translation"
    sample = [(pair.source, pair.target) for pair in pairs.sample(200)]
    ratios = [min(len(one) / len(other), len(one.encode()) / len(other.encode())) for one, other in sample] or [1]
    summary = fields.plain(reading.target) in fields.SUMMARIES or statistics.median(ratios) > _SUMMARIZED
    return "summarization" if summary else "translation"


def _label(data: Data, directions: list[Direction], task: Task) -> str:
    """Returns a name for a corpus that the spec doesn't name, such as `tickets-en-de`."""
    path = data.path or Path(str(data.hub))
    label = path.resolve().name if path.is_dir() else path.name.split(".")[0]
    if task == "translation" and directions[0].source and directions[0].target:
        sources, targets = zip(*(str(direction).split("-") for direction in directions), strict=True)
        sides = "-".join("+".join(dict.fromkeys(side)) for side in (sources, targets))
        if not label.endswith(sides):
            label += f"-{sides}"
    return re.sub(r"[^\w.+-]+", "-", label)[-80:].strip(".+-") or "corpus"
