"""JSON and JSON Lines. They are told apart by their content, since the second is often named .json."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from raybench.corpora import fields, languages, limits, splits
from raybench.corpora.formats import chats, grid
from raybench.corpora.parts import Wanted
from raybench.corpora.records import Records, flatten, is_list_of_records
from raybench.corpora.text import TextFile, plain_name
from raybench.errors import BadInput

# A number is text as it was written, and NaN is how pandas writes a gap.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: None, strict=False)
_SPACE = re.compile(r"\s*")


def records(path: Path, wanted: Wanted, warnings: list[str]) -> Records:
    text = TextFile(
        path, wanted, warnings, limits.DOCUMENT if plain_name(path).lower().endswith(".json") else limits.LINE
    )
    lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
    head = list(islice(lines, 2))
    values: Iterator[tuple[str, Any]]
    if len(head) == 2 and _is_whole(head[0][1]):
        values = ((f"line {n}", value) for n, line in chain(head, lines) for value in _parse(line, path, n))
    else:
        found = list(_parse(text.whole(), path, 1))
        values = ((f"record {n}", value) for n, value in enumerate(_unwrap(found[0]) if len(found) == 1 else found, 1))

    values = ((place, _as_record(value, wanted)) for place, value in values)
    first = list(islice(values, 1))
    if first and isinstance(first[0][1], list):
        yield from grid.records_of(_all(list, chain(first, values), path), str(path), wanted, warnings)
    else:
        yield from ((place, dict(flatten(value))) for place, value in _all(dict, chain(first, values), path))


def _as_record(value: Any, wanted: Wanted) -> Any:
    """Gives a name to a bare list of messages or pairs, and to a bare text where one column is read."""
    if is_list_of_records(value):
        return {"items": value}
    if wanted.one_column and (value is None or isinstance(value, str)):
        return {"text": value}
    return value


def _all(kind: type, values: Iterable[tuple[str, Any]], path: Path) -> Iterator[tuple[str, Any]]:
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
    """Its values. There are several where objects follow one another, as jq prints them."""
    position = 0
    try:
        while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            value, position = _DECODER.raw_decode(text, position)
            yield value
    except (json.JSONDecodeError, RecursionError) as error:
        line, cause = getattr(error, "lineno", 1), getattr(error, "msg", "it is nested too deeply")
        raise BadInput(
            f"{path}, line {first_line + line - 1}: this is not valid JSON: {cause.removesuffix(' at')}. "
            "Give an array of objects, or one object on each line."
        ) from None


def _unwrap(document: Any) -> Iterable[Any]:
    """The records of a document, in the shapes that pandas and people give it."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if any(map(chats.is_chat, document.values())):
        return [document]
    tables = {key: value for key, value in document.items() if is_list_of_records(value)}
    nested = {key: value for key, value in document.items() if key in tables or isinstance(value, dict)}
    named = {key: list(_unwrap(value)) for key, value in nested.items() if len(splits.named_in(key)) == 1}
    only_splits = set(tables or nested) <= set(named)
    if named and only_splits and all(map(is_list_of_records, named.values())):
        return (record | {"split": key} for key, table in named.items() for record in table)
    if tables and not any(_names_a_side(key) or splits.named_in(key) for key in tables):
        shapes = {frozenset(table[0]) for table in tables.values()}
        if len(shapes) == 1:  # one table, or one for each document
            return chain.from_iterable(tables.values())
    if len(tables) == 1:
        return list(next(iter(tables.values())))
    if len(document) == 1:
        [rows] = document.values()
        if isinstance(rows, list) and all(isinstance(row, list) for row in rows):
            return rows
    if all(isinstance(document.get(key), list) for key in ("columns", "data")):
        return [document["columns"], *document["data"]]
    values = list(document.values())
    if all(isinstance(value, list) for value in values) and len(set(map(len, values))) == 1:
        return (dict(zip(document, row, strict=True)) for row in zip_longest(*values))
    if values and all(isinstance(value, dict) for value in values):
        if not all(key.isdecimal() for value in values for key in value):
            return values  # by id
        rows = dict.fromkeys(key for value in values for key in value)
        return ({name: column.get(row) for name, column in document.items()} for row in rows)
    return [document]


def _names_a_side(key: str) -> bool:
    return bool(languages.of_field(key)) or any(fields.plain(key) in names for names in fields.USUAL.values())
