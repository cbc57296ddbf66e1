"""From a file, a preset or Python values to a validated spec, with errors that say where to look."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raybench.errors import BadInput, BadSpec, unknown
from raybench.redaction import without_secrets
from raybench.spec import limits, yaml
from raybench.spec import overrides as overriding
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.model import VOCABULARY_FILES

SpecSource = ExperimentSpec | Mapping[str, Any] | str | Path

_METRIC_FILES = ("model", "evaluate")

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.yaml"))}


@contextmanager
def opened(source: SpecSource, overrides: Mapping[str, Any] | None = None) -> Iterator[ExperimentSpec]:
    """Yields the spec. A `BadSpec` raised in the block is given its file and line."""
    overrides = overrides or {}
    document, origin, lines = _read(source)
    try:
        for key, value in overrides.items():
            limits.check_document(value)
            overriding.apply(document, key, copy.deepcopy(value))
        yield ExperimentSpec(**{str(key): value for key, value in document.items()})
    except BadSpec as error:
        key, where = _locate(error.key, origin, lines, overrides)
        raise BadInput(": ".join(filter(None, [where, key, error.problem]))) from None


def load(source: SpecSource, overrides: Mapping[str, Any] | None = None) -> ExperimentSpec:
    with opened(source, overrides) as experiment:
        return experiment


def _read(source: SpecSource) -> tuple[dict[str, Any], str, dict[str, int]]:
    if isinstance(source, ExperimentSpec):
        # Which of these keys were left to their defaults matters when an older experiment is resumed.
        stated = {
            "data": [entry.model_dump(exclude_unset=True) for entry in source.data],
            "model": source.model.model_dump(exclude_unset=True) | {"family": source.model.family},
        }
        return source.model_dump() | stated, "", {}
    if isinstance(source, Mapping):
        limits.check_document(source)
        return copy.deepcopy(dict(source)), "", {}
    path = Path(source).expanduser()
    if not path.is_file():
        if str(source) in PRESETS:
            return yaml.read(PRESETS[str(source)])[0], f"preset {source}", {}
        if path.suffix or len(path.parts) > 1 or path.exists():
            raise BadInput(f"{source}: no such file. Give a YAML spec, or a preset: {', '.join(PRESETS)}.")
        raise BadInput(f"{source} is not a file, and is an {unknown('preset', source, PRESETS)}")
    document, lines = yaml.read(path)
    if not isinstance(document, dict):
        raise BadInput(f"{path}: a spec is a mapping with keys such as data, model and optimizers.")
    document.setdefault("name", re.sub(r"[^\w.+-]+", "-", path.stem).strip(".+-")[:80] or "experiment")
    _anchor(document, path.absolute().parent)
    return document, str(path), lines


def _anchor(document: dict[str, Any], folder: Path) -> None:
    """Makes a file's paths relative to that file."""
    data, model = document.get("data"), document.get("model")
    for entry in data if isinstance(data, list) else [data]:
        if isinstance(entry, dict) and entry.get("path") is not None:
            entry["path"] = str(folder / Path(str(entry["path"])).expanduser())
    optimizers = document.get("optimizers")
    for entry in optimizers if isinstance(optimizers, list) else [optimizers]:
        if isinstance(entry, dict) and ".py:" in str(entry.get("class")):
            entry["class"] = str(folder / Path(entry["class"]).expanduser())
    for key in VOCABULARY_FILES:
        if isinstance(model, dict) and isinstance(model.get(key), str):
            model[key] = str(folder / Path(model[key]).expanduser())
    # These are a hub's names, unless there is such a folder.
    metrics = document.get("metrics")
    either = [(entry, key) for entry in (metrics if isinstance(metrics, list) else [metrics]) for key in _METRIC_FILES]
    for section, key in [(model, "pretrained"), *either]:
        if isinstance(section, dict) and isinstance(name := section.get(key), str):
            local = folder / Path(name).expanduser()
            if local.is_dir() or (local.suffix == ".py" and local.is_file()):
                section[key] = str(local)


def _locate(key: str, origin: str, lines: dict[str, int], overrides: Mapping[str, Any]) -> tuple[str, str]:
    """The key as the user wrote it, and where: `data.0.path` is `data.path` if there is no list."""
    bare = re.sub(r"\.\d+(?=\.|$)", "", key)
    for changed in overrides:
        if any(f"{name}.".startswith(f"{changed}.") or changed.startswith(f"{name}.") for name in (key, bare)):
            return bare, "--set" if origin else ""
    written = key if any(line_key.startswith("data.1") for line_key in lines) else bare
    parts = (key if ".".join(key.split(".")[:2]) in lines else bare).split(".")
    for length in range(len(parts), 0, -1):
        if line := lines.get(".".join(parts[:length])):
            return written, f"{origin}, line {line}"
    return written, origin


def to_document(experiment: ExperimentSpec) -> dict[str, Any]:
    """The spec with every key, less any password or token in its URIs."""
    document = experiment.model_dump(mode="json")
    for section, key in (("tracking", "uri"), ("resources", "storage")):
        if "://" in (uri := document[section][key] or ""):
            document[section][key] = without_secrets(uri)
    return document


def to_yaml(experiment: ExperimentSpec) -> str:
    return yaml.dump(to_document(experiment))
