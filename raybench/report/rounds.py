"""The tables of the NMT study (Agnihotri 2019): the rounds of `restart_halving`, and the rate sweep."""

from collections.abc import Callable, Iterator
from itertools import groupby

from raybench.report.evidence import Evidence, distinct
from raybench.report.table import Entry, Number, Table, number
from raybench.report.text import form_of
from raybench.results.rows import Cell, TrialRecord
from raybench.spec.space import OPTIMIZER

_ABOUT = (
    "Each row is one training with one seed, so there is no spread. Validation decides. "
    "A test score decides nothing, and is recorded only with search.test_trials."
)

Listed = Iterator[
    tuple[TrialRecord, list[Entry], str]
]  # with what stands before its configuration, and what became of it


def rounds(evidence: Evidence, dataset: str) -> Table:
    def listed(cell: Cell, trials: list[TrialRecord]) -> Listed:
        own = [trial for trial in trials if trial.stage == "search" and cell.strategy == "restart_halving"]
        groups = [list(group) for _, group in groupby(own, key=lambda trial: trial.nominal_length)]
        finished = [trial for trial in own if trial.status == "completed" and evidence.records.search(cell)]
        best = min(finished, key=lambda trial: evidence.records.loss_to_minimize(trial.objective or 0), default=None)
        for index, group in enumerate(groups):
            later = [trial.params for following in groups[index + 1 : index + 2] for trial in following]
            for trial in group:
                yield (
                    trial,
                    [index + 1, trial.length],
                    "winner" if trial is best else "goes on" * (trial.params in later),
                )

    return _table(evidence, dataset, "rounds", "The rounds of restart_halving", ["round", "steps"], listed)


def sweep(evidence: Evidence, dataset: str) -> Table:
    def listed(cell: Cell, trials: list[TrialRecord]) -> Listed:
        winner = search.winner if (search := evidence.records.search(cell)) else None
        return ((t, [cell.strategy], "winner" * (t.number == winner)) for t in trials if t.stage == "sweep")

    return _table(evidence, dataset, "sweep", "The rate sweep", ["strategy"], listed)


def _table(
    evidence: Evidence,
    dataset: str,
    kind: str,
    title: str,
    leading: list[str],
    listed: Callable[[Cell, list[TrialRecord]], Listed],
) -> Table:
    records, objective = evidence.records, evidence.start.objective
    cells = [cell for arm in evidence.arms_of(dataset) for cell in evidence.cells(dataset, arm)]
    found = [entry for cell in cells for entry in listed(cell, records.trials_of(cell))]
    spaces = [evidence.space(*names) for names in distinct(trial.cell[1:3] for trial, _, _ in found)]
    keys = [key for key in distinct(key for space in spaces for key in space) if key != OPTIMIZER]

    rows: list[list[Entry]] = []
    for trial, before, fate in found:
        cell, curve = trial.cell, records.curve(trial)
        rows.append(
            [
                *(cell.mode, str(cell.seed), *before, trial.optimizer),
                *(_value(trial, key) for key in keys),
                number(trial.objective, evidence.form(objective)),
                number(curve[-1].test.get(objective) if curve else None, evidence.form(objective)),
                trial.status if trial.objective is None else fate,
            ]
        )
    header = ["mode", "seed", *leading, "optimizer", *(key.removeprefix("model.") for key in keys)]
    header += [f"validation {objective}", f"test {objective}", "outcome"]
    return evidence.table(kind, dataset, title, header, rows, _ABOUT, evidence.signatures([objective], dataset))


def _value(trial: TrialRecord, key: str) -> Entry:
    value = trial.params.get(key)
    if isinstance(value, float):
        return Number(value, form_of(value))
    return None if value is None else str(value)
