"""What the MLflow run of a trial, a final or a search should show. These are pure functions of journal rows."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from raybench.params import Params
from raybench.results.rows import UNTRAINED, Cell, Evaluation, Final, SearchRecord, TrialRecord, Underway
from raybench.tracking import names

RUNNING = "running"  # the value of the tag `status` until a run has ended

MetricKey = tuple[str, int]  # a metric's name, and a step
MetricValues = dict[MetricKey, tuple[float, float]]  # each value, with its seconds since the run's start


class RunContent(NamedTuple):
    """All that one run should show."""

    mirrors: str  # tells the run from the others of its search
    name: str
    status: str
    tags: Mapping[str, str]
    params: Params
    points: MetricValues

    @property
    def seconds(self) -> float:
        """The time from the run's start to its last point."""
        return max((seconds for _, seconds in self.points.values()), default=0)


def mirrors_trial(trial: TrialRecord | Underway) -> str:
    """Returns the value of the MIRRORS tag on a trial's run."""
    if isinstance(trial, TrialRecord) and trial.stage == "earlier":
        return mirrors_as_earlier(trial)
    return mirrors_as_present(trial)


def mirrors_as_present(trial: TrialRecord | Underway) -> str:
    """Returns the MIRRORS tag that a trial's run has while the trial is in the plan."""
    return f"trial {trial.number} {trial.training} {trial.decoding}".strip()


def mirrors_as_earlier(trial: TrialRecord) -> str:
    """Returns the MIRRORS tag that a trial's run has once the plan lacks the trial, or ends it at another step."""
    return f"earlier {mirrors_as_present(trial)} {trial.steps}"


def of_trial(trial: TrialRecord | Underway, curve: Iterable[Evaluation]) -> RunContent:
    tags = {"kind": "trial", "trial": f"{trial.cell}/{trial.number}"}
    points = _curve(curve)
    status = RUNNING
    if isinstance(trial, TrialRecord):
        tags |= {"trial": trial.id, "stage": trial.stage, names.MIRRORS: mirrors_trial(trial)}
        points |= _at(trial.steps, {"objective": trial.objective, "steps": trial.steps}, trial.seconds)
        status = trial.status
    name = names.trial_run(trial.cell, trial.number, trial.params)
    return RunContent(mirrors_trial(trial), name, status, tags, _model_param(trial.cell) | trial.params, points)


def of_final(search: SearchRecord, final: Final) -> RunContent:
    return RunContent(
        mirrors=names.mirrors_final(final.key),
        name=names.final_run(search.cell),
        status=_final_status(final),
        tags={"kind": "final"} | {f"signature.{name}": signature for name, signature in final.signatures.items()},
        params=_model_param(search.cell) | search.params | final.hyperparameters,
        points=_final_points(final),
    )


def of_running_search(cell: Cell) -> RunContent:
    return RunContent(names.MIRRORS_SEARCH, names.search_run(cell), RUNNING, {"kind": "search"}, {}, {})


def of_search(search: SearchRecord, final: Final | None, trials: list[TrialRecord], stage: str) -> RunContent:
    points = _at(0, {"objective": search.objective, "steps_charged": search.charged, "trials": len(trials)})
    if final:
        points |= _final_points(final)  # so that the UI's charts compare searches without unfolding them
        status = _final_status(final)
    elif search.winner is None and any(trial.status == "diverged" for trial in trials):
        status = "diverged"
    else:
        status = "failed"
    # These are tags because parameters can't change, and the winner can when failed trials are retried.
    tags = {"kind": "search", "stage": stage} | {f"winner.{key}": str(value) for key, value in search.params.items()}
    if search.cell.optimizer != UNTRAINED:
        tags["winner"] = "none" if search.winner is None else f"trial {search.winner}"
    return RunContent(names.MIRRORS_SEARCH, names.search_run(search.cell), status, tags, {}, points)


def _model_param(cell: Cell) -> Params:
    """Returns the model's name as a parameter, since the UI's charts and comparisons of runs don't take tags."""
    return {"model": cell.model} if cell.model else {}


def _final_status(final: Final) -> str:
    return "completed" if final.test else "diverged"


def _at(step: int, values: Mapping[str, float | None], seconds: float = 0) -> MetricValues:
    return {(names.key(name), step): (value, seconds) for name, value in values.items() if value is not None}


def _curve(evaluations: Iterable[Evaluation]) -> MetricValues:
    points: MetricValues = {}
    seconds = 0.0
    for evaluation in evaluations:
        seconds += evaluation.train_seconds + evaluation.eval_seconds
        scores = {f"validation_{name}": value for name, value in evaluation.scores.items()}
        points |= _at(evaluation.step, {"train_loss": evaluation.train_loss, **scores}, seconds)
    return points


def _final_points(final: Final) -> MetricValues:
    shares = {"empty_share": final.empty_share, "capped_share": final.capped_share}
    scores = {f"test_{name}": value for name, value in final.test.items()}
    return _curve(final.curve) | _at(final.best_step or 0, shares | scores)
