"""Merges the journals of experiments that ran apart, as on several machines."""

import logging
from collections.abc import Iterator, Mapping
from itertools import combinations, product
from typing import Any

from raybench.digests import differing_files
from raybench.errors import BadInput
from raybench.report.evidence import distinct
from raybench.report.text import listed
from raybench.results.index import JournalIndex
from raybench.results.rows import Cell, ModelPlan, Prediction, Start
from raybench.spec import loading
from raybench.spec.changes import disagreements

log = logging.getLogger(__name__)


class MergedIndex(JournalIndex):
    """Several experiments' journals as one. A search that is in more than one of them counts once."""

    def __init__(self, parts: list[JournalIndex]) -> None:
        super().__init__()
        self._parts = parts
        for part in parts:
            self.absorb(part)
        self.starts.append(_merge_starts([part.start for part in parts]))

    def plans_metric(self, cell: Cell, metric: str) -> bool:
        return any(part.plans_metric(cell, metric) for part in self._parts)

    def samples(self, final: str) -> list[Prediction]:
        for part in self._parts:
            samples = part.samples(final) if final in part.finals else []
            if samples:
                return samples
        return []


def merge(parts: Mapping[str, JournalIndex]) -> JournalIndex:
    """Merges journals, or raises `BadInput` if their scores can't be compared.

    The keys of `parts` name them in messages. Different corpora are allowed, and stay separate datasets.
    """
    for (first_name, first), (second_name, second) in combinations(parts.items(), 2):
        differences = list(_differences(first, second))
        if differences:
            reasons = "; ".join(differences[:4])
            raise BadInput(f"{first_name} and {second_name} are not pooled: {reasons}. Report on each alone.")
    datasets_of = {name: tuple(sorted(part.start.grids)) for name, part in parts.items()}
    if len(set(datasets_of.values())) > 1:
        contents = "; ".join(f"{name} has {listed(datasets)}" for name, datasets in datasets_of.items())
        log.info("These experiments have different datasets, and each dataset's scores are kept apart: %s.", contents)
    journals = list(parts.values())
    return MergedIndex(journals) if len(journals) > 1 else journals[0]


def _differences(first: JournalIndex, second: JournalIndex) -> Iterator[str]:
    """Yields a phrase for each difference between two experiments that makes their scores incomparable."""
    in_spec = list(disagreements(loading.load(first.start.spec), loading.load(second.start.spec)))
    yield from in_spec
    if "auto" in (first.start.spec["seeds"], second.start.spec["seeds"]) and first.id != second.id:
        for dataset in first.start.grids.keys() & second.start.grids.keys():
            yield f"`seeds: auto` races the rivals on {dataset} against one another, so they must share one folder"

    first_fingerprints = _fingerprints(first)
    second_fingerprints = _fingerprints(second)
    changed = [name for name, value in first_fingerprints.items() if second_fingerprints.get(name, value) != value]
    if changed and not in_spec:
        yield f"they don't have the same {changed[0]}"
    yield from _models_with_one_key(first, second)

    for old, new in ((first.start, second.start), (second.start, first.start)):
        if old.format == 1:
            shared = [summary for dataset, summary in new.data.items() if dataset in old.grids]
            for correction in distinct(correction for summary in shared for correction in summary.corrections):
                yield f"one is from an earlier release ({correction.removesuffix('.')})"


def _models_with_one_key(first: JournalIndex, second: JournalIndex) -> Iterator[str]:
    """Yields a phrase for each listed model that would be given the results of another.

    A stored key covers the pretrained weights, but not the config and the tokenizer beside them.
    """
    for name, other_name in product(first.start.models, second.start.models):
        if name == other_name or _stored_keys(first, name).isdisjoint(_stored_keys(second, other_name)):
            continue
        ours, theirs = _settings_files(first, name), _settings_files(second, other_name)
        files = differing_files(ours, theirs)
        if files:
            yield f"{other_name} has the same weights and keys as {name}, and only another {listed(files)}"


def _stored_keys(records: JournalIndex, model: str) -> set[str]:
    """Returns the keys of a listed model's trainings and finals."""
    trainings = {trial.training for trial in records.trials if trial.cell.model == model}
    return trainings | {search.final for search in records.searches if search.final and search.cell.model == model}


def _settings_files(records: JournalIndex, model: str) -> dict[str, str]:
    """Returns the digests of a listed model's config and tokenizer files, by file name."""
    prefix, suffix = "pretrained model's ", f" of model {model}"  # as engine/fingerprints.py stores them
    return {
        key.removeprefix(prefix).removesuffix(suffix): value
        for key, value in _fingerprints(records).items()
        if key.startswith(prefix) and key.endswith(suffix)
    }


def _fingerprints(records: JournalIndex) -> dict[str, str]:
    """Returns the latest fingerprint of each input, without those that are empty."""
    latest = {name: value for start in records.starts for name, value in start.fingerprints.items()}
    return {name: value for name, value in latest.items() if value}


def _merge_starts(starts: list[Start]) -> Start:
    """Returns a start row that plans the searches of all of these. Its spec is that of the first."""
    merged: dict[str, Any] = {
        "name": " + ".join(distinct(start.name for start in starts)),
        "cells": distinct(cell for start in starts for cell in start.cells),
        "random_start": max(start.random_start for start in starts),
    }
    for field in ("measures", "spaces", "sweeps", "grids", "data", "optimizer_states", "priors"):
        merged[field] = {name: value for start in starts for name, value in getattr(start, field).items()}
    if starts[0].models:
        entries = {entry["name"]: entry for start in starts for entry in start.spec["model"]}
        merged["spec"] = starts[0].spec | {"model": list(entries.values())}
        merged["models"] = {name: _merge_models(name, starts) for name in entries}
    return starts[0].model_copy(update=merged)


def _merge_models(name: str, starts: list[Start]) -> ModelPlan:
    merged: dict[str, Any] = {field: {} for field in ModelPlan.model_fields}
    for plan in [start.models[name] for start in starts if name in start.models]:
        for field, values in plan:
            merged[field] |= values
    return ModelPlan(**merged)
