"""A record: one row of a table, or one object of a JSON file, with its fields by name."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

Record = dict[str, Any]
Records = Iterable[tuple[str, Record]]  # each with its place in the file, such as "line 7"


class LeftOut(dict[str, Any]):
    """Stands in for a record that gives no pair, so that it is counted. The reason can follow "because"."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason


class Changed(str):
    """A text that isn't quite what the file holds, so that its pair is counted. The reasons can follow "because"."""

    reasons: tuple[str, ...]

    def __new__(cls, text: str, *reasons: str) -> Self:
        changed = super().__new__(cls, text)
        changed.reasons = reasons
        return changed


def flatten(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Names nested fields by their path, as in `translation.de`."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def is_list_of_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)
