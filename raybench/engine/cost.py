"""What a plan will cost, found by running its strategies on made-up scores."""

import random
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from raybench.engine.plan import Plan, SearchPlan
from raybench.search.search import Search
from raybench.search.study import Trial

_FILES_BESIDE_WEIGHTS = 100_000  # bytes, for a model's settings. Its vocabularies are counted as a share
_VOCABULARY_SHARE = 0.05  # of the weights


@dataclass(frozen=True)
class SearchCost:
    planned: SearchPlan
    trials: int
    exact: bool  # false if the number of trials depends on the scores
    checkpoints: int  # the most that the search holds at once for trials that may go on


@lru_cache(maxsize=1)
def costs(plan: Plan) -> list[SearchCost]:
    """One for each search."""
    found: dict[tuple[object, ...], tuple[int, bool, int]] = {}
    result = []
    for planned in plan.searches:
        if planned.strategy is not None:
            key = (planned.cell.strategy, planned.problem.full, *planned.problem.space)
            if key not in found:
                trials, checkpoints = zip(*(_rehearse(planned, seed) for seed in range(5)), strict=True)
                found[key] = round(sum(trials) / len(trials)), len(set(trials)) == 1, max(checkpoints)
            result.append(SearchCost(planned, *found[key]))
    return result


def _rehearse(planned: SearchPlan, seed: int) -> tuple[int, int]:
    assert planned.strategy is not None
    search, scores = Search(planned.strategy, planned.problem), random.Random(seed)
    orders, held, paused = search.study.orders, 0, set[Trial]()
    while trial := search.awaited:
        if trial.stops[1:]:  # a stopper judges it on its way, and so each trial that runs beside it
            held = max(held, min(planned.problem.parallel, planned.problem.budget // planned.problem.full))
        held = max(held, len(paused) + (trial not in paused and trial.stops[0] < search.problem.full))
        seen = len(orders)
        search.report(trial, trial.loss if trial.step else scores.random())
        paused.add(trial)
        paused.difference_update(other for other in (trial, *orders[seen:]) if other.status)
    if planned.decodes_again:
        held = sum(len(trial.losses) for trial in search.study.trials)
    return sum(not trial.sweeps for trial in search.study.trials), held


class DiskUse(NamedTuple):
    """The most bytes that a run holds at once."""

    checkpoints: int
    models: int


def disk_needed(plan: Plan, slots: int) -> DiskUse:
    """Counts timed checkpoints too: any job may outlast `resources.checkpoint_every`, or meet the time limit."""
    jobs = slots + 1  # one waits for the next free slot
    # A job writes its next checkpoint before its last one goes, and a final's holds its best weights as well.
    of_final = max(cost.planned.checkpoint_bytes + plan.model_bytes[cost.planned.cell.dataset] for cost in costs(plan))
    checkpoints = _paused_bytes(plan, jobs) + slots * 2 * of_final

    saved = [int(weights * (1 + _VOCABULARY_SHARE)) + _FILES_BESIDE_WEIGHTS for weights in plan.model_bytes.values()]
    being_packed = slots  # in the temporary folder
    waiting_to_be_judged = jobs
    being_unpacked = 1  # beside the model that it replaces
    models = sum(saved) + (being_packed + waiting_to_be_judged + being_unpacked) * max(saved)
    return DiskUse(min(checkpoints, plan.spec.resources.disk), models)


def _paused_bytes(plan: Plan, jobs: int) -> int:
    """Counts the checkpoints of trials that may go on.

    A search starts only if all those under way are waiting for a job. Several can wait for the same one, if they
    have the same dataset, optimizer and seed. So there are as many such groups under way as there are jobs.
    """
    by_group: Counter[tuple[str, str, int]] = Counter()
    for cost in costs(plan):
        cell = cost.planned.cell
        by_group[cell.dataset, cell.optimizer, cell.seed] += cost.checkpoints * cost.planned.checkpoint_bytes
    return sum(size for _, size in by_group.most_common(jobs))
