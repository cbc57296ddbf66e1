"""Runs a whole replay: every strategy on every task."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import joblib

from raybench.replay.matching import Matcher
from raybench.replay.simulation import Outcome, problem_for, simulate
from raybench.search import safety
from raybench.search.curves import CurveSet
from raybench.search.loading import load_strategies
from raybench.search.registry import PLAIN_RANDOM, STRATEGIES, StrategyInfo
from raybench.spec.experiment import ExperimentSpec

BASELINE = PLAIN_RANDOM

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplayResult:
    """What the replay found on one task."""

    task: CurveSet
    outcomes: dict[str, Outcome]  # by strategy
    rungs: list[safety.Rung]  # how safe early stopping is at each rung. It is empty if that can't be told


def replay(
    tasks: list[CurveSet], spec: ExperimentSpec, repeats: int, on_progress: Callable[[float], None]
) -> list[ReplayResult]:
    """Simulates each of the spec's strategies, and random search, `repeats` times on each task.

    Of the spec, only `strategies`, `train.evals` and `search` are read. `on_progress` gets the share that is done.
    """
    strategies = {BASELINE: STRATEGIES[BASELINE]} | load_strategies(spec)
    evals = spec.train.evals
    results = []
    jobs = []
    for task in tasks:
        problem = problem_for(task, spec.search, evals, 0, Matcher(task.curves))
        every_rung = replace(problem, first_rung=1).rungs
        examined = [] if task.survivors else safety.examine(task, problem.grid, every_rung, problem.eta)
        result = ReplayResult(task, {}, examined)
        results.append(result)
        jobs += [(result, name) for name in _runnable_strategies(task, strategies, has_params=bool(problem.space))]

    # Starting other processes takes seconds, which a small replay doesn't repay.
    # They could not import a sampler from a user's file either.
    in_parallel = repeats * len(jobs) > 1000 and strategies.keys() <= STRATEGIES.keys()
    pool = joblib.Parallel(n_jobs=-1 if in_parallel else 1, return_as="generator")
    simulations = [(result.task, strategies[name].strategy, spec.search, evals, repeats) for result, name in jobs]
    outcomes = pool(joblib.delayed(simulate)(*arguments) for arguments in simulations)
    for done, outcome in enumerate(outcomes, start=1):
        result, name = jobs[done - 1]
        result.outcomes[name] = outcome
        on_progress(done / len(jobs))
    return results


def _runnable_strategies(task: CurveSet, strategies: dict[str, StrategyInfo], *, has_params: bool) -> list[str]:
    """Returns random search and the spec's strategies, less those that need `params` which the curves lack."""
    names = list(strategies)
    if has_params:
        return names
    skipped = [name for name in names if not strategies[name].draws_at_random]
    if skipped:
        log.warning("The curves of %s don't differ in their params, which %s need.", task.name, ", ".join(skipped))
    return [name for name in names if name not in skipped]
