"""Turns a file, a preset or Python values into a validated spec, with errors that name the file and line."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raybench.errors import BadInput, BadSpec, unknown
from raybench.models import families
from raybench.redaction import without_secrets
from raybench.spec import limits, yaml
from raybench.spec import overrides as overriding
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.metric import METRIC_PATH_OPTIONS
from raybench.spec.model_list import as_written

SpecSource = ExperimentSpec | Mapping[str, Any] | str | Path


PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.yaml"))}
_CODE_KEYS = {"model": "class", "optimizers": "class", "strategies": "sampler", "metrics": "class"}  # by section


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
    """Returns the unvalidated spec, a name for where it came from, and the line of each dotted key."""
    if isinstance(source, ExperimentSpec):
        # Which of these keys were left to their defaults matters when an older experiment is resumed.
        models = {
            name: model.model_dump(exclude_unset=True) | {"family": model.family}
            for name, model in source.models.items()
        }
        stated = {
            "data": [entry.model_dump(exclude_unset=True) for entry in source.data],
            "model": as_written(models),
            "search": source.search.model_dump(exclude_unset=True),
        }
        unset = {"strategies"} - source.model_fields_set
        return source.model_dump(exclude=unset) | stated, "", {}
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
    """Resolves the relative paths in a spec file against the folder of that file."""
    for entry in _mappings(document.get("data")):
        if entry.get("path") is not None:
            entry["path"] = str(folder / Path(str(entry["path"])).expanduser())
    for section_name, key in _CODE_KEYS.items():
        for entry in _mappings(document.get(section_name)):
            if ".py:" in str(entry.get(key)):
                entry[key] = str(folder / Path(entry[key]).expanduser())
    for section in _mappings(document.get("search")):
        if isinstance(section.get("warm_start"), str):
            section["warm_start"] = str(folder / Path(section["warm_start"]).expanduser())
    for entry in _mappings(document.get("metrics")):
        for key in METRIC_PATH_OPTIONS:
            _anchor_if_local(entry, key, folder)
    for section in _mappings(document.get("model")):
        try:
            config_class = families.config_class(families.family_of(section))
        except BadSpec:  # validation reports it with its line, unless an override replaces the family
            continue
        for key in config_class.file_keys:
            if isinstance(section.get(key), str):
                section[key] = str(folder / Path(section[key]).expanduser())
        if config_class.weights_key:
            _anchor_if_local(section, config_class.weights_key, folder)


def _mappings(value: Any) -> list[dict[str, Any]]:
    """Returns the mappings in a section that may be one entry or a list of them."""
    entries = value if isinstance(value, list) else [value]
    return [entry for entry in entries if isinstance(entry, dict)]


def _anchor_if_local(section: dict[str, Any], key: str, folder: Path) -> None:
    """Resolves a value that is a hub name unless there is such a folder or script."""
    if isinstance(section.get(key), str):
        local = folder / Path(section[key]).expanduser()
        if local.is_dir() or (local.suffix == ".py" and local.is_file()):
            section[key] = str(local)


def _locate(key: str, origin: str, lines: dict[str, int], overrides: Mapping[str, Any]) -> tuple[str, str]:
    """Returns the key as the user wrote it, and where. Without a list of corpora, `data.0.path` is `data.path`."""
    bare = re.sub(r"\.\d+(?=\.|$)", "", key)
    for changed in overrides:
        if any(f"{name}.".startswith(f"{changed}.") or changed.startswith(f"{name}.") for name in (key, bare)):
            return bare, "--set" if origin else ""
    is_in_list = "data.1" in lines or (key.startswith("model.") and "model.0" in lines)
    written = key if is_in_list else bare
    parts = (key if ".".join(key.split(".")[:2]) in lines else bare).split(".")
    for length in range(len(parts), 0, -1):
        line = lines.get(".".join(parts[:length]))
        if line:
            return written, f"{origin}, line {line}"
    return written, origin


def to_document(experiment: ExperimentSpec) -> dict[str, Any]:
    """Returns the spec as JSON values with every key, less any password or token in its URIs."""
    document = experiment.model_dump(mode="json")
    for section, key in (("tracking", "uri"), ("resources", "storage")):
        uri = document[section][key]
        if uri and "://" in uri:
            document[section][key] = without_secrets(uri)
    return document


def to_yaml(experiment: ExperimentSpec) -> str:
    return yaml.dump(to_document(experiment))
