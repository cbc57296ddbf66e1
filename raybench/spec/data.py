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
    """The most training pairs for each direction, drawn at random. Default: all."""
    validation: PositiveInt | None = None
    """The most validation pairs. Default: all."""
    test: PositiveInt | None = None
    """The most test pairs. Default: all."""
    characters: PositiveInt | None = None
    """Leaves out pairs with a side longer than this, before the other limits apply."""


def _texts(value: Any) -> Any:
    """Splits `a,b,c` into a list. The items stay strings, since `no` is Norwegian and 007 may be a name."""
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else as_list(value)


Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(_texts), Field(min_length=1)]


class SplitFiles(Section):
    """Names the files, or the parts of a corpus, that make up each split."""

    train: Names | None = None
    """The training files, as names, words of names or patterns. Default: by name."""
    validation: Names | None = None
    """The validation files. Default: by name."""
    test: Names | None = None
    """The test files. Default: by name."""

    @property
    def given(self) -> bool:
        return bool(self.train or self.validation or self.test)


class Data(Section):
    """One corpus of the experiment."""

    name: str | None = Field(None, pattern=NAME)
    """A named corpus, or a label for yours. Default: from the path."""
    path: Path | None = None
    """A file, folder, archive or common prefix, relative to the spec's file."""
    hub: str | None = None
    """A dataset on the Hugging Face hub, as `owner/name`."""
    config: str | None = None
    """The hub dataset's configuration."""
    revision: str | None = None
    """The hub dataset's commit, tag or branch."""
    task: Task | None = None
    """`translation` or `summarization`. Default: detected."""
    source: str | list[str] | None = None
    """The source's language or field. A list of languages trains several directions. Default: detected."""
    target: str | list[str] | None = None
    """The target's language or field, or a list of languages. Default: detected."""
    language: str | None = None
    """The targets' language, which the metrics need. Default: from `target`."""
    references: Names | None = None
    """The fields of a table that hold further references."""
    target_lists: Literal["references", "sentences"] | None = None
    """Whether a list in the target field holds `references`, or the `sentences` of one text. Default: detected."""
    columns: Names | None = None
    """The columns' names, in order, for a table with no header."""
    encoding: str | None = None
    """The encoding of files without a byte-order mark. Default: UTF-8."""
    prefix: str | None = None
    """Text to put before each source of a pretrained model. Default: T5's own, for T5's relatives."""
    splits: SplitFiles = SplitFiles()
    limit: Limit = Limit()
    overlap: Literal["remove", "keep"] | None = None
    """Whether to `remove` or `keep` a training pair whose source is also in validation or test.
    Default: `remove`; `keep` for a named corpus."""
    validation_sample: Literal["shared", "by_seed"] = "shared"
    """With `shared`, all seeds draw the same validation pairs. With `by_seed`, each draws its own."""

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
