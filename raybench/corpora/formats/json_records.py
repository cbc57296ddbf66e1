"""Reads JSON and JSON Lines. Their content tells them apart, since the second is often named .json."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from raybench.corpora import fields, languages, limits, splits
from raybench.corpora.formats import chats, grid
from raybench.corpora.parts import ReadOptions
from raybench.corpora.records import Records, flatten, is_list_of_records
from raybench.corpora.text import TextFile, suffix_of
from raybench.errors import BadInput

# A number is text as it was written, and NaN is how pandas writes a missing value.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: None, strict=False)
_NOT_SPACE = re.compile(r"\S")


def records(path: Path, options: ReadOptions, warnings: list[str]) -> Records:
    longest_line = limits.DOCUMENT if suffix_of(path) == ".json" else limits.LINE
    text = TextFile(path, options, warnings, longest_line)
    values: Iterator[tuple[str, Any]] = ((place, _as_record(value, options)) for place, value in _values(text))
    first = list(islice(values, 1))
    values = chain(first, values)
    if first and isinstance(first[0][1], list):
        yield from grid.records_of(_all(list, values, path), str(path), options, warnings)
    else:
        yield from ((place, dict(flatten(value))) for place, value in _all(dict, values, path))


def _values(text: TextFile) -> Iterator[tuple[str, Any]]:
    """Returns each line's value with its place or, if the file is one document, each of its records."""
    lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
    head = list(islice(lines, 2))
    if len(head) == 2 and _is_whole(head[0][1]):
        lines_again = chain(head, lines)
        return ((f"line {number}", value) for number, line in lines_again for value in _parse(line, text.path, number))
    documents = list(_parse(text.whole(), text.path, 1))
    found = _unwrap(documents[0], text.path) if len(documents) == 1 else documents
    return ((f"record {number}", value) for number, value in enumerate(found, 1))


def _as_record(value: Any, options: ReadOptions) -> Any:
    """Gives a name to a bare list of messages or pairs, and to a bare text where one column is read."""
    if is_list_of_records(value):
        return {"items": value}
    if options.one_column and (value is None or isinstance(value, str)):
        return {"text": value}
    return value


def _all(kind: type, values: Iterable[tuple[str, Any]], path: Path) -> Iterator[tuple[str, Any]]:
    """Yields the values, and refuses one that isn't of the same kind as the first."""
    for place, value in values:
        if not isinstance(value, kind):
            raise BadInput(f'{path}, {place}: expected a record like the others, such as {{"source": …, "target": …}}.')
        yield place, value


def _is_whole(line: str) -> bool:
    try:
        _DECODER.decode(line)
    except (ValueError, RecursionError):
        return False
    return True


def _parse(text: str, path: Path, first_line: int) -> Iterator[Any]:
    """Yields a text's JSON values. There are several where objects follow one another, as jq prints them."""
    start = _NOT_SPACE.search(text)
    try:
        while start:
            value, end = _DECODER.raw_decode(text, start.start())
            yield value
            start = _NOT_SPACE.search(text, end)
    except (json.JSONDecodeError, RecursionError) as error:
        line = getattr(error, "lineno", 1)
        cause = getattr(error, "msg", "it is nested too deeply")
        raise BadInput(
            f"{path}, line {first_line + line - 1}: this is not valid JSON: {cause.removesuffix(' at')}. "
            "Give an array of objects, or one object on each line."
        ) from None


def _unwrap(document: Any, path: Path) -> Iterable[Any]:
    """Returns the records of a document, in any of the shapes that pandas and people give it."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if any(map(chats.is_chat, document.values())):
        return [document]
    tables = {key: list(filter(None, value)) for key, value in document.items() if is_list_of_records(value)}

    # {"train": [...], "test": [...]}
    nested = tables | {key: value for key, value in document.items() if isinstance(value, dict)}
    by_split = {
        key: list(_unwrap(nested[key], path)) for key in document if key in nested and len(splits.named_in(key)) == 1
    }
    only_splits = set(tables or nested) <= set(by_split)
    if by_split and only_splits and all(map(is_list_of_records, by_split.values())):
        return (record | {"split": key} for key, table in by_split.items() for record in table)

    # {"data": [{...}, ...]}, or such a list for each document
    if tables and not any(_names_a_side(key) or splits.named_in(key) for key in tables):
        shapes = {frozenset(record) for table in tables.values() for record in table[:1]}
        if len(shapes) == 1:
            return chain.from_iterable(tables.values())
    if len(tables) == 1:
        return next(iter(tables.values()))

    # {"rows": [[...], ...]}, and pandas's "split"
    values = list(document.values())
    if len(values) == 1 and isinstance(values[0], list) and all(isinstance(row, list) for row in values[0]):
        return values[0]
    if all(isinstance(document.get(key), list) for key in ("columns", "data")):
        return [document["columns"], *document["data"]]

    columns = _columns(document, path)
    if columns:
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))

    # {"id": {...}, ...}, and pandas's "columns"
    if values and all(isinstance(value, dict) for value in values):
        if not all(key.isdecimal() for value in values for key in value):
            return values
        rows = dict.fromkeys(key for value in values for key in value)
        return ({name: column.get(row) for name, column in document.items()} for row in rows)
    return [document]


def _columns(document: dict[str, Any], path: Path) -> dict[str, list[Any]]:
    """Returns the columns of a document such as `{"name": "news", "en": [...], "de": [...]}`, if it is one."""
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if len(lists) == len(document) and len(set(map(len, lists.values()))) == 1:
        return lists
    sides = {key: len(value) for key, value in lists.items() if _names_a_side(key)}
    if len(sides) < 2 or suffix_of(path) != ".json":  # in JSON Lines, this is one record with lists of sentences
        return {}
    lengths = set(sides.values())
    if len(lengths) > 1:
        counts = " and ".join(f"{length:,} in {key!r}" for key, length in sides.items())
        raise BadInput(f"{path} has lists of unequal lengths: {counts}. Give each one text for each pair.")
    return {key: value for key, value in lists.items() if len(value) in lengths}


def _names_a_side(key: str) -> bool:
    return bool(languages.of_field(key)) or any(fields.plain(key) in names for names in fields.USUAL.values())
