"""The tables of the NMT study (Agnihotri 2019): the rounds of restarts, and the learning-rate sweep."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from raybench.report.evidence import Evidence, distinct
from raybench.report.formats import Column, Entry, Header, Number, Table
from raybench.report.labels import metric_label
from raybench.report.text import hyperparameter_format
from raybench.results.rows import Cell, TrialRecord
from raybench.search.registry import described
from raybench.spec.space import OPTIMIZER

_NOTE = (
    "Each row is one training with one seed, so there is no spread. The search goes by the validation score. "
    "The test score decides nothing, and is recorded only with search.test_trials."
)


class _TrialRow(NamedTuple):
    trial: TrialRecord
    own_entries: list[Entry]  # for the columns that only one of the two tables has
    outcome: str


def rounds(evidence: Evidence, dataset: str) -> Table:
    """Builds the table of every trial of a strategy that restarts, round by round."""
    cells = [cell for cell in _cells(evidence, dataset) if described(cell.strategy).restarts]
    rows = [row for cell in cells for row in _round_rows(evidence, cell)]
    caption = f"The rounds of {', '.join(dict.fromkeys(cell.strategy for cell in cells))}"
    return _table(evidence, dataset, "rounds", caption, ["round", "steps"], rows)


def _round_rows(evidence: Evidence, cell: Cell) -> Iterator[_TrialRow]:
    records = evidence.records
    trials = [trial for trial in records.trials_of(cell) if trial.stage == "search"]
    # The search's recorded winner may be from the sweep, so the strategy's own is looked for.
    winner = None
    if records.search(cell):
        completed = [trial for trial in trials if trial.status == "completed"]
        winner = min(completed, key=lambda trial: records.loss_to_minimize(trial.objective or 0), default=None)
    groups = [list(group) for _, group in groupby(trials, key=lambda trial: trial.nominal_length)]
    by_round = dict(enumerate(groups, start=1))
    for round_number, round_trials in by_round.items():
        promoted = [trial.params for trial in by_round.get(round_number + 1, [])]
        for trial in round_trials:
            outcome = ""
            if trial is winner:
                outcome = "winner"
            elif trial.params in promoted:
                outcome = "goes on"
            yield _TrialRow(trial, [round_number, trial.length], outcome)


def sweep(evidence: Evidence, dataset: str) -> Table:
    """Builds the table of every trial of the learning-rate sweeps."""
    rows = []
    for cell in _cells(evidence, dataset):
        search = evidence.records.search(cell)
        for trial in evidence.records.trials_of(cell):
            if trial.stage == "sweep":
                outcome = "winner" if search and search.winner == trial.number else ""
                rows.append(_TrialRow(trial, [cell.strategy], outcome))
    return _table(evidence, dataset, "sweep", "The learning-rate sweep", ["strategy"], rows)


def _cells(evidence: Evidence, dataset: str) -> list[Cell]:
    return [cell for arm in evidence.arms_of(dataset) for cell in evidence.cells(dataset, arm)]


def _table(
    evidence: Evidence, dataset: str, name: str, title: str, own_columns: list[str], trial_rows: list[_TrialRow]
) -> Table:
    objective = evidence.start.objective
    label = metric_label(evidence, objective)
    cells = distinct(row.trial.cell for row in trial_rows)
    keys = distinct(key for cell in cells for key in evidence.space(cell.optimizer, cell.mode) if key != OPTIMIZER)

    rows: list[list[Entry]] = []
    for trial, own_entries, outcome in trial_rows:
        curve = evidence.records.curve(trial)
        test_score = curve[-1].test.get(objective) if curve else None
        rows.append(
            [
                trial.cell.mode,
                str(trial.cell.seed),
                *own_entries,
                trial.optimizer,
                *(_hyperparameter_entry(trial, key) for key in keys),
                label.number(trial.objective),
                label.number(test_score),
                trial.status if trial.objective is None else outcome,
            ]
        )
    header: Header = [Column(key, key.capitalize(), "group") for key in ("mode", "seed", *own_columns)]
    header.append(Column("optimizer", "Optimizer", "name"))
    header += [Column(key.removeprefix("model."), key.removeprefix("model.")) for key in keys]
    header += [label.column("validation"), label.column("test"), "outcome"]
    return evidence.table(name, dataset, title, header, rows, _NOTE, [objective])


def _hyperparameter_entry(trial: TrialRecord, key: str) -> Entry:
    value = trial.params.get(key)
    if isinstance(value, float):
        return Number(value, hyperparameter_format(value))
    return None if value is None else str(value)
