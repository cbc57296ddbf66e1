"""Finds the parts of a corpus below a path."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from raybench.corpora import archives, languages, pairing, splits
from raybench.corpora.formats import (
    aligned,
    catalogs,
    columnar,
    delimited,
    json_records,
    multilingual,
    sheets,
    stories,
    unsupported,
)
from raybench.corpora.parts import PairsWithSplits, Part, ReadOptions
from raybench.corpora.records import Records
from raybench.corpora.store import Facts
from raybench.corpora.text import first_bytes, plain_name, suffix_of
from raybench.errors import BadInput, BadSpec, unknown
from raybench.results.folder import JOURNAL

Format = Callable[[Path, ReadOptions, list[str]], Records]
CorpusFiles = dict[str, Path]  # by the name below the corpus's path

FORMATS: dict[str, Format] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), delimited.records),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_records.records),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), columnar.records),
}
WORKBOOKS = (".xlsx", ".xlsm")
_DEEPEST = 5  # folders
_NO_DATA = re.compile(
    r"(?i)[.~].*|__MACOSX|(readme|licen[cs]e|citation|metadata_)\b.*|metadata_\w+\.tsv|cache-\w+\.arrow"
    r"|(dataset_dict|dataset_infos?|state|config)\.json|requirements\.txt|.*\.(ya?ml|md|py|lock)"
    r"|(?-i:DOCUMENT_IDS|LANGUAGES)\.tsv"  # NTREX's
)
_UNREADABLE = (".xls", ".ods", ".rar", ".docx", ".pdf")
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(-\w+)?")


class FoundParts(NamedTuple):
    """The parts of a corpus, and the files that were passed over."""

    parts: list[Part]
    # Files that look like data of a split, and are in no part. The corpus must not go without them unnoticed.
    passed_over: Sequence[str] = ()


def find(paths: list[Path], options: ReadOptions, *, everywhere: bool) -> FoundParts:
    """Returns the parts nearest the top, or all with `everywhere`. A folder that is named for a split adds no depth."""
    if len(paths) == 1 and paths[0].is_file() and not archives.is_archive(paths[0]):
        return FoundParts(_of_one_file(paths[0], options))
    files = {name: file for path in paths for name, file in _files_at(path).items()}
    loose = {name: file for name, file in files.items() if not archives.is_archive(file)}
    all_archives = [name for name in files if name not in loose]
    # An archive beside what was unpacked from it needn't be opened. One that holds another split must be.
    loose_splits = {split for name in loose for split in splits.named_in(name)}
    needed_archives = [name for name in all_archives if set(splits.named_in(name)) - loose_splits]
    for opened in (needed_archives, all_archives):
        every = loose | {f"{name}/{inner}": file for name in opened for inner, file in _files_at(files[name]).items()}
        parts = stories.find(every)
        if parts:
            return FoundParts(parts)
        parts = _nearest(every, options, everywhere)
        if parts:
            used = {file for part in parts for file in part.files}
            return FoundParts(
                parts, [name for name, file in every.items() if file not in used and _is_data(file, options)]
            )
    raise _nothing_found(paths[0], every, options)


def _is_data(file: Path, options: ReadOptions) -> bool:
    """Tells whether a file could be a table or a side of this direction."""
    asked = {languages.identify(side or "") for side in (options.source, options.target)} - {None}
    words = languages.WORD.findall(plain_name(file))
    named = [code for match in languages.directions_in(file.name) for code in match.groups()[1:]]
    labels = named if suffix_of(file) in (*FORMATS, ".tmx") else named + words
    if asked and set(map(languages.identify, labels)) - asked - {None}:
        return False
    side_names = (options.source, options.target, "src", "tgt", "source", "target")
    names_a_side = any(languages.identify(word) or word in side_names for word in words)
    return names_a_side or _holds_both_sides(file) or suffix_of(file) in (*_UNREADABLE, ".txt")


def _holds_both_sides(file: Path) -> bool:
    is_a_table = suffix_of(file) in (*FORMATS, *WORKBOOKS)
    return is_a_table or multilingual.is_multilingual(file) or catalogs.is_a_catalog(file)


def _files_at(path: Path) -> CorpusFiles:
    """Returns a folder's or an archive's files, one file, or the files that share a prefix."""
    try:
        if path.is_file() and not archives.is_archive(path):
            return {path.name: path}
        if path.exists():
            root = archives.unpacked(path) if path.is_file() else path
            return {file.relative_to(root).as_posix(): file for file in _walk(root, _DEEPEST)}
        siblings = _walk(path.parent, 0) if path.parent.is_dir() else []
        files = {file.name: file for file in siblings if re.match(rf"{re.escape(path.name)}[._-]", file.name)}
    except OSError as error:
        raise BadSpec("path", f"{path} can't be read: {error.strerror}.") from None
    if not files:
        raise BadSpec("path", f"there is no file or folder {path}. A path in a spec is relative to that file.")
    return files


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = Path(entry.path)
        if _NO_DATA.fullmatch(entry.name):
            continue
        if not entry.is_dir():
            yield path
        elif depth and not (path / JOURNAL).exists():  # skips a run's results folder
            yield from _walk(path, depth - 1)


def _nearest(files: CorpusFiles, options: ReadOptions, everywhere: bool) -> list[Part]:
    """Looks ever deeper, and returns the parts of the first depth that has any."""
    if everywhere:
        return _parts(files, options, everywhere)
    depths = {name: sum(not splits.named_in(folder) for folder in name.split("/")[:-1]) for name in files}
    for deepest in sorted(set(depths.values())):
        found = _parts({name: file for name, file in files.items() if depths[name] <= deepest}, options, everywhere)
        if found:
            return found
    return []


def _sides(files: CorpusFiles, options: ReadOptions) -> CorpusFiles:
    """Returns the files that could hold one side of the pairs."""
    readable = {name: file for name, file in files.items() if not unsupported.refusal(file, options)}
    return {name: file for name, file in readable.items() if not _holds_both_sides(file)}


def _catalogs(files: CorpusFiles) -> CorpusFiles:
    return {name: file for name, file in files.items() if catalogs.is_a_catalog(file)}


def _parts(files: CorpusFiles, options: ReadOptions, everywhere: bool) -> list[Part]:
    pairs = aligned.find(_sides(files, options), options)
    translations = catalogs.find(_catalogs(files), options)
    paired = {file for part in pairs for file in part.files}
    tables: dict[str, list[Path]] = {}
    for name, file in files.items():
        if file in paired or catalogs.is_a_catalog(file):
            continue
        if _holds_both_sides(file) or _is_a_table(file, alone=len(files) == 1):
            tables.setdefault(_SHARD.sub("", name), []).append(file)
    if pairs and not everywhere:  # then a table is a note or a copy, unless it brings another split
        covered = {split for part in pairs for split in splits.named_in(part.name)}
        tables = {name: shards for name, shards in tables.items() if set(splits.named_in(name)) - covered}
        translations = [part for part in translations if set(splits.named_in(part.name)) - covered]
    others = [part for name, shards in tables.items() for part in _tables(name, _complete_shards(shards), options)]
    return pairs + others + translations


def _is_a_table(file: Path, *, alone: bool) -> bool:
    """Tells whether a .txt file, or one with no suffix, is a table. A lone one is, unless named for a language."""
    if suffix_of(file) not in (".txt", ""):
        return False
    lines = [line for line in first_bytes(file, 2**16).splitlines()[:20] if line.strip(b" \0")]
    tabs = sum(b"\t" in line or b" ||| " in line for line in lines)
    is_named_for_a_language = any(map(languages.identify, _words(file)[-1:]))
    return tabs > len(lines) / 2 or (alone and not is_named_for_a_language)


def _complete_shards(shards: list[Path]) -> list[Path]:
    """Returns the shards, after checking that they are numbered from 0 or 1 with none missing."""
    matches = filter(None, (_SHARD.search(file.name) for file in shards))
    numbers = [(int(match[1]), int(match[2])) for match in matches]
    count = len(shards)
    complete = [[(first + number, count) for number in range(count)] for first in (0, 1)]
    if numbers and numbers not in complete:
        names = ", ".join(file.name for file in shards[:8])
        raise BadInput(f"{shards[0].parent} has too few or too many shards: {names}. Keep one whole set there.")
    return shards


def _words(file: Path) -> list[str]:
    """Returns the words of a file's name that could give its side."""
    name = re.sub(r"(?i)\.(txt|xml|sgm)$", "", plain_name(file))
    for direction in languages.directions_in(name)[:1]:
        name = name.replace(direction[1], "", 1)
    return [re.sub(r"(?<=[a-z])\d\d?$", "", word) for word in languages.WORD.findall(name)]  # as in de0


def _tables(name: str, files: list[Path], options: ReadOptions) -> list[Part]:
    if multilingual.is_multilingual(files[0]):
        return [multilingual.part(name, files)]
    if suffix_of(files[0]) not in WORKBOOKS:
        return [table_part(name, files, FORMATS.get(suffix_of(files[0]), delimited.records))]
    titles = sheets.with_pairs(files[0], options)
    return [
        table_part(f"{name}/{title}" if len(titles) > 1 else name, files, partial(sheets.records, title))
        for title in titles
    ]


def table_part(name: str, files: list[Path], records: Format) -> Part:
    """Returns the part for a table, whose files the function `records` reads."""

    def read(options: ReadOptions, facts: Facts) -> PairsWithSplits:
        for file in files:
            yield from pairing.pairs_of(records(file, options, facts["warnings"]), str(file), options, facts)

    return Part(name, files, read)


def _of_one_file(path: Path, options: ReadOptions) -> list[Part]:
    if suffix_of(path) in _UNREADABLE:
        raise BadInput(f"{path} is of a kind that can't be read. Save it as .xlsx or .csv.")
    refusal = unsupported.refusal(path, options)
    if refusal:
        raise refusal
    if catalogs.is_a_catalog(path):
        return _of_one_catalog(path, options)
    if not _holds_both_sides(path):
        siblings = _sides({file.name: file for file in _walk(path.parent, 0)}, options)
        found = [part for part in aligned.find(siblings, options) if path in part.files]
        if found:
            return found
        if not _is_a_table(path, alone=True):
            raise _nothing_found(path, siblings, options)
    return _tables(path.name, [path], options)


def _of_one_catalog(path: Path, options: ReadOptions) -> list[Part]:
    """Returns the part of an XLIFF or PO file, with its other side if that lies beside it, as en.po does de.po."""
    files = {path.name: path}
    siblings = _catalogs({file.name: file for file in _walk(path.parent, 0)})
    for name, file in siblings.items():
        if catalogs.are_two_sides(path, file, options):
            files[name] = file
    return catalogs.find(files, options)


def _nothing_found(path: Path, files: CorpusFiles, options: ReadOptions) -> BadInput:
    """Returns the error that best explains why a path has no pairs."""
    readable = _sides(files, options) | _catalogs(files)
    words = [word for file in readable.values() for word in _words(file) if languages.identify(word)]
    found = sorted(set(words))
    refusals = list(filter(None, (unsupported.refusal(file, options) for file in files.values())))
    if refusals and not found:
        return refusals[0]
    if len(found) > 1:
        if not (options.source and options.target):
            return BadSpec(
                "source", f"the direction isn't given. Set data.source and data.target to two of: {', '.join(found)}."
            )
        for key, name in (("target", options.target), ("source", options.source)):
            if not any(languages.matches(word, name) for word in found):
                return BadSpec(key, f"{path} has no file in the {unknown('language', name, found)}")
    source, target = options.source or "en", options.target or "de"
    return BadSpec(
        "path",
        f"{path} has no table, and no two files such as train.{source} and train.{target}. "
        f"It has: {', '.join(list(files)[:12]) or 'no files'}. docs/data.md lists the layouts.",
    )
