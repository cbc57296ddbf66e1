"""From the spec's `data` to stores: which directions it asks for, where their files are, and what those hold."""

import fnmatch
import logging
import re
from typing import NamedTuple

from raybench.corpora import assignment, downloads, files, hub, languages, named
from raybench.corpora.languages import Language
from raybench.corpora.parts import Wanted
from raybench.corpora.store import Split, Store
from raybench.errors import BadSpec, unknown
from raybench.spec.data import Data, SplitFiles

log = logging.getLogger(__name__)


class Stored(NamedTuple):
    split: Split
    name: str  # of the part
    store: Store


class Reading(NamedTuple):
    """One direction."""

    source: str  # as the spec says, or else the field that was found
    target: str
    languages: tuple[Language | None, Language | None]
    parts: list[Stored]


def read(data: Data, *, to_score: bool) -> list[Reading]:
    row = named.look_up(data.name or (data.path.resolve().name if data.path else None))
    if not (data.path or data.hub or row):
        raise BadSpec("name", f"{unknown('corpus', data.name, named.CORPORA)} For files of your own, set data.path.")
    if data.language and not languages.identify(data.language):
        raise BadSpec("language", f"{data.language!r} is no language. Give a code such as de.")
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
        readings.append(Reading(source or found["source"], target or found["target"], spoken, parts))
    return readings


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
