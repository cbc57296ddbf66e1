"""The spec's `data` section."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from raybench.spec.base import Section

Task = Literal["translation", "summarization"]

SYNTHETIC = "synthetic-en-de"

# Names become folders, and parts of trial ids.
NAME = r"^\w[\w .+-]{0,79}$"


class Limit(Section):
    train: PositiveInt | None = None
    validation: PositiveInt | None = None
    test: PositiveInt | None = None


class SplitFiles(Section):
    train: str | None = None
    validation: str | None = None
    test: str | None = None


class Data(Section):
    name: str | None = Field(None, pattern=NAME)
    path: Path | None = None
    task: Task | None = None
    source: str | None = None
    target: str | None = None
    prefix: str | None = None
    splits: SplitFiles = SplitFiles()
    limit: Limit = Limit()

    @field_validator("path", mode="before")
    @classmethod
    def _absolute(cls, path: Any) -> Any:
        # Workers run in another directory. A folder may be named by a number, such as 2024.
        return path if path is None else Path(str(path)).expanduser().absolute()

    @model_validator(mode="after")
    def _is_somewhere(self) -> Self:
        if self.name is None and self.path is None:
            raise ValueError(
                "say where the corpus is, with `path: corpus/` or `--set data.path=corpus/`. "
                f"For the built-in one, use `name: {SYNTHETIC}`"
            )
        return self
