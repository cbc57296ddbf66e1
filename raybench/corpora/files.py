"""Finds the parts of a corpus below a path."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from raybench.corpora import archives, fields, languages, splits
from raybench.corpora.formats import aligned, columnar, delimited, json_records, markup, sheets, stories
from raybench.corpora.parts import Marked, Part, Wanted
from raybench.corpora.store import Facts, Split
from raybench.corpora.text import plain_name
from raybench.errors import BadInput, BadSpec, unknown

Format = Callable[[Path, Wanted, list[str]], fields.Records]
Files = dict[str, Path]  # by the name below the corpus's path

FORMATS: dict[str, Format] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), delimited.records),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_records.records),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), columnar.records),
    ".tmx": markup.tmx_records,
}
_WORKBOOKS = (".xlsx", ".xlsm")
_DEEPEST = 5  # folders
_NO_DATA = re.compile(
    r"(?i)[.~].*|__MACOSX|(readme|licen[cs]e|citation|metadata_)\b.*|metadata_\w+\.tsv|cache-\w+\.arrow"
    r"|(dataset_dict|dataset_infos?|state)\.json|.*\.(ya?ml|md|py|lock)"
)
_SHARD = re.compile(r"-\d{5}-of-\d{5}(-\w+)?")


def find(paths: list[Path], wanted: Wanted, *, everywhere: bool) -> list[Part]:
    """Those nearest the top, unless `everywhere`. A folder that is named for a split counts as no deeper."""
    files = {name: file for path in paths for name, file in _files_at(path).items()}
    if len(paths) == 1 and paths[0].is_file() and not archives.is_archive(paths[0]):
        return _of_one_file(paths[0], wanted)
    if found := stories.find(files):
        return found
    if found := _nearest(files, wanted, everywhere):
        return found
    packed = {name: file for name, file in files.items() if archives.is_archive(file)}
    inner = {f"{name}/{below}": file for name in packed for below, file in _files_at(packed[name]).items()}
    if found := stories.find(inner) or _nearest(inner, wanted, everywhere):
        return found
    raise _nothing_found(paths[0], files | inner, wanted)


def _suffix(path: Path) -> str:
    return Path(plain_name(path)).suffix.lower()


def _files_at(path: Path) -> Files:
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
        elif depth and not (path / "journal.jsonl").exists():  # a run's results are no corpus
            yield from _walk(path, depth - 1)


def _nearest(files: Files, wanted: Wanted, everywhere: bool) -> list[Part]:
    depths = {name: sum(not splits.named_in(folder) for folder in name.split("/")[:-1]) for name in files}
    for deepest in sorted(set(depths.values()))[-1 if everywhere else 0 :]:
        if found := _parts({name: file for name, file in files.items() if depths[name] <= deepest}, wanted, everywhere):
            return found
    return []


def _sides(files: Files) -> Files:
    """Those that may be one side of a pair."""
    tables = (*FORMATS, *_WORKBOOKS)
    return {name: file for name, file in files.items() if _suffix(file) not in tables and not archives.is_archive(file)}


def _parts(files: Files, wanted: Wanted, everywhere: bool) -> list[Part]:
    sides = _sides(files)
    pairs = aligned.find(sides, wanted)
    paired = {file for part in pairs for file in part.files}
    shards: dict[str, list[Path]] = {}
    for name, file in files.items():
        # A .txt file is a table if it isn't a side. Beside other tables, it is more likely a note.
        plain = _suffix(file) == ".txt" and not pairs and not any(map(languages.identify, _words(file)[-1:]))
        if name not in sides or (plain and file not in paired):
            shards.setdefault(_SHARD.sub("", name), []).append(file)
    tables = {name: group for name, group in shards.items() if not archives.is_archive(group[0])}
    if any(_suffix(group[0]) != ".txt" for group in tables.values()) and not everywhere:
        tables = {name: group for name, group in tables.items() if _suffix(group[0]) != ".txt" or splits.named_in(name)}

    covered = {split for part in pairs for split in splits.named_in(part.name)}
    if pairs and not everywhere:
        tables = {name: group for name, group in tables.items() if set(splits.named_in(name)) - covered}
        _refuse_lone_sides(sides, paired, covered | {s for name in tables for s in splits.named_in(name)}, wanted)
    return pairs + [part for name, group in tables.items() for part in _tables(name, group, wanted)]


def _words(file: Path) -> list[str]:
    return languages.WORD.findall(re.sub(r"(?i)\.(txt|xml)$|[a-z]{2}-[a-z]{2}\b", "", plain_name(file)))


def _tables(name: str, files: list[Path], wanted: Wanted) -> list[Part]:
    if _suffix(files[0]) not in _WORKBOOKS:
        return [table_part(name, files, FORMATS.get(_suffix(files[0]), delimited.records))]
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
    if _suffix(path) in (".xls", ".ods", ".docx", ".pdf"):
        raise BadInput(f"{path} is of a kind that can't be read. Save it as .xlsx or .csv.")
    if _sides({path.name: path}):
        siblings = _sides({file.name: file for file in _walk(path.parent, 0)})
        if found := [part for part in aligned.find(siblings, wanted) if path in part.files]:
            return found
        if _suffix(path) not in (".txt", "") or any(map(languages.identify, _words(path)[-1:])):
            raise _nothing_found(path, siblings, wanted)
    return _tables(path.name, [path], wanted)


def _refuse_lone_sides(files: Files, paired: set[Path], covered: set[Split], wanted: Wanted) -> None:
    """Without this, a test file whose other side is missing would be replaced by a cut from train."""
    for own, side, other in ((wanted.source, "source", wanted.target), (wanted.target, "target", wanted.source)):
        for blank, [(_, file), *_] in aligned.sides_of(files, own, side).items():
            named = set(splits.named_in(aligned.name_of(blank)))
            if named - covered and file not in paired and not re.search(r"[a-z]{2}-[a-z]{2}\b", file.name):
                partner = Path((other or "…").join(blank)).name
                raise BadInput(f"{file} has no {partner} beside it. Add that file, or move this one away.")


def _nothing_found(path: Path, files: Files, wanted: Wanted) -> BadInput:
    words = [word for file in _sides(files).values() for word in _words(file) if languages.identify(word)]
    if len(found := sorted(set(words))) > 1:
        if not (wanted.source and wanted.target):
            return BadSpec(
                "source", f"say which way to go. Set data.source and data.target to two of: {', '.join(found)}."
            )
        for key, name in (("source", wanted.source), ("target", wanted.target)):
            if not any(languages.matches(word, name) for word in found):
                return BadSpec(key, f"{path} has no file in the {unknown('language', name, found)}")
    source, target = wanted.source or "en", wanted.target or "de"
    return BadSpec(
        "path",
        f"{path} has no table, and no two files such as train.{source} and train.{target}. "
        f"It has: {', '.join(list(files)[:12]) or 'no files'}. docs/data.md lists the layouts.",
    )
