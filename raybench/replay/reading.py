"""Reads curves from a results folder, from JSON Lines, or from the published NMT curves."""

import itertools
import json
import logging
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from raybench.corpora.text import read_text, split_lines
from raybench.errors import BadInput
from raybench.records.results import Results, load_results
from raybench.records.rows import Trial
from raybench.replay.curves import Curve, Task
from raybench.spec.base import Params

FEWEST_CURVES = 3

log = logging.getLogger(__name__)


def read_tasks(path: Path) -> list[Task]:
    if (path / "journal.jsonl").exists():
        tasks = _from_results(load_results(path))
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
            "Record some with `strategies: [random]` and a budget of 20 or more."
        )
    if len(usable) < len(tasks):
        log.warning(
            "Left out, with under %d full curves: %s.",
            FEWEST_CURVES,
            ", ".join(t.name for t in tasks if t not in usable),
        )
    return usable


def curve_of(trial: Trial, results: Results) -> Curve:
    evaluations = results.curve(trial)
    objective = results.start.objective
    losses = [math.inf if e.diverged else results.badness(e.scores[objective]) for e in evaluations]
    return Curve(trial.params, [evaluation.step for evaluation in evaluations], losses)


def _from_results(results: Results) -> list[Task]:
    """A task for each dataset, optimizer and mode, over all seeds."""
    groups: dict[str, list[Trial]] = defaultdict(list)
    for trial in results.trials:
        if trial.status in ("completed", "diverged") and trial.cell.mode != "default" and trial.stage == "search":
            groups["/".join(trial.cell[:3])].append(trial)
    tasks = []
    for name, trials in groups.items():
        # What a strategy let finish, or chose by the results, is better than a fair sample of the space.
        unchosen = [trial for trial in trials if trial.cell.strategy in ("random", "grid")]
        if not unchosen:
            log.warning(
                "%s has no random or grid search, so its full curves are the ones that strategies favoured.", name
            )
        distinct = {(trial.training, trial.decoding): trial for trial in unchosen or trials}
        curves = [curve for trial in distinct.values() if (curve := curve_of(trial, results)).steps]
        tasks.append(Task(name, results.start.objective, results.start.maximize, curves))
    return tasks


class Line(BaseModel):
    """One training. docs/replay.md describes the format."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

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


def _from_lines(path: Path) -> list[Task]:
    tasks: dict[str, Task] = {}
    for number, text in enumerate(split_lines(read_text(path)), 1):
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
        task = tasks.setdefault(line.task, Task(line.task, line.metric, line.maximize, []))
        if (line.metric, line.maximize) != (task.metric, task.maximize):
            raise BadInput(f"{path}, line {number}: metric or maximize differs from the earlier lines of {task.name}.")
        if line.metric.lower().startswith(("bleu", "chrf", "rouge")) and "maximize" not in line.model_fields_set:
            raise BadInput(f'{path}, line {number}: is a higher {line.metric} better? Add "maximize": true.')
        task.curves.append(line.to_curve())
    return list(tasks.values())


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return ": ".join(
            filter(None, [".".join(map(str, first["loc"][:2])), first["msg"].removeprefix("Value error, ")])
        )
    return f"this is not valid JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else "this is no curve"
