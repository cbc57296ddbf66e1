"""Finds the parts of a corpus below a path."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from raybench.corpora import archives, fields, languages, splits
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
from raybench.corpora.parts import Marked, Part, Wanted
from raybench.corpora.store import Facts
from raybench.corpora.text import first_bytes, plain_name, suffix_of
from raybench.errors import BadInput, BadSpec, unknown
from raybench.results.folder import JOURNAL

Format = Callable[[Path, Wanted, list[str]], fields.Records]
CorpusFiles = dict[str, Path]  # by the name below the corpus's path

FORMATS: dict[str, Format] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), delimited.records),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_records.records),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), columnar.records),
}
_WORKBOOKS = (".xlsx", ".xlsm")
_DEEPEST = 5  # folders
_NO_DATA = re.compile(
    r"(?i)[.~].*|__MACOSX|(readme|licen[cs]e|citation|metadata_)\b.*|metadata_\w+\.tsv|cache-\w+\.arrow"
    r"|(dataset_dict|dataset_infos?|state|config)\.json|requirements\.txt|.*\.(ya?ml|md|py|lock)"
    r"|(?-i:DOCUMENT_IDS|LANGUAGES)\.tsv"  # NTREX's
)
_UNREADABLE = (".xls", ".ods", ".rar", ".docx", ".pdf")
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(-\w+)?")


class Found(NamedTuple):
    parts: list[Part]
    # Files that look like data of a split, and are in no part. The corpus must not go without them unnoticed.
    passed_over: Sequence[str] = ()


def find(paths: list[Path], wanted: Wanted, *, everywhere: bool) -> Found:
    """The parts nearest the top, unless `everywhere`. A folder that is named for a split counts as no deeper."""
    if len(paths) == 1 and paths[0].is_file() and not archives.is_archive(paths[0]):
        return Found(_of_one_file(paths[0], wanted))
    files = {name: file for path in paths for name, file in _files_at(path).items()}
    loose = {name: file for name, file in files.items() if not archives.is_archive(file)}
    # An archive beside what was unpacked from it needn't be opened. One that holds another split must be.
    have = {split for name in loose for split in splits.named_in(name)}
    for chosen in ([name for name in files if set(splits.named_in(name)) - have], files):
        packed = (name for name in chosen if archives.is_archive(files[name]))
        every = loose | {f"{name}/{inner}": file for name in packed for inner, file in _files_at(files[name]).items()}
        if parts := stories.find(every):
            return Found(parts)
        if parts := _nearest(every, wanted, everywhere):
            used = {file for part in parts for file in part.files}
            return Found(parts, [name for name, file in every.items() if file not in used and _is_data(file, wanted)])
    raise _nothing_found(paths[0], every, wanted)


def _is_data(file: Path, wanted: Wanted) -> bool:
    """Whether it could be a table or a side of this direction."""
    asked = {languages.identify(side or "") for side in (wanted.source, wanted.target)} - {None}
    words = languages.WORD.findall(plain_name(file))
    named = [code for match in languages.directions_in(file.name) for code in match.groups()[1:]]
    labels = named if suffix_of(file) in (*FORMATS, ".tmx") else named + words
    if asked and set(map(languages.identify, labels)) - asked - {None}:
        return False
    a_side = any(languages.identify(word) or word in (*wanted[:2], "src", "tgt", "source", "target") for word in words)
    return a_side or _holds_both_sides(file) or suffix_of(file) in (*_UNREADABLE, ".txt")


def _holds_both_sides(file: Path) -> bool:
    is_a_table = suffix_of(file) in (*FORMATS, *_WORKBOOKS)
    return is_a_table or multilingual.is_multilingual(file) or catalogs.is_a_catalog(file)


def _files_at(path: Path) -> CorpusFiles:
    """A folder's or an archive's files, a file, or the files that share a prefix."""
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
        elif depth and not (path / JOURNAL).exists():  # a run's results are no corpus
            yield from _walk(path, depth - 1)


def _nearest(files: CorpusFiles, wanted: Wanted, everywhere: bool) -> list[Part]:
    depths = {name: sum(not splits.named_in(folder) for folder in name.split("/")[:-1]) for name in files}
    for deepest in sorted(set(depths.values()))[-1 if everywhere else 0 :]:
        if found := _parts({name: file for name, file in files.items() if depths[name] <= deepest}, wanted, everywhere):
            return found
    return []


def _sides(files: CorpusFiles, wanted: Wanted) -> CorpusFiles:
    """Those that may be one side of a pair."""
    readable = {name: file for name, file in files.items() if not unsupported.refusal(file, wanted)}
    return {name: file for name, file in readable.items() if not _holds_both_sides(file)}


def _catalogs(files: CorpusFiles) -> CorpusFiles:
    return {name: file for name, file in files.items() if catalogs.is_a_catalog(file)}


def _parts(files: CorpusFiles, wanted: Wanted, everywhere: bool) -> list[Part]:
    pairs = aligned.find(_sides(files, wanted), wanted)
    translations = catalogs.find(_catalogs(files), wanted)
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
    others = [part for name, shards in tables.items() for part in _tables(name, _all_of(shards), wanted)]
    return pairs + others + translations


def _is_a_table(file: Path, *, alone: bool) -> bool:
    """Of a file whose name doesn't say."""
    if suffix_of(file) not in (".txt", ""):
        return False
    lines = [line for line in first_bytes(file, 2**16).splitlines()[:20] if line.strip(b" \0")]
    tabs = sum(b"\t" in line or b" ||| " in line for line in lines)
    return tabs > len(lines) / 2 or (alone and not any(map(languages.identify, _words(file)[-1:])))


def _all_of(shards: list[Path]) -> list[Path]:
    numbers = [(int(match[1]), int(match[2])) for file in shards if (match := _SHARD.search(file.name))]
    counts = len(shards)
    if numbers and numbers not in ([(first + n, counts) for n in range(counts)] for first in (0, 1)):
        names = ", ".join(file.name for file in shards[:8])
        raise BadInput(f"{shards[0].parent} has too few or too many shards: {names}. Keep one whole set there.")
    return shards


def _words(file: Path) -> list[str]:
    """Those of its name that could give its side."""
    name = re.sub(r"(?i)\.(txt|xml|sgm)$", "", plain_name(file))
    for direction in languages.directions_in(name)[:1]:
        name = name.replace(direction[1], "", 1)
    return [re.sub(r"(?<=[a-z])\d\d?$", "", word) for word in languages.WORD.findall(name)]  # as in de0


def _tables(name: str, files: list[Path], wanted: Wanted) -> list[Part]:
    if multilingual.is_multilingual(files[0]):
        return [multilingual.part(name, files)]
    if suffix_of(files[0]) not in _WORKBOOKS:
        return [table_part(name, files, FORMATS.get(suffix_of(files[0]), delimited.records))]
    titles = sheets.with_pairs(files[0], wanted)
    return [
        table_part(f"{name}/{title}" if titles[1:] else name, files, partial(sheets.records, title)) for title in titles
    ]


def table_part(name: str, files: list[Path], records: Format) -> Part:
    def read(wanted: Wanted, facts: Facts) -> Marked:
        for file in files:
            yield from fields.pairs_of(records(file, wanted, facts["warnings"]), str(file), wanted, facts)

    return Part(name, files, read)


def _of_one_file(path: Path, wanted: Wanted) -> list[Part]:
    if suffix_of(path) in _UNREADABLE:
        raise BadInput(f"{path} is of a kind that can't be read. Save it as .xlsx or .csv.")
    refusal = unsupported.refusal(path, wanted)
    if refusal:
        raise refusal
    if catalogs.is_a_catalog(path):
        return _of_one_catalog(path, wanted)
    if not _holds_both_sides(path):
        siblings = _sides({file.name: file for file in _walk(path.parent, 0)}, wanted)
        if found := [part for part in aligned.find(siblings, wanted) if path in part.files]:
            return found
        if not _is_a_table(path, alone=True):
            raise _nothing_found(path, siblings, wanted)
    return _tables(path.name, [path], wanted)


def _of_one_catalog(path: Path, wanted: Wanted) -> list[Part]:
    """The file brings its other side along, as de.po does en.po."""
    files = {path.name: path}
    siblings = _catalogs({file.name: file for file in _walk(path.parent, 0)})
    for name, file in siblings.items():
        if catalogs.are_two_sides(path, file, wanted):
            files[name] = file
    return catalogs.find(files, wanted)


def _nothing_found(path: Path, files: CorpusFiles, wanted: Wanted) -> BadInput:
    readable = _sides(files, wanted) | _catalogs(files)
    words = [word for file in readable.values() for word in _words(file) if languages.identify(word)]
    found = sorted(set(words))
    refusals = list(filter(None, (unsupported.refusal(file, wanted) for file in files.values())))
    if refusals and not found:
        return refusals[0]
    if len(found) > 1:
        if not (wanted.source and wanted.target):
            return BadSpec(
                "source", f"say which way to go. Set data.source and data.target to two of: {', '.join(found)}."
            )
        for key, name in (("target", wanted.target), ("source", wanted.source)):
            if not any(languages.matches(word, name) for word in found):
                return BadSpec(key, f"{path} has no file in the {unknown('language', name, found)}")
    source, target = wanted.source or "en", wanted.target or "de"
    return BadSpec(
        "path",
        f"{path} has no table, and no two files such as train.{source} and train.{target}. "
        f"It has: {', '.join(list(files)[:12]) or 'no files'}. docs/data.md lists the layouts.",
    )
