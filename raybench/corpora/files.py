"""Finds a corpus's files below a path, works out which split each is, and reads them."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from raybench.corpora import aligned, flores, json_records, languages
from raybench.corpora.dataset import SPLITS, Pair, Split
from raybench.errors import BadInput, BadSpec, unknown
from raybench.spec.data import Data

_SPLIT_WORDS: dict[Split, set[str]] = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "devtest"},
}

log = logging.getLogger(__name__)


class Reading(NamedTuple):
    splits: dict[Split, list[Pair]]  # those that the files have
    source: str
    target: str


def read_files(data: Data) -> Reading:
    path = data.path
    assert path is not None
    if path.is_dir() and flores.is_flores(path):
        source, target = _sides(data, ["en", "de"])
        return Reading({"train": flores.read_flores(path, source, target)}, source, target)

    files = _files_at(path)
    pairs = aligned.find_pairs(files, data.source, data.target) if data.source and data.target else {}
    if pairs:
        _refuse_lone_sides(files, pairs, data)
        splits = {split: aligned.read_aligned(*pairs[name]) for split, name in _assign(list(pairs), data).items()}
        return Reading(splits, *_sides(data, []))
    if json_files := {file.name: file for file in files if json_records.is_json(file)}:
        return _read_json({split: json_files[name] for split, name in _assign(list(json_files), data).items()}, data)

    sides = sorted({side for stem, side in map(aligned.name_and_side, files) if stem})
    if not (data.source and data.target) and len(sides) > 1:
        _sides(data, sides)
    source, target = data.source or "en", data.target or "de"
    raise BadSpec(
        "path",
        f"{path} has no JSON or JSON Lines file, and no two files such as train.{source} and train.{target}. "
        f"It has: {', '.join(file.name for file in files[:12]) or 'no files'}. docs/data.md lists the layouts.",
    )


def _files_at(path: Path) -> list[Path]:
    """A folder's files, a JSON file alone, or the files that share a prefix."""
    try:
        if path.is_dir():
            return sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
        if path.is_file() and json_records.is_json(path):
            return [path]
        siblings = sorted(path.parent.iterdir()) if path.parent.is_dir() else []
    except OSError as error:
        raise BadSpec("path", f"{path} can't be read: {error.strerror}.") from None
    if path.is_file():  # one side of a line-aligned pair
        stem = aligned.name_and_side(path)[0]
        return [file for file in siblings if aligned.name_and_side(file)[0] == stem and file.is_file()]
    files = [file for file in siblings if re.match(rf"{re.escape(path.name)}[._-]", file.name) and file.is_file()]
    if not files:
        raise BadSpec("path", f"there is no file or folder {path}. A path in a spec is relative to that file.")
    return files


def _sides(data: Data, choices: list[str]) -> tuple[str, str]:
    if not (data.source and data.target):
        raise BadSpec("source", f"set data.source and data.target, to two of such as: {', '.join(choices)}.")
    return data.source, data.target


def _splits_named_in(name: str) -> list[Split]:
    words = set(re.findall(r"[a-z]+", name.lower()))
    return [split for split in SPLITS if words & _SPLIT_WORDS[split]]


def _refuse_lone_sides(files: list[Path], pairs: dict[str, tuple[Path, Path]], data: Data) -> None:
    """Without this, a test file whose other side is missing would be replaced by a cut from train."""
    source, target = _sides(data, [])
    covered = {split for stem in pairs for split in _splits_named_in(stem)}
    covered |= {split for split in SPLITS if getattr(data.splits, split)}
    for file in files:
        stem, side = aligned.name_and_side(file)
        for own, other in ((source, target), (target, source)):
            if languages.matches(side, own) and set(_splits_named_in(stem)) - covered:
                raise BadInput(f"{file} has no {stem}.{other} beside it. Add that file, or move this one away.")


def _assign(names: list[str], data: Data) -> dict[Split, str]:
    """Which name is which split: as the spec says, or else by its usual word."""
    assigned: dict[Split, str] = {}
    for split in SPLITS:
        if (given := getattr(data.splits, split)) is not None:
            found = [name for name in names if name == given] or [n for n in names if n.startswith(f"{given}.")]
            if len(found) != 1:
                raise BadSpec(f"splits.{split}", unknown("file", given, names))
            if found[0] in assigned.values():
                raise BadSpec(f"splits.{split}", f"{given} is already another split. Give each its own file.")
            assigned[split] = found[0]
    if len(names) == 1 and not assigned:
        return {"train": names[0]}
    free = [name for name in names if name not in assigned.values()]
    for split in SPLITS:
        found = [name for name in free if _splits_named_in(name) == [split]]
        if split not in assigned and len(found) > 1:
            raise BadSpec("path", f"{' and '.join(found)} could each be {split}. Choose with data.splits.{split}.")
        if found:
            assigned.setdefault(split, found[0])
    if "train" not in assigned:
        raise BadSpec(
            "path",
            f"{data.path} has no file named train. Say which to train on with data.splits.train: {', '.join(names)}.",
        )
    missing = [split for split in SPLITS if split not in assigned]
    if missing and (unused := [name for name in names if name not in assigned.values()]):
        log.warning(
            "%s: %s will be cut from train, and these are left unread: %s. To use one, set data.splits.%s.",
            *(data.path, " and ".join(missing), ", ".join(unused[:8]), missing[-1]),
        )
    return assigned


def _read_json(files: dict[Split, Path], data: Data) -> Reading:
    source, target = data.source, data.target
    splits = {}
    for split in SPLITS:  # train comes first, and settles the fields
        if path := files.get(split):
            records = json_records.read_records(path)
            source = json_records.find_field(records, "source", source, path)
            target = json_records.find_field(records, "target", target, path)
            splits[split] = json_records.pairs_of(records, source, target, path)
    assert source and target
    return Reading(splits, source, target)
