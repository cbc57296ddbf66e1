"""What the run of a trial, a final or a search should show."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from raybench.params import Params
from raybench.results.rows import UNTRAINED, Cell, Evaluation, Final, SearchRecord, TrialRecord, Underway
from raybench.tracking import names

RUNNING = "running"
PARENT = "search"  # what a search's own run mirrors

MetricKey = tuple[str, int]  # a metric's name, and a step
Points = dict[MetricKey, tuple[float, float]]  # the value, and the seconds since the run's start


class RunContent(NamedTuple):
    mirrors: str  # tells it from the other runs of its search
    name: str
    status: str
    tags: Mapping[str, str]
    params: Params
    points: Points

    @property
    def seconds(self) -> float:
        return max((seconds for _, seconds in self.points.values()), default=0)


def mirrors_trial(trial: TrialRecord | Underway) -> str:
    return f"trial {trial.number} {trial.training} {trial.decoding}".strip()


def of_trial(trial: TrialRecord | Underway, curve: Iterable[Evaluation]) -> RunContent:
    tags, points, status = {"kind": "trial", "trial": f"{trial.cell}/{trial.number}"}, _curve(curve), RUNNING
    if isinstance(trial, TrialRecord):
        tags["stage"], status = trial.stage, trial.status
        points |= _at(trial.steps, {"objective": trial.objective, "steps": trial.steps}, trial.seconds)
    name = names.trial(trial.cell, trial.number, trial.params)
    return RunContent(mirrors_trial(trial), name, status, tags, trial.params, points)


def of_final(search: SearchRecord, final: Final) -> RunContent:
    tags = {"kind": "final"} | {f"signature.{name}": signature for name, signature in final.signatures.items()}
    mirrors, params = names.mirrors_final(final.key), search.params | final.hyperparameters
    return RunContent(mirrors, names.final(search.cell), _status(final), tags, params, _tested(final))


def of_open_search(cell: Cell) -> RunContent:
    return RunContent(PARENT, names.search(cell), RUNNING, {"kind": "search"}, {}, {})


def of_search(search: SearchRecord, final: Final | None, trials: int, some_diverged: bool) -> RunContent:
    points = _at(0, {"objective": search.objective, "steps_charged": search.charged, "trials": trials})
    if final:  # so that the UI's charts compare searches without any being unfolded
        points |= _tested(final)
    # Tags, not parameters: those can't change, and a winner can when failed trials are tried again.
    tags = {"kind": "search"} | {f"winner.{key}": str(value) for key, value in search.params.items()}
    if search.cell.optimizer != UNTRAINED:
        tags["winner"] = "none" if search.winner is None else f"trial {search.winner}"
    status = _status(final) if final else "diverged" if some_diverged and search.winner is None else "failed"
    return RunContent(PARENT, names.search(search.cell), status, tags, {}, points)


def _status(final: Final) -> str:
    return "completed" if final.test else "diverged"


def _at(step: int, values: Mapping[str, float | None], seconds: float = 0) -> Points:
    return {(names.key(name), step): (value, seconds) for name, value in values.items() if value is not None}


def _curve(evaluations: Iterable[Evaluation]) -> Points:
    points: Points = {}
    seconds = 0.0
    for e in evaluations:
        seconds += e.train_seconds + e.eval_seconds
        scores = {f"validation_{name}": value for name, value in e.scores.items()}
        points |= _at(e.step, {"train_loss": e.train_loss, **scores}, seconds)
    return points


def _tested(final: Final) -> Points:
    shares = {"empty_share": final.empty_share, "capped_share": final.capped_share}
    scores = {f"test_{name}": value for name, value in final.test.items()}
    return _curve(final.curve) | _at(final.best_step or 0, shares | scores)
