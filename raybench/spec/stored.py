"""Guards a spec that is read from a results folder. It may be anybody's, so only the user can name code to run."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from raybench.errors import BadInput
from raybench.models import families
from raybench.spec import loading
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.metric import FUNCTION


def refuse_code(document: Mapping[str, Any], optimizer: str, overrides: Mapping[str, Any], folder: Path) -> None:
    """Refuses a spec that names code for its metrics or this optimizer, unless `overrides` names each piece anew."""
    unconfirmed = {key: value for key, value in _code(loading.load(document), optimizer) if key not in overrides}
    if not unconfirmed:
        return
    for key, value in unconfirmed.items():
        if str(value).startswith("__main__:"):
            raise BadInput(
                f"{str(value).partition(':')[2]} was defined in a script or a notebook. Put it in a file, "
                f"and name that: --set {key}=FILE.py:NAME"
            )
    flags = " ".join(f"--set {shlex.quote(f'{key}={value}')}" for key, value in unconfirmed.items())
    raise BadInput(
        f"the spec in {folder} names code, which raybench never runs just because a folder asks for it. "
        f"If you trust it, name it yourself: {flags}"
    )


def _code(spec: ExperimentSpec, name: str) -> Iterator[tuple[str, object]]:
    """Yields each key that names code, with its value. Entries go by their index, since a name may hold a dot."""
    for index, model in enumerate(spec.models.values()):
        if model.family == families.OWN:
            yield f"model.{index}.class" if spec.lists_models else "model.class", model.model_dump()["class"]
    for index, optimizer in enumerate(spec.optimizers):
        if optimizer.name == name and optimizer.constructor is not None:
            yield f"optimizers.{index}.class", optimizer.constructor
    for index, metric in enumerate(spec.metrics or []):
        if FUNCTION in metric.options:
            yield f"metrics.{index}.class", metric.options[FUNCTION]
        elif "evaluate" in metric.options or re.search("^evaluate:|/", metric.name):
            yield f"metrics.{index}.evaluate", metric.options.get("evaluate", metric.name.removeprefix("evaluate:"))
        elif metric.options.get("model"):  # BERTScore's, which its library would read from a pickle
            yield f"metrics.{index}.model", metric.options["model"]
