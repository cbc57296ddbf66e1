"""Writes trials.csv and results.csv, which are views of the journal and are rewritten as it grows."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from raybench.results.folder import write_atomically
from raybench.results.index import FolderIndex
from raybench.results.rows import UNTRAINED, Final, SearchRecord, TrialRecord

HeaderAndRows = tuple[Sequence[str], Iterable[Sequence[object]]]


def write_csv_files(results: FolderIndex) -> None:
    """Rewrites both files from the index."""
    write_csv(results.folder.trials, *trial_rows(results))
    write_csv(results.folder.results, *result_rows(results))


def trial_rows(results: FolderIndex) -> HeaderAndRows:
    """Returns what trials.csv holds, before it is turned into text."""
    columns = ["trial", "status", "steps", "objective", "params", "seconds", "stage", "reason", "steps_charged"]
    names = results.start.cell_columns
    trials = [*results.trials, *results.earlier_trials]
    return [*names, *columns], ([*trial.cell[: len(names)], *_trial_row(trial)] for trial in trials)


def result_rows(results: FolderIndex) -> HeaderAndRows:
    """Returns what results.csv holds, before it is turned into text."""
    metrics = results.start.metrics
    names = results.start.cell_columns
    staged = [(search, results.stage_of(search.cell)) for search in results.searches]
    staged += [(search, "earlier") for search in results.earlier_searches]
    return (
        [
            *names,
            *("steps_charged", "objective", "params"),
            *(f"test_{metric}" for metric in metrics),
            *("steps_unspent", "steps_swept", "objective_before_sweep"),
            *("best_step", "empty_share", "capped_share", "status", "stage"),
        ],
        (
            [*search.cell[: len(names)], *_result_row(search, results.final_of(search), metrics), stage]
            for search, stage in staged
        ),
    )


def _trial_row(trial: TrialRecord) -> list[object]:
    return [
        *(trial.id, trial.status, trial.steps, trial.objective, json.dumps(trial.params)),
        *(round(trial.seconds, 3), trial.stage, trial.reason, trial.charged),
    ]


def _result_row(search: SearchRecord, final: Final | None, metrics: list[str]) -> list[object]:
    status = _status(search, final)
    final = final or Final(key="", curve=[])
    return [
        *(search.charged, search.objective, json.dumps(search.params)),
        *(final.test.get(metric) for metric in metrics),
        *(search.budget - search.charged, search.swept, search.before_sweep),
        *(final.best_step, final.empty_share, final.capped_share, status),
    ]


def _status(search: SearchRecord, final: Final | None) -> str:
    if search.winner is None and search.cell.optimizer != UNTRAINED:
        return "no winner"
    if final is None:
        return "final failed"
    return "completed" if final.test else "final diverged"


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_atomically(path, csv_text(header, rows))


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns the rows as CSV that is safe to open in a spreadsheet."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_escape_formula, row) for row in (header, *rows))
    return text.getvalue()


def _escape_formula(value: object) -> object:
    """Puts an apostrophe before text that starts like a formula, so that a spreadsheet doesn't run it."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
