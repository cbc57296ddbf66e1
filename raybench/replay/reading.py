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
from raybench.results.folder import JOURNAL
from raybench.results.index import FolderIndex
from raybench.results.rows import TrialRecord
from raybench.search.curves import Curve, CurveSet, curve_of
from raybench.search.registry import UNBIASED, WITHOUT_PRUNING
from raybench.spec.base import Params, Section

FEWEST_CURVES = 3
_LOWER_IS_BETTER = re.compile("loss|perplexity|ppl", re.IGNORECASE)

log = logging.getLogger(__name__)


def read_tasks(path: Path) -> list[CurveSet]:
    if (path / JOURNAL).exists():
        tasks = _from_results(FolderIndex.read(path))
    elif path.is_dir():
        files = sorted(file for pattern in ("*.jsonl", "*.jsonl.gz") for file in path.glob(pattern))
        if len(files) != 1:
            raise BadInput(f"{path} is no results folder, and has {len(files)} JSON Lines files. Give one file.")
        tasks = _from_lines(files[0])
    else:
        tasks = _from_lines(path)
    usable = [task for task in tasks if len(task.finished) >= FEWEST_CURVES]
    if not usable:
        raise BadInput(
            f"{path} has no task with {FEWEST_CURVES} or more full curves. "
            "Record some with `strategies: [random]` and a budget of 40 or more."
        )
    if len(usable) < len(tasks):
        log.warning(
            "Left out, with under %d full curves: %s.",
            FEWEST_CURVES,
            ", ".join(t.name for t in tasks if t not in usable),
        )
    return usable


def _from_results(results: FolderIndex) -> list[CurveSet]:
    """A task for each dataset, optimizer and mode, over all seeds."""
    groups: dict[str, list[TrialRecord]] = defaultdict(list)
    for trial in results.trials:
        if trial.status in ("completed", "diverged") and trial.cell.mode != "default" and trial.stage == "search":
            groups["/".join(trial.cell[:3])].append(trial)
    return [_task_of(name, trials, results) for name, trials in groups.items()]


# From the fairest sample of a space to the least fair: whose curves they are, and what is wrong with them.
_SAMPLES = [
    (UNBIASED, ""),
    (WITHOUT_PRUNING, "Some of these configurations were chosen by TPE, so they lean to the good."),
]


def _task_of(name: str, trials: list[TrialRecord], results: FolderIndex) -> CurveSet:
    def task(chosen: list[TrialRecord], caveat: str, survivors: bool = False) -> CurveSet:
        distinct = {(trial.training, trial.decoding): trial for trial in chosen}
        curves = [curve_of(trial, results) for trial in distinct.values()]
        # A trial that shared another's training may have been scored only where that had a checkpoint.
        steps = sorted({step for curve in curves if curve.steps and curve.final < math.inf for step in curve.steps})
        whole = [curve for curve in curves if curve.steps and curve.steps == steps[: len(curve.steps)]]
        if len(whole) < len(curves):
            caveat += f" Curves with gaps are left out: {len(curves) - len(whole)}."
        return CurveSet(name, results.start.objective, results.start.maximize, whole, caveat.strip(), survivors)

    for strategies, caveat in _SAMPLES:
        found = task([trial for trial in trials if trial.cell.strategy in strategies], caveat)
        if len(found.finished) >= FEWEST_CURVES:
            return found
    return task(trials, "These are the trials that early stopping let finish, which flatters it.", survivors=True)


class Line(Section):
    """One training. docs/replay.md describes the format."""

    model_config = ConfigDict(allow_inf_nan=True)

    task: str = "curves"
    metric: str = "loss"
    maximize: bool = False
    params: Params = Field(default_factory=dict)
    curve: list[float | None] = Field(min_length=1)
    steps: list[PositiveInt] | None = None

    @model_validator(mode="after")
    def _steps_fit(self) -> Self:
        steps = self.steps
        if steps is not None and (len(steps) != len(self.curve) or any(a >= b for a, b in itertools.pairwise(steps))):
            raise ValueError("steps must rise, and have one entry for each of the curve's")
        return self

    def to_curve(self) -> Curve:
        sound = list(itertools.takewhile(lambda value: value is not None and math.isfinite(value), self.curve))
        losses = [-value if self.maximize else value for value in sound if value is not None]
        if len(sound) < len(self.curve):
            losses.append(math.inf)
        return Curve(self.params, (self.steps or list(range(1, len(losses) + 1)))[: len(losses)], losses)


def _from_nmtlc(record: dict[str, Any]) -> dict[str, Any]:
    """Zhang and Duh 2024. Each model trained until it stopped improving and kept its best checkpoint."""
    return {
        "task": f"{record['task']}/{record['dataset_name']}",
        "metric": "perplexity",
        "params": record["hyperparams"] | {"basemodel": record["basemodel"]},
        "curve": list(itertools.accumulate(record["perplexity_curve"], min)),
    }


def _from_lines(path: Path) -> list[CurveSet]:
    tasks: dict[str, CurveSet] = {}
    for number, text in enumerate(TextFile(path), 1):
        if not text.strip():
            continue
        try:
            record = json.loads(text)
            line = Line.model_validate(_from_nmtlc(record) if "perplexity_curve" in record else record)
        except (ValueError, KeyError, TypeError) as error:
            raise BadInput(
                f'{path}, line {number}: {_cause(error)}. Give one object a line, such as {{"params": {{"lr": 0.1}}, '
                '"curve": [3.1, 2.4, 2.2]}.'
            ) from None
        task = tasks.setdefault(line.task, CurveSet(line.task, line.metric, line.maximize, []))
        if (line.metric, line.maximize) != (task.metric, task.maximize):
            raise BadInput(f"{path}, line {number}: metric or maximize differs from the earlier lines of {task.name}.")
        if "maximize" not in line.model_fields_set and not _LOWER_IS_BETTER.search(line.metric):
            raise BadInput(f'{path}, line {number}: is a higher {line.metric} better? Add "maximize": true or false.')
        task.curves.append(line.to_curve())
    return list(tasks.values())


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return ": ".join(
            filter(None, [".".join(map(str, first["loc"][:2])), first["msg"].removeprefix("Value error, ").rstrip(".")])
        )
    return f"this is not valid JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else "this is no curve"
