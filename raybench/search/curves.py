"""Recorded learning curves, on which strategies are replayed and early stopping is judged."""

import math
import statistics
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from raybench.params import Params
from raybench.results.index import JournalIndex
from raybench.results.rows import Evaluation, Prior, Start, TrialRecord
from raybench.spec.steps import StepScale

TOP_SHARE = 0.05


@dataclass(frozen=True)
class Curve:
    """The validation losses of one training, at the steps where it was evaluated."""

    params: Params
    steps: list[int]
    losses: list[float]  # signed so that lower is better. Infinite at the last step if the training diverged there

    @property
    def length(self) -> int:
        return self.steps[-1]

    @property
    def final(self) -> float:
        return self.losses[-1]

    def at(self, step: int) -> float:
        """Returns the last loss recorded by that step, or infinity if there is none yet."""
        known = bisect_right(self.steps, step)
        return self.losses[known - 1] if known else float("inf")


def scale_of(trial: TrialRecord, start: Start) -> StepScale:
    """Returns the scale from the nominal steps of a recorded trial's search to the trial's own."""
    grid = start.grids[trial.cell.dataset]
    if trial.nominal is None or trial.full_length is None:  # format 1 knows one length for each dataset
        return StepScale(grid[-1], grid[-1], len(grid))
    return StepScale(trial.nominal.full_length, trial.full_length, start.spec["train"]["evals"])


def common_step(trial: TrialRecord, nominal_step: int, start: Start) -> int:
    """Puts a step of a trial's search on its dataset's axis. Seeds differ in length if their training splits do."""
    scale = scale_of(trial, start)
    return StepScale(scale.nominal, start.grids[trial.cell.dataset][-1], scale.evals).own_step(nominal_step)


def common_curve(trial: TrialRecord, evaluations: Iterable[Evaluation], start: Start) -> dict[int, Evaluation]:
    """Puts a trial's evaluations, or its final's, on its dataset's axis, where one step is one share of the epochs."""
    by_step = {evaluation.step: evaluation for evaluation in evaluations}
    if trial.nominal is None:
        return by_step
    steps = scale_of(trial, start).evaluations(trial.charged)
    return {common_step(trial, nominal, start): by_step[own] for nominal, own in steps.items() if own in by_step}


def curve_of(trial: TrialRecord, records: JournalIndex) -> Curve:
    """Returns a recorded trial's curve, on its dataset's axis."""
    evaluations = common_curve(trial, records.curve(trial), records.start)
    objective = records.start.objective
    losses = [
        float("inf") if e.diverged else records.loss_to_minimize(e.scores[objective]) for e in evaluations.values()
    ]
    return Curve(trial.params, list(evaluations), losses)


@dataclass(frozen=True)
class CurveSet:
    """Trainings of one model on one dataset. They may differ in length, as when each ran until it converged."""

    name: str
    metric: str
    maximize: bool
    curves: list[Curve]
    caveat: str = ""  # why the curves are no fair sample of their space
    survivors: bool = False  # they are only those that early stopping let finish
    prior: Prior | None = None  # where their experiment's `auto` would start
    decays: bool = False  # their learning rate changed late in a training
    margin: float = 0.0  # at which their experiment's `auto` would stop, if that is known

    @cached_property
    def finished(self) -> list[Curve]:
        """The curves that did not diverge."""
        return [curve for curve in self.curves if curve.final < float("inf")]

    @cached_property
    def training_cost(self) -> float:
        """The unit of compute: the mean length of a training that finished."""
        return statistics.fmean(curve.length for curve in self.finished)

    @cached_property
    def target(self) -> float:
        """The worst final loss of a top-5% model."""
        finals = sorted(curve.final for curve in self.finished)
        top_count = math.ceil(len(self.curves) / round(1 / TOP_SHARE))
        return finals[min(top_count, len(finals)) - 1]

    def grid(self, evals: int) -> list[int]:
        """Returns up to `evals` steps, spread over a training of median length: no rung knows its trial's length."""
        typical = sorted(self.finished, key=lambda curve: curve.length)[len(self.finished) // 2].steps
        count = min(evals, len(typical))
        return [typical[max(1, round(len(typical) * index / count)) - 1] for index in range(1, count + 1)]

    def shown(self, loss: float) -> float:
        """Returns a loss as the metric's own value, undoing the change of sign."""
        return -loss if self.maximize else loss
