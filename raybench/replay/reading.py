"""Reads curves from a results folder, from JSON Lines, or from the published NMT curves."""

import itertools
import json
import logging
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, PositiveInt, ValidationError, model_validator

from raybench.corpora.text import TextFile
from raybench.errors import BadInput
from raybench.params import Params
from raybench.report.evidence import Evidence
from raybench.results.folder import JOURNAL
from raybench.results.index import FolderIndex
from raybench.results.rows import TrialRecord
from raybench.search.curves import Curve, CurveSet, curve_of
from raybench.search.registry import UNBIASED, described
from raybench.spec.base import Section
from raybench.spec.train import STEADY_SCHEDULES

MIN_CURVES = 3
_LOWER_IS_BETTER = re.compile("loss|perplexity|ppl", re.IGNORECASE)

log = logging.getLogger(__name__)


def read_tasks(path: Path) -> list[CurveSet]:
    """Reads the tasks at `path`, and leaves out those with too few full curves."""
    if (path / JOURNAL).exists():
        tasks = _from_results(FolderIndex.read(path))
    elif path.is_dir():
        files = sorted(file for pattern in ("*.jsonl", "*.jsonl.gz") for file in path.glob(pattern))
        if len(files) != 1:
            raise BadInput(f"{path} is not a results folder, and has {len(files)} JSON Lines files. Give one file.")
        tasks = _from_lines(files[0])
    else:
        tasks = _from_lines(path)
    usable = [task for task in tasks if len(task.finished) >= MIN_CURVES]
    if not usable:
        raise BadInput(
            f"{path} has no task with {MIN_CURVES} or more full curves. "
            "Record some with `strategies: [random]` and a budget of 40 or more."
        )
    if len(usable) < len(tasks):
        left_out = ", ".join(task.name for task in tasks if task not in usable)
        log.warning("Left out, with under %d full curves: %s.", MIN_CURVES, left_out)
    return usable


def _from_results(results: FolderIndex) -> list[CurveSet]:
    """Returns a task for each dataset, optimizer and mode, with the trials of all seeds.

    If the seeds have different validation samples, their differences make the rankings look steadier than they are.
    """
    groups: dict[str, list[TrialRecord]] = defaultdict(list)
    for trial in results.trials:
        cell = trial.cell
        if trial.status in ("completed", "diverged") and cell.mode != "default" and trial.stage == "search":
            groups[f"{cell.dataset_and_model}/{cell.optimizer}/{cell.mode}"].append(trial)
    return [_least_biased_task(name, trials, results) for name, trials in groups.items()]


def _least_biased_task(name: str, trials: list[TrialRecord], results: FolderIndex) -> CurveSet:
    """Makes a task from the strategies that sample the space most evenly and still give enough curves."""
    unbiased = [trial for trial in trials if trial.cell.strategy in UNBIASED]
    unpruned = [trial for trial in trials if not described(trial.cell.strategy).prunes]
    learned = "Some of these configurations were chosen by earlier results, so they are biased towards good ones."
    for chosen, caveat in ((unbiased, ""), (unpruned, learned)):
        task = _task(name, chosen, results, caveat)
        if len(task.finished) >= MIN_CURVES:
            return task
    caveat = "These are only the trials that early stopping let finish, which makes it look better than it is."
    return _task(name, trials, results, caveat, survivors=True)


def _task(name: str, trials: list[TrialRecord], results: FolderIndex, caveat: str, survivors: bool = False) -> CurveSet:
    by_training = {(trial.training, trial.decoding): trial for trial in trials}
    curves = [curve_of(trial, results) for trial in by_training.values()]
    # A trial that shared another's training may have been scored only where that had a checkpoint.
    steps = sorted({step for curve in curves if curve.steps and curve.final < math.inf for step in curve.steps})
    without_gaps = [curve for curve in curves if curve.steps and curve.steps == steps[: len(curve.steps)]]
    if len(without_gaps) < len(curves):
        caveat += f" Curves with gaps are left out: {len(curves) - len(without_gaps)}."
    subset = Evidence(results).subset(trials[0].cell.dataset) if trials else ""
    if subset:
        caveat += f" They are on {subset}."
    start = results.start
    cell = trials[0].cell if trials else None
    prior = start.for_model(cell.model).priors.get(cell.dataset, {}).get(cell.optimizer) if cell else None
    decays = start.spec["train"]["schedule"] not in STEADY_SCHEDULES
    return CurveSet(
        name, start.objective, start.maximize, without_gaps, caveat.strip(), survivors, prior, decays, start.margin
    )


class CurveLine(Section):
    """One line of a JSON Lines file, which holds one training. Lines with the same `task` are compared.

    `curve` has the validation scores in order, and the last is the result. `steps` is the compute used by each score,
    by default 1, 2, 3 and so on. In `params`, `auto` and `grid` take `lr` for the learning rate.
    """

    model_config = ConfigDict(allow_inf_nan=True)

    task: str = "curves"
    metric: str = "loss"
    maximize: bool = False
    params: Params = Field(default_factory=dict)
    curve: list[float | None] = Field(min_length=1)
    steps: list[PositiveInt] | None = None

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if self.steps is not None:
            is_rising = all(earlier < later for earlier, later in itertools.pairwise(self.steps))
            if not is_rising or len(self.steps) != len(self.curve):
                raise ValueError("steps must rise, and have one entry for each score in curve")
        return self

    def to_curve(self) -> Curve:
        """Returns the curve as losses to minimize. It ends with an infinite loss at the first null or NaN."""
        losses = []
        for score in self.curve:
            if score is None or not math.isfinite(score):
                losses.append(math.inf)
                break
            losses.append(-score if self.maximize else score)
        steps = self.steps or list(range(1, len(self.curve) + 1))
        return Curve(self.params, steps[: len(losses)], losses)


def _from_nmtlc(record: dict[str, Any]) -> dict[str, Any]:
    """Converts a record of Zhang and Duh 2024 to the fields of a `CurveLine`.

    Each of their models kept its best checkpoint, so the curve is its lowest perplexity so far.
    """
    params = {"lr" if key == "initial_lr" else key: value for key, value in dict(record["hyperparams"]).items()}
    return {
        "task": f"{record['task']}/{record['dataset_name']}",
        "metric": "perplexity",
        "params": params | {"basemodel": record["basemodel"]},
        "curve": list(itertools.accumulate(record["perplexity_curve"], min)),
    }


def _from_lines(path: Path) -> list[CurveSet]:
    tasks: dict[str, CurveSet] = {}
    for number, text in enumerate(TextFile(path), 1):
        if not text.strip():
            continue
        try:
            record = json.loads(text)
            line = CurveLine.model_validate(_from_nmtlc(record) if "perplexity_curve" in record else record)
        except (ValueError, KeyError, TypeError) as error:
            example = '{"params": {"lr": 0.1}, "curve": [3.1, 2.4, 2.2]}'
            problem = _describe_error(error)
            raise BadInput(f"{path}, line {number}: {problem}. Give one object a line, such as {example}.") from None
        task = tasks.setdefault(line.task, CurveSet(line.task, line.metric, line.maximize, []))
        if (line.metric, line.maximize) != (task.metric, task.maximize):
            raise BadInput(f"{path}, line {number}: metric or maximize differs from the earlier lines of {task.name}.")
        if "maximize" not in line.model_fields_set and not _LOWER_IS_BETTER.search(line.metric):
            raise BadInput(f'{path}, line {number}: is a higher {line.metric} better? Add "maximize": true or false.')
        task.curves.append(line.to_curve())
    return list(tasks.values())


def _describe_error(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][:2]))
        problem = first["msg"].removeprefix("Value error, ").rstrip(".")
        return f"{field}: {problem}" if field else problem
    if isinstance(error, json.JSONDecodeError):
        return f"this is not valid JSON: {error.msg}"
    return "this is not a curve"
