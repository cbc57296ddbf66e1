"""The base class and the value types that all sections of a spec share."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from raybench.errors import unknown
from raybench.params import Value
from raybench.spec import yaml

Mode = Literal["default", "basic", "full"]


def refuse_unknown(kind: str, name: object, valid: Iterable[str], *, at: str) -> PydanticCustomError:
    """Returns the validation error for an unknown name. It points at the key `at` of the current section."""
    context = {"problem": unknown(kind, name, valid), "at": at}
    return PydanticCustomError(f"unknown_{kind}", "{problem}", context)


class Section(BaseModel):
    """An immutable part of a spec. It refuses unknown keys, and suggests the nearest valid one.

    The string below each field is its entry in docs/keys.md, which `make docs` writes. Where the field's value doesn't
    show the real default, the string ends with a sentence such as "Default: the model's own."
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, serialize_by_alias=True
    )

    @classmethod
    def valid_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        if value is None:  # a heading with nothing under it
            return {}
        if isinstance(value, dict):
            for key, item in value.items():
                if key not in cls.valid_keys():
                    raise refuse_unknown("key", key, cls.valid_keys(), at=str(key))
                # pydantic would take true for 1.
                takes_bool = getattr(cls.model_fields.get(key), "annotation", None) is bool
                if isinstance(item, bool) and not takes_bool:
                    raise PydanticCustomError(
                        "no_switch", "", {"problem": "this key doesn't take true or false.", "at": key}
                    )
        return value


def as_list(value: Any) -> Any:
    """Lets a list be written as one item, or as `a,b,c`, which needs none of the quotes that `ray submit` drops."""
    if isinstance(value, str):
        return [yaml.parse_value(item.strip()) for item in value.split(",")]
    return value if isinstance(value, list | tuple | range) else [value]


def entry_names(entries: list[Any] | None) -> list[str]:
    """Returns the names in a dumped list, whose entries may be written as their names alone."""
    return [entry["name"] if isinstance(entry, dict) else entry for entry in entries or []]


def set_dotted(document: dict[str, Any], key: str, value: Value) -> None:
    """Sets a dotted key in a dumped section. An optional section on the way is created if it is None."""
    *parents, name = key.split(".")
    for parent in parents:
        document[parent] = document.get(parent) or {}
        document = document[parent]
    document[name] = value


T = TypeVar("T")
Many = Annotated[list[T], BeforeValidator(as_list)]
