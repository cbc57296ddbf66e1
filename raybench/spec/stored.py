"""A spec that comes out of a results folder. It may be anybody's, so only the user can name code to run."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from raybench.errors import BadInput
from raybench.spec import loading
from raybench.spec.experiment import Experiment

_PLACES = re.compile(
    r"resources\..*|optimizers\..*class|metrics\..*(evaluate|model)|data\.(.*\.)?path|model\.(pretrained|.*_vocabulary)"
)


def changes_no_result(key: str) -> bool:
    """Whether this key only says where something is, or how it runs."""
    return bool(_PLACES.fullmatch(key))


def refuse_code(document: Mapping[str, Any], overrides: Mapping[str, Any], folder: Path) -> None:
    """Refuses a spec that names code, unless `overrides` names each piece of it anew."""
    if unnamed := {key: value for key, value in _code(loading.load(document)) if key not in overrides}:
        flags = " ".join(f"--set {shlex.quote(f'{key}={value}')}" for key, value in unnamed.items())
        raise BadInput(
            f"the spec in {folder} names code, which raybench doesn't run on a folder's word. "
            f"If you trust it, name it yourself: {flags}"
        )


def _code(spec: Experiment) -> Iterator[tuple[str, object]]:
    """Entries go by their index, since a name may hold a dot."""
    for index, optimizer in enumerate(spec.optimizers):
        if optimizer.constructor is not None:
            yield f"optimizers.{index}.class", optimizer.constructor
    for index, metric in enumerate(spec.metrics or []):
        if "evaluate" in metric.options or re.search("^evaluate:|/", metric.name):
            yield f"metrics.{index}.evaluate", metric.options.get("evaluate", metric.name.removeprefix("evaluate:"))
        elif metric.options.get("model"):  # BERTScore's, which its library would read from a pickle
            yield f"metrics.{index}.model", metric.options["model"]
