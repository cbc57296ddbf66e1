"""One entry of the spec's `metrics`."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

METRIC_PATH_OPTIONS = ("model", "evaluate")  # the options of a metric that may name a local file or folder


class Metric(BaseModel):
    """A metric's name. Any other key is one of that metric's options."""

    model_config = ConfigDict(frozen=True, extra="allow")

    name: str

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}

    @property
    def portable(self) -> dict[str, Any]:
        """Its name and options, with each path cut to its last part. The files are compared by fingerprint."""
        stated = self.model_dump(mode="json")
        paths = {key: Path(str(stated[key])) for key in METRIC_PATH_OPTIONS if key in stated}
        return stated | {key: path.name for key, path in paths.items() if path.is_absolute()}
