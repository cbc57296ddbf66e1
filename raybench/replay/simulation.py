"""Runs the live strategies' own code, with recorded curves in place of training.

Rungs are placed on a training of median length, and a trial that passes the last rung runs to its own end. A short
training of `restart_halving` is taken to be the start of a full one, which is exact only at a constant learning rate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from raybench.replay.matching import Matcher, RecordedProblem
from raybench.search.curves import Curve, CurveSet
from raybench.search.problem import ONLY_OPTIMIZER, Problem
from raybench.search.search import EarlyEnd, Search
from raybench.search.study import Strategy, Trial
from raybench.spec import experiment
from raybench.spec.report import default_margin

Floats = npt.NDArray[np.float64]


class Playback(NamedTuple):
    search: Search
    finishes: list[tuple[int, float]]  # for each full-length trial: the steps trained by then, and its loss
    spent: int


def play(strategy: Strategy, problem: Problem, curve_for: Callable[[Trial], Curve]) -> Playback:
    """Runs one search on one slot. Its compute is what the recorded trainings really took."""
    curves: dict[Trial, Curve] = {}
    trained: dict[Trial, int] = {}  # steps
    finishes = []
    spent = 0

    def recorded_result(trial: Trial) -> float | EarlyEnd:
        nonlocal spent
        if trial not in curves:
            curves[trial] = curve_for(trial)
        curve = curves[trial]
        stop = trial.stops[0]
        # A training can't be judged before its first recorded evaluation, so it runs, and pays, until then.
        reached = curve.length if stop == problem.full else min(max(stop, curve.steps[0]), curve.length)
        spent += reached - trained.get(trial, 0)
        trained[trial] = reached
        if reached == curve.length and math.isinf(curve.final):
            return EarlyEnd("diverged", min(max(reached, trial.step + 1), stop))
        if stop == problem.full:
            finishes.append((spent, curve.at(reached)))
        return curve.at(reached)

    search = Search(strategy, problem)
    search.advance(recorded_result)
    return Playback(search, finishes, spent)


@dataclass(frozen=True)
class Outcome:
    """One strategy's repeats on one task. Compute is in full trainings."""

    hits: npt.NDArray[np.bool_]  # whether each repeat finished a top-5% model
    costs: Floats  # the compute until it did, or else all that it spent
    spent: Floats  # by the whole search
    compute: Floats
    best_so_far: Floats  # (repeats, compute): the lowest loss of a full-length trial. Infinite before there is one

    @property
    def cost_to_top(self) -> float:
        """All the compute divided by the hits: what it costs to search again after each miss, until a hit."""
        return float(self.costs.sum() / self.hits.sum()) if self.hits.any() else math.inf

    def band(self, *quantiles: float) -> Floats:
        return np.asarray(np.quantile(self.best_so_far, quantiles, axis=0, method="inverted_cdf"))


def problem_for(task: CurveSet, settings: experiment.SearchConfig, evals: int, seed: int, matcher: Matcher) -> Problem:
    grid = task.grid(evals)
    budget = math.floor(settings.budget * grid[-1] + 1e-9)
    return RecordedProblem(
        space=matcher.space,
        seed=seed,
        grid=grid,
        budget=budget,
        eta=settings.eta,
        parallel=settings.parallel,
        first_rung=settings.first_rung,
        priors={ONLY_OPTIMIZER: task.prior} if task.prior else {},
        margin=task.margin or default_margin(task.metric, scale=100 if abs(task.target) > 1 and task.maximize else 1),
        decays=task.decays,
        matcher=matcher,
    )


def simulate(
    task: CurveSet, strategy: Strategy, settings: experiment.SearchConfig, evals: int, repeats: int
) -> Outcome:
    """Replays a strategy many times. Repeat i has seed i for every strategy, so all of them meet the same draws."""
    matcher = Matcher(task.curves)
    compute = np.linspace(0, settings.budget, 101)[1:]
    hits = []
    costs = []
    totals = []
    best_so_far = []
    for seed in range(repeats):
        problem = problem_for(task, settings, evals, seed, matcher)
        _, finishes, spent = play(strategy, problem, partial(matcher.match, seed=seed))
        times = np.array([steps for steps, _ in finishes]) / task.training_cost
        best = np.minimum.accumulate([math.inf, *(loss for _, loss in finishes)])
        best_so_far.append(best[np.searchsorted(times, compute + 1e-9)])
        hit = next((steps for steps, loss in finishes if loss <= task.target), None)
        totals.append(spent / task.training_cost)
        hits.append(hit is not None)
        costs.append((spent if hit is None else hit) / task.training_cost)
    return Outcome(np.array(hits), np.array(costs), np.array(totals), compute, np.array(best_so_far))


class Speedup(NamedTuple):
    value: float
    low: float
    high: float


def speedup(outcome: Outcome, baseline: Outcome) -> Speedup | None:
    """Returns how many times cheaper it is than the baseline, with a 95% interval from a paired bootstrap."""
    if not baseline.hits.any():
        return None
    repeats = len(outcome.hits)
    samples = np.random.default_rng(0).integers(repeats, size=(2000, repeats))
    ours, theirs = (o.hits[samples].sum(1) / o.costs[samples].sum(1) for o in (outcome, baseline))
    ratios = np.divide(ours, theirs, out=np.full_like(ours, np.inf), where=theirs > 0)
    low, high = np.quantile(ratios, [0.025, 0.975], method="inverted_cdf")
    return Speedup(baseline.cost_to_top / outcome.cost_to_top, float(low), float(high))
