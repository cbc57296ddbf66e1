"""A results folder's tables as pandas DataFrames. Those that have a CSV file are built from its rows."""

import json
from collections.abc import Callable, Iterable, Sequence

import pandas as pd

from raybench.errors import BadInput, unknown
from raybench.report.evidence import Evidence, distinct
from raybench.report.verdicts import verdicts
from raybench.report.writing import verdict_rows
from raybench.results.csv_files import HeaderAndRows, result_rows, trial_rows
from raybench.results.index import FolderIndex

# The dtypes of the columns that are not floats. They are named, so that they hold for an empty table too.
_DTYPES = {
    **dict.fromkeys(("dataset", "optimizer", "mode", "strategy", "trial", "stage", "status", "reason"), "string"),
    **dict.fromkeys(("model", "params", "question", "metric", "a", "b", "verdict", "at", "note"), "string"),
    **dict.fromkeys(("seed", "seeds", "step", "steps", "steps_charged", "steps_unspent", "steps_swept"), "int64"),
    **dict.fromkeys(("best_step", "more_seeds"), "Int64"),  # pandas's integers that may be missing
    "diverged": "bool",
}


def data_frame(records: FolderIndex, name: str) -> pd.DataFrame:
    """Returns the table of that name. One that has `params` gets a column for each hyperparameter too."""
    if name not in _TABLES:
        raise BadInput(unknown("table", name, _TABLES))
    header, rows = _TABLES[name](records)
    rows = list(rows)
    columns = {}
    for index, column in enumerate(header):
        values = [row[index] for row in rows]
        columns[column] = pd.Series(values, dtype=_DTYPES.get(column) or _dtype_of(values))
    all_params = [json.loads(text) for text in columns.get("params", [])]
    for key in distinct(key for params in all_params for key in params):
        values = [params.get(key) for params in all_params]
        column = f"params_{key}" if key in header else key  # as for the `optimizer` of a joint search
        columns[column] = pd.Series(values, dtype=_dtype_of(values))
    return pd.DataFrame(columns)


def _dtype_of(values: Iterable[object]) -> str:
    """Returns a dtype that can hold these values and missing ones. pandas would turn such integers into floats."""
    kinds = {type(value) for value in values if value is not None}
    for kind, dtype in ((bool, "boolean"), (int, "Int64"), (str, "string")):
        if kinds == {kind}:
            return dtype
    return "float64" if kinds <= {int, float} else "object"


def _curve_rows(records: FolderIndex) -> HeaderAndRows:
    """Returns a row for each evaluation of each finished trial. A winner's have its final's other metrics too."""
    metrics = records.start.metrics
    names = records.start.cell_columns
    header = [*names, "trial", "stage", "step", "diverged", "train_loss"]
    header += [*(f"validation_{metric}" for metric in metrics), "train_seconds", "eval_seconds", "params"]
    scores_in_finals = {
        (each.training, each.decoding, each.step): each.scores
        for final in records.finals.values()
        for each in final.curve
    }
    rows: list[Sequence[object]] = []
    for trial in [*records.trials, *records.earlier_trials]:
        params = json.dumps(trial.params)
        for each in records.curve(trial):
            scores = scores_in_finals.get((each.training, each.decoding, each.step), {}) | each.scores
            row = [*trial.cell[: len(names)], trial.id, trial.stage, each.step, each.diverged, each.train_loss]
            rows.append([*row, *map(scores.get, metrics), each.train_seconds, each.eval_seconds, params])
    return header, rows


def _verdict_rows(records: FolderIndex) -> HeaderAndRows:
    evidence = Evidence(records)
    return verdict_rows(evidence, verdicts(evidence))


_TABLES: dict[str, Callable[[FolderIndex], HeaderAndRows]] = {
    "results": result_rows,
    "trials": trial_rows,
    "curves": _curve_rows,
    "verdicts": _verdict_rows,
}
