"""Decides whether a spec may continue in a results folder. Results that were computed differently are never mixed."""

import logging
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from raybench.engine.plan import Plan
from raybench.errors import BadInput
from raybench.results.folder import ResultsFolder
from raybench.results.index import FolderIndex
from raybench.results.rows import DataSummary, Start, migrated_spec
from raybench.spec import loading
from raybench.spec.changes import conflicts, disagreements, name_in_list
from raybench.spec.data import Data
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.model_list import UNNAMED

SectionT = TypeVar("SectionT", bound=BaseModel)

# The keys of `data` whose default is not what results of format 1 were made with. Each model family lists its own.
_CHANGED_DATA_KEYS = ("overlap", "validation_sample")
_FORMAT_1_STRATEGY = "asha"  # the default then

log = logging.getLogger(__name__)


def recorded_in(folder: ResultsFolder) -> FolderIndex:
    """Reads a folder's results, which may be none yet, before the folder is claimed."""
    results = FolderIndex(folder)
    if folder.journal.is_file():
        results.refresh()
    return results


def last_start(results: FolderIndex) -> Start | None:
    return results.start if results.starts and results.has_findings else None


def as_begun(spec: ExperimentSpec, results: FolderIndex) -> ExperimentSpec:
    """Gives the keys whose default has changed since format 1 the values that the folder's experiment began with."""
    if not (results.has_findings and results.first_format == 1):
        return spec

    stored = _stored_spec(results)
    kept: dict[str, Any] = {}

    def inherit(section: SectionT, old: SectionT, name: str, keys: Iterable[str]) -> SectionT:
        unset = [key for key in keys if key not in section.model_fields_set]
        values = {key: getattr(old, key) for key in unset if getattr(old, key) != getattr(section, key)}
        kept.update({f"{name}.{key}": value for key, value in values.items()})
        return section.model_copy(update=values)

    data = []
    for index, entry in enumerate(spec.data):
        old = _stored_entry(entry, index, stored.data)
        data.append(inherit(entry, old, "data", _CHANGED_DATA_KEYS) if old else entry)
    models = dict(spec.models)
    for name, model in spec.models.items():
        old_model = stored.models.get(name if stored.lists_models else UNNAMED)
        if old_model and type(model) is type(old_model):
            models[name] = inherit(model, old_model, "model", model.format_1_defaults)
    search = inherit(spec.search, stored.search, "search", ["tune_weight_decay"] if "full" in stored.modes else [])
    strategies = spec.strategies
    if "strategies" not in spec.model_fields_set and stored.strategy_names == [_FORMAT_1_STRATEGY]:
        strategies = stored.strategies
        kept["strategies"] = _FORMAT_1_STRATEGY
    if kept:
        log.info(
            "%s was begun with an earlier release, and goes on as it began, with %s. "
            "For today's defaults, give --out a new folder.",
            results.folder.root,
            ", ".join(f"{key}: {str(value).lower()}" for key, value in kept.items()),
        )
    return spec.model_copy(update={"data": data, "models": models, "search": search, "strategies": strategies})


def _stored_spec(results: FolderIndex) -> ExperimentSpec:
    """Returns the spec of the folder's last start. If that line is lost, spec.yaml says what it was."""
    stored = results.stored_spec()
    if isinstance(stored, Path) and results.first_format == 1:
        return loading.load(migrated_spec(loading.load(stored).model_dump(mode="json", exclude_unset=True)))
    return loading.load(stored)


def _stored_entry(entry: Data, index: int, stored: list[Data]) -> Data | None:
    """Finds a corpus by its name. One that is yet to be named after its files goes by its path, or else its index."""
    if entry.name:
        return next((old for old in stored if old.name == entry.name), None)
    same_files = [old for old in stored if (old.path, old.hub) == (entry.path, entry.hub)]
    return next(iter(same_files or stored[index:]), None)


def check_resumable(plan: Plan, results: FolderIndex) -> None:
    """Refuses a folder whose results come from another spec or other data, or were computed in another way."""
    if not results.has_findings:
        return
    root = results.folder.root
    stored = {name: value for start in results.starts for name, value in start.fingerprints.items()}
    # If the folder's one model is now in a list, what the folder has is about that entry.
    own_plan = plan.of_models.get(name_in_list(_stored_spec(results), plan.spec), plan)
    fingerprints = plan.fingerprints | own_plan.fingerprints
    changed = [name for name, value in fingerprints.items() if value and stored.get(name, value) != value]
    differences = list(conflicts(_stored_spec(results), plan.spec))

    last_format = results.start.format if results.starts else results.first_format
    if last_format == 1 and not differences:
        causes = list(_corrections(own_plan.data, results))
        if changed and changed[0].startswith(("data ", "text of data ")):  # keys of fingerprints.py
            causes.append(f"Its {changed[0]} is not the same: the files were edited, or they were misread then.")
        if causes:
            raise BadInput(
                f"{root} was begun with an earlier release, whose values can't be mixed with today's. "
                f"{' '.join(dict.fromkeys(causes))} Its results stay as they are, and `raybench report` shows them. "
                f"For corrected ones, run the same command with --out {shlex.quote(f'{root}-corrected')}"
            )
    if differences or changed:
        cause = "; ".join(differences[:4]) or f"its {changed[0]} changed"
        raise BadInput(
            f"{root} holds another experiment: {cause}. A study can grow in its folder, but not lose or change what "
            "it has trained. If the last run had a --set, repeat it. Otherwise give --out a new folder."
        )
    if not results.starts and any(disagreements(_stored_spec(results), plan.spec)):
        raise BadInput(
            f"{results.folder.journal} has lost its `start` line, which says how its searches were run. "
            f"Run {results.folder.spec} there once, which writes that line anew. Then the study can grow."
        )


def _corrections(data: Mapping[str, DataSummary], results: FolderIndex) -> Iterator[str]:
    for stored in _stored_spec(results).data:
        if stored.name in data:
            yield from data[str(stored.name)].corrections
