"""A whole replay: every strategy on every task."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import joblib

from raybench.errors import BadSpec, unknown
from raybench.replay.matching import Matcher
from raybench.replay.simulation import Outcome, problem_for, simulate
from raybench.search import safety
from raybench.search.curves import CurveSet
from raybench.search.registry import STRATEGIES
from raybench.spec.experiment import ExperimentSpec

BASELINE = "random"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplayResult:
    task: CurveSet
    outcomes: dict[str, Outcome]  # by strategy
    rungs: list[safety.Rung]


def replay(
    tasks: list[CurveSet], spec: ExperimentSpec, repeats: int, on_progress: Callable[[float], None]
) -> list[ReplayResult]:
    """Of the spec, only `strategies`, `train.evals` and `search` count."""
    for name in spec.strategies:
        if name not in STRATEGIES:
            raise BadSpec("strategies", unknown("strategy", name, STRATEGIES))
    evals, findings, work = spec.train.evals, [], []
    for task in tasks:
        problem = problem_for(task, spec.search, evals, 0, Matcher(task.curves))
        rungs = replace(problem, first_rung=1).rungs
        examined = [] if task.survivors else safety.examine(task, problem.grid, rungs, problem.eta)
        findings.append(ReplayResult(task, {}, examined))
        names = list(dict.fromkeys([BASELINE, *spec.strategies]))
        if not problem.space and (blind := [name for name in names if not STRATEGIES[name].draws_at_random]):
            log.warning("The curves of %s don't differ in their params, which %s need.", task.name, ", ".join(blind))
            names = [name for name in names if name not in blind]
        work += [(findings[-1], name) for name in names]

    # Starting other processes takes seconds, which a small replay doesn't repay.
    pool = joblib.Parallel(n_jobs=-1 if repeats * len(work) > 1000 else 1, return_as="generator")
    outcomes = pool(joblib.delayed(simulate)(finding.task, name, spec.search, evals, repeats) for finding, name in work)
    for done, ((finding, name), outcome) in enumerate(zip(work, outcomes, strict=True), 1):
        finding.outcomes[name] = outcome
        on_progress(done / len(work))
    return findings
