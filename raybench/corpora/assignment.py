"""Assigns a corpus's parts to splits: as the spec says, or else by their names."""

import logging
import re
from collections.abc import Callable, Sequence

from raybench.corpora.parts import Part
from raybench.corpora.splits import named_in
from raybench.corpora.store import SPLITS, Split
from raybench.errors import BadSpec, unknown
from raybench.spec.data import SplitFiles

_DATED = re.compile(r"(?:newstest|wmttest|generaltest|tst)(\d{4})")

log = logging.getLogger(__name__)


def assign(
    parts: list[Part], given: SplitFiles, prefer: Sequence[Callable[[str], object]], origin: str
) -> dict[Split, list[Part]]:
    """Returns each split's parts. A corpus without splits is all train.

    `prefer` holds tests of a part's name, which choose among several parts that could be one split.
    """
    assigned = _as_given(parts, given)
    if not assigned and (len(parts) == 1 or is_flores(parts)):
        return {"train": parts}
    free = _unassigned(parts, assigned)
    found = {
        split: [part for part in free if _split_of(part.name) == split] for split in SPLITS if split not in assigned
    }
    for is_preferred in prefer:
        found = {split: [part for part in own if is_preferred(part.name)] or own for split, own in found.items()}
    _choose_latest_years(found, origin)
    for split, own in found.items():
        if len(own) > 1 and not _one_iwslt_release(own):
            names = " and ".join(part.name for part in own[:8])
            raise BadSpec(
                "path", f"{names} could each be {split}. Choose with data.splits.{split}, which takes a list."
            )
        if own:
            assigned[split] = own

    unread = [part.name for part in _unassigned(parts, assigned)]
    if not assigned:
        raise BadSpec(
            "path",
            f"{origin} has several parts, and none is named train. Give one as data.path, or list those to train on "
            f"in data.splits.train: {', '.join(unread[:12])}.",
        )
    missing = [split for split in SPLITS if split not in assigned]
    if unread and missing:
        message = "%s has no %s file, and these are left unread: %s. To use one, set data.splits.%s."
        log.warning(message, origin, " or ".join(missing), ", ".join(unread[:8]), missing[-1])
    return {split: assigned[split] for split in SPLITS if split in assigned}


def _unassigned(parts: list[Part], assigned: dict[Split, list[Part]]) -> list[Part]:
    return [part for part in parts if not any(part in taken for taken in assigned.values())]


def _choose_latest_years(found: dict[Split, list[Part]], origin: str) -> None:
    """Makes the latest of several yearly test sets the test split, and the one before validation if there is none."""
    dated = _by_year(found.get("test", []))
    if not dated:
        return
    found["test"] = dated[-1:]
    if found.get("validation") == []:
        found["validation"] = dated[-2:-1]
    chosen = " and ".join(f"{own[0].name} as {split}" for split, own in found.items() if own and own[0] in dated)
    log.info("%s: taking %s. data.splits can choose others.", origin, chosen)


def check_nothing_is_passed_over(names: Sequence[str], assigned: dict[Split, list[Part]], origin: str) -> None:
    """Refuses a corpus whose only file for a split can't be paired or read, so that no cut silently replaces it."""
    parts = [part for own in assigned.values() for part in own]
    if is_flores(parts):
        return
    covered = set(assigned) if len(parts) > 1 else {_split_of(parts[0].name)}
    for name in names:
        split = _split_of(name)
        if split and split not in covered:
            raise BadSpec(
                "path",
                f"{origin} has {name}, and no other {split} file, but it lacks its other side, lies deeper than "
                f"{parts[0].name}, or can't be read. Fix it, move it away, or choose the files with data.splits.",
            )


def is_flores(parts: list[Part]) -> bool:
    """Tells whether the parts are FLORES's dev and devtest. It has no train, so all three splits are cut from these."""
    return sorted(part.files[0].suffix for part in parts if part.files) == [".dev", ".devtest"]


def _as_given(parts: list[Part], given: SplitFiles) -> dict[Split, list[Part]]:
    assigned: dict[Split, list[Part]] = {}
    for split in SPLITS:
        for name in getattr(given, split) or []:
            found = _called(name, parts)
            if not found:
                raise BadSpec(f"splits.{split}", unknown("file", name, [part.name for part in parts]))
            if len(found) > 1 and "*" not in name:
                raise BadSpec(f"splits.{split}", f"{name} could be {' or '.join(p.name for p in found)}. Name one.")
            if any(part in taken for part in found for taken in assigned.values()):
                raise BadSpec(f"splits.{split}", f"{name} is already in a split. Give each file once.")
            assigned.setdefault(split, []).extend(found)
    return assigned


def _called(name: str, parts: list[Part]) -> list[Part]:
    """Returns the parts that a name in `data.splits` fits: as a part's name, a file's name, or words of a name."""
    pattern = ".*".join(map(re.escape, name.split("*")))
    words = re.compile(rf"(?<![^\W_]){pattern}(?![^\W_])", re.IGNORECASE)
    closest_first = (
        [part for part in parts if part.name == name],
        [part for part in parts if any(file.as_posix().endswith(f"/{name}") for file in part.files[:2])],
        [part for part in parts if words.search(part.name)],
    )
    return next(filter(None, closest_first), [])


def _split_of(name: str) -> Split | None:
    """Returns the split that a path names. The word nearest its end counts, so `training_data/test.csv` is test."""
    named = next(filter(None, map(named_in, reversed(name.split("/")))), [])
    return named[0] if len(named) == 1 else None


def _by_year(parts: list[Part]) -> list[Part]:
    """Returns the parts from the earliest to the latest, if there are several and they differ in their year alone."""
    if len(parts) < 2 or _one_iwslt_release(parts) or not all(_DATED.search(part.name) for part in parts):
        return []
    stems = {_DATED.sub("", part.name) for part in parts}
    return sorted(parts, key=lambda part: part.name) if len(stems) == 1 else []


def _one_iwslt_release(parts: list[Part]) -> bool:
    """Tells whether the parts are the years of one IWSLT release, which together are its official split."""
    return all("IWSLT" in part.name for part in parts) and len({re.sub(r"20\d\d", "", p.name) for p in parts}) == 1
