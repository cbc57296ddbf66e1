"""How a spec names the user's own code: `file.py:Name` or `module:Name`."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator


def with_absolute_path(reference: str) -> str:
    """Resolves the path of `file.py:Name`, since workers run in another directory."""
    file, _, name = reference.rpartition(":")
    return f"{Path(file).expanduser().absolute()}:{name}" if file.endswith(".py") else reference


def _class_or_reference(value: Any) -> Any:
    if isinstance(value, str):
        return with_absolute_path(value)
    if value is None or isinstance(value, type):
        return value
    raise ValueError(f"write file.py:Class or module:Class, not {value!r}")


def as_reference(value: Any) -> str | None:
    """Returns `module:Name` for a class or a function, and a reference as it is."""
    return value if value is None or isinstance(value, str) else f"{value.__module__}:{value.__qualname__}"


# A class of the user's. Reading a spec never imports it: only running one does.
ClassReference = Annotated[
    str | type | None, PlainValidator(_class_or_reference), PlainSerializer(as_reference, when_used="json")
]
