"""The spec's `data` section."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from raybench.spec.base import Section, as_list

Task = Literal["translation", "summarization"]

SYNTHETIC = "synthetic-en-de"

# Names become folders, and parts of trial ids.
NAME = r"^\w[\w .+-]{0,79}$"


class Limit(Section):
    """Caps the pairs of each split, and the characters of a pair's longer side."""

    train: PositiveInt | None = None
    validation: PositiveInt | None = None
    test: PositiveInt | None = None
    characters: PositiveInt | None = None


def _texts(value: Any) -> Any:
    """Splits `a,b,c` into a list. The items stay strings, since `no` is Norwegian and 007 may be a name."""
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else as_list(value)


Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(_texts), Field(min_length=1)]


class SplitFiles(Section):
    """Names the files, or the parts of a corpus, that make up each split."""

    train: Names | None = None
    validation: Names | None = None
    test: Names | None = None

    @property
    def given(self) -> bool:
        return bool(self.train or self.validation or self.test)


class Data(Section):
    """One corpus of the experiment. docs/data.md says what each key means."""

    name: str | None = Field(None, pattern=NAME)
    path: Path | None = None
    hub: str | None = None
    config: str | None = None
    revision: str | None = None
    task: Task | None = None
    source: str | list[str] | None = None
    target: str | list[str] | None = None
    language: str | None = None
    references: Names | None = None
    target_lists: Literal["references", "sentences"] | None = None
    columns: Names | None = None
    encoding: str | None = None
    prefix: str | None = None
    splits: SplitFiles = SplitFiles()
    limit: Limit = Limit()
    overlap: Literal["remove", "keep"] | None = None
    validation_sample: Literal["shared", "by_seed"] = "shared"

    @field_validator("source", "target", mode="plain")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        if value is None:
            return None
        # A column's name may hold a comma, so only language codes are split at one.
        if isinstance(value, str) and re.fullmatch(r"[\w-]+(,[\w-]+)+", value):
            names = value.split(",")
        else:
            names = list(value) if isinstance(value, list | tuple) else [value]
        if not names or not all(type(name) in (str, int) and name != "" for name in names):
            raise ValueError(f"give a language or a column, or a list of languages, not {value!r}")
        names = list(dict.fromkeys(map(str, names)))
        return names if len(names) > 1 else names[0]

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"{name!r} is not an encoding. Give one such as windows-1250 or shift_jis") from None
        return name

    @field_validator("path", mode="before")
    @classmethod
    def _absolute(cls, path: Any) -> Any:
        # Workers run in another directory. A folder may be named by a number, such as 2024.
        return path if path is None else Path(str(path)).expanduser().absolute()

    @model_validator(mode="after")
    def _is_somewhere(self) -> Self:
        if self.path and self.hub:
            raise ValueError("give path or hub, not both")
        if (self.config or self.revision) and not self.hub:
            raise ValueError("config and revision belong to a hub dataset. Set `hub: owner/name`, or remove them")
        if not (self.name or self.path or self.hub):
            raise ValueError(
                "say where the corpus is, with `path: corpus/` or `--set data.path=corpus/`. "
                f"For a named one, use `name: {SYNTHETIC}` or another from `raybench list`"
            )
        return self
