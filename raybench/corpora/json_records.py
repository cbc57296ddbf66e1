"""JSON arrays of objects, and JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raybench.corpora.dataset import Pair
from raybench.corpora.text import read_text, split_lines
from raybench.errors import BadInput, unknown

Record = dict[str, Any]

_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")  # as of an emoji that was cut off. No encoding can write it

USUAL_FIELDS = {
    "source": ("source", "src", "input", "document", "article", "dialogue", "text"),
    "target": ("target", "tgt", "output", "summary", "highlights"),
}


def is_json(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))


def read_records(path: Path) -> list[Record]:
    """Goes by the content, since JSON Lines is often named .json. Nested keys are joined by dots."""
    text = read_text(path)
    if text.lstrip().startswith("["):
        values = _parse(text, path, first_line=1)
    else:
        values = [_parse(line, path, number) for number, line in enumerate(split_lines(text), 1) if line.strip()]
    for number, value in enumerate(values, 1):
        if not isinstance(value, dict):
            raise BadInput(f'{path}, record {number}: expected an object, such as {{"source": ..., "target": ...}}.')
    if not values:
        raise BadInput(f"{path} holds no records.")
    return [dict(_flatten(value)) for value in values]


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=str)  # a number is text as it was written
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{path}, line {first_line + error.lineno - 1}: this is not valid JSON: {error.msg}. "
            "Give an array of objects, or one object on each line."
        ) from None


def _flatten(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def find_field(records: list[Record], side: str, wanted: str | None, path: Path) -> str:
    """The field that the spec names (`de` also finds `translation.de`), or the one with a usual name."""
    fields = list({field: None for record in records for field in record})
    if wanted in fields:
        return wanted
    names = (wanted.lower(),) if wanted else USUAL_FIELDS[side]
    found = [field for field in fields if field.lower() in names or field.lower().rpartition(".")[2] in names]
    if len(found) == 1:
        return found[0]
    if wanted and not found:
        raise BadInput(f"{path}: data.{side} is an {unknown('field', wanted, fields)}")
    raise BadInput(f"{path}: which field is the {side}? Set data.{side} to one of: {', '.join(found or fields)}.")


def pairs_of(records: list[Record], source: str, target: str, path: Path) -> list[Pair]:
    def text(number: int, record: Record, field: str) -> str:
        value = record.get(field)
        if value is None or isinstance(value, str):
            return _HALF_A_CHARACTER.sub("\ufffd", value or "")
        kind = "a list" if isinstance(value, list) else repr(value)
        raise BadInput(f"{path}, record {number}: {field!r} is {kind}, not text. Make it one string.")

    return [Pair(text(n, record, source), text(n, record, target)) for n, record in enumerate(records, 1)]
