"""How a spec names the user's own code: `file.py:Name` or `module:Name`."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator


def _class_or_reference(value: Any) -> Any:
    if isinstance(value, str):
        file, _, name = value.rpartition(":")
        if file.endswith(".py"):
            return f"{Path(file).expanduser().absolute()}:{name}"
    if value is None or isinstance(value, str | type):
        return value
    raise ValueError(f"write file.py:Class or module:Class, not {value!r}")


def _as_reference(value: str | type | None) -> str | None:
    return f"{value.__module__}:{value.__qualname__}" if isinstance(value, type) else value


# A class of the user's. Reading a spec never imports it: only running one does.
ClassReference = Annotated[
    str | type | None, PlainValidator(_class_or_reference), PlainSerializer(_as_reference, when_used="json")
]
