"""One entry of the spec's `metrics`."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, SerializationInfo, model_serializer, model_validator

from raybench.spec.classes import as_reference, with_absolute_path

METRIC_PATH_OPTIONS = ("model", "evaluate")  # the options of a metric that may name a local file or folder
FUNCTION = "class"  # the option that names a function of the user's. It is spelt as for an optimizer


class Metric(BaseModel):
    """A metric's name. Any other key is one of that metric's options."""

    model_config = ConfigDict(frozen=True, extra="allow")

    name: str

    @model_validator(mode="before")
    @classmethod
    def _function_or_reference(cls, entry: Any) -> Any:
        if not isinstance(entry, dict) or FUNCTION not in entry:
            return entry
        given = entry[FUNCTION]
        if isinstance(given, str):
            return entry | {FUNCTION: with_absolute_path(given)}
        if not hasattr(given, "__qualname__"):
            raise ValueError(
                f"for `class`, write file.py:function or module:function, or give a function, not {given!r}"
            )
        return entry

    @model_serializer
    def _with_function_by_name(self, info: SerializationInfo) -> dict[str, Any]:
        entry = {"name": self.name} | self.options
        if FUNCTION in entry and info.mode_is_json():
            entry[FUNCTION] = as_reference(entry[FUNCTION])
        return entry

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}

    @property
    def portable(self) -> dict[str, Any]:
        """Its name and options, with each path cut to its last part. The files are compared by fingerprint."""
        stated = self.model_dump(mode="json")
        paths = {key: Path(str(stated[key])) for key in (*METRIC_PATH_OPTIONS, FUNCTION) if key in stated}
        return stated | {key: path.name for key, path in paths.items() if path.is_absolute()}
