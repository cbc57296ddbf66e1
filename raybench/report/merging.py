"""Joins the records of experiments that ran apart, as on several machines."""

import logging
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

from raybench.errors import BadInput
from raybench.report.evidence import distinct
from raybench.report.text import listed
from raybench.results.index import JournalIndex
from raybench.results.rows import Prediction, Start
from raybench.spec import loading
from raybench.spec.changes import disagreements

log = logging.getLogger(__name__)


class Merged(JournalIndex):
    """A search that several of them have counts once."""

    def __init__(self, parts: list[JournalIndex]) -> None:
        super().__init__()
        self._parts = parts
        for part in parts:
            self.absorb(part)
        self.starts.append(_joined([part.start for part in parts]))

    def samples(self, final: str) -> list[Prediction]:
        return next((found for part in self._parts if final in part.finals and (found := part.samples(final))), [])


def merge(parts: Mapping[str, JournalIndex]) -> JournalIndex:
    """`parts` are by the names that the user knows them by. Different corpora stay apart, as datasets do."""
    for (one, first), (other, second) in combinations(parts.items(), 2):
        if found := list(_differences(first, second)):
            raise BadInput(f"{one} and {other} are not pooled: {'; '.join(found[:4])}. Report on each alone.")
    datasets = {name: sorted(part.start.grids) for name, part in parts.items()}
    if len(distinct(map(tuple, datasets.values()))) > 1:
        held = "; ".join(f"{name} has {listed(own)}" for name, own in datasets.items())
        log.info("These differ in data, and each dataset's scores are kept apart: %s.", held)
    return Merged(list(parts.values())) if len(parts) > 1 else next(iter(parts.values()))


def _differences(first: JournalIndex, second: JournalIndex) -> Iterator[str]:
    one, other = _fingerprints(first), _fingerprints(second)
    in_spec = list(disagreements(loading.load(first.start.spec), loading.load(second.start.spec)))
    yield from in_spec
    changed = [name for name, value in one.items() if value and (other.get(name) or value) != value]
    if changed and not in_spec:
        yield f"they don't have the same {changed[0]}"
    for old, new in ((first.start, second.start), (second.start, first.start)):
        shared = [summary for name, summary in new.data.items() if old.format == 1 and name in old.grids]
        for correction in distinct(correction for summary in shared for correction in summary.corrections):
            yield f"one is from an earlier release ({correction.removesuffix('.')})"


def _fingerprints(records: JournalIndex) -> dict[str, str]:
    return {name: value for start in records.starts for name, value in start.fingerprints.items()}


def _joined(starts: list[Start]) -> Start:
    def union(field: str) -> dict[str, Any]:
        return {name: value for start in starts for name, value in getattr(start, field).items()}

    return starts[0].model_copy(
        update={
            "name": " + ".join(distinct(start.name for start in starts)),
            "cells": distinct(cell for start in starts for cell in start.cells),
            "random_start": max(start.random_start for start in starts),
            **{field: union(field) for field in ("measures", "spaces", "sweeps", "grids", "data")},
        }
    )
