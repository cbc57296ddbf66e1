"""JSON and JSON Lines. They are told apart by their content, since the second is often named .json."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from raybench.corpora import limits, splits
from raybench.corpora.fields import Records, flatten
from raybench.corpora.formats import grid
from raybench.corpora.parts import Wanted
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

    first = list(islice(values, 1))
    if first and isinstance(first[0][1], list):
        yield from grid.records_of(_all(list, chain(first, values), path), str(path), wanted, warnings)
    else:
        yield from ((place, dict(flatten(value))) for place, value in _all(dict, chain(first, values), path))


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
    tables = {k: v for k, v in document.items() if isinstance(v, list) and v and all(isinstance(r, dict) for r in v)}
    if tables and all(len(splits.named_in(key)) == 1 for key in tables):
        return (record | {"split": key} for key, table in tables.items() for record in table)
    if len(tables) == 1:
        return next(iter(tables.values()))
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
