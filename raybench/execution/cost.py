"""What a plan will cost, found by running its strategies on made-up scores."""

import random
from dataclasses import dataclass
from functools import lru_cache

from raybench.execution.plan import Plan, Planned
from raybench.search.ledger import Trial
from raybench.search.search import Search


@dataclass(frozen=True)
class Cost:
    planned: Planned
    trials: int
    exact: bool  # false if the number of trials depends on the scores
    checkpoints: int  # the most that the search holds at once


@lru_cache(maxsize=1)
def costs(plan: Plan) -> list[Cost]:
    """One for each search."""
    found: dict[tuple[object, ...], tuple[int, bool, int]] = {}
    result = []
    for planned in plan.searches:
        if planned.strategy is not None:
            key = (planned.cell.strategy, planned.problem.full, *planned.problem.space)
            if key not in found:
                trials, checkpoints = zip(*(_rehearse(planned, seed) for seed in range(5)), strict=True)
                found[key] = round(sum(trials) / len(trials)), len(set(trials)) == 1, max(checkpoints)
            result.append(Cost(planned, *found[key]))
    return result


def _rehearse(planned: Planned, seed: int) -> tuple[int, int]:
    assert planned.strategy is not None
    search, scores = Search(planned.strategy, planned.problem), random.Random(seed)
    orders, held, paused = search.ledger.orders, 0, set[Trial]()
    while trial := search.awaited:
        # A trial's new checkpoint is written before its old one goes.
        held = max(held, len(paused) + (trial.stops[0] < search.problem.full))
        seen = len(orders)
        search.report(trial, trial.loss if trial.step else scores.random())
        paused.add(trial)
        paused.difference_update(other for other in (trial, *orders[seen:]) if other.status)
    if planned.decodes_again:
        held = sum(len(trial.losses) for trial in search.ledger.trials)
    return sum(not trial.sweeps for trial in search.ledger.trials), held


def disk_needed(plan: Plan, slots: int) -> tuple[int, int]:
    """Bytes for checkpoints at their peak, within `resources.disk`, and bytes for models."""
    largest = sorted((cost.checkpoints * cost.planned.checkpoint_bytes for cost in costs(plan)), reverse=True)
    # Each job that is out may belong to a search of its own, or be a final whose model waits to be judged.
    lanes = slots + 1
    models = sum(plan.model_bytes.values()) + lanes * max(plan.model_bytes.values())
    return min(sum(largest[:lanes]), plan.spec.resources.disk), models
