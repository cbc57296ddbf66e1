"""What a plan will cost, found by running its strategies on made-up scores."""

import math
import random
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from raybench.engine.best_models import RUNNERS_UP
from raybench.engine.checkpoint_cache import WEIGHTS_SHARE
from raybench.engine.plan import Plan, SearchPlan
from raybench.search.search import Search
from raybench.search.study import Trial

_SIMULATIONS = 5
_FILES_BESIDE_WEIGHTS = 100_000  # bytes, for a model's settings. Its vocabularies are counted as a share
_VOCABULARY_SHARE = 0.05  # of the weights


@dataclass(frozen=True)
class SearchCost:
    """What one search will take, besides its budget of steps."""

    planned: SearchPlan
    trials: int
    exact: bool  # false if the number of trials depends on the scores
    checkpoints: int  # the most that the search holds at once for trials that may go on


@lru_cache(maxsize=1)
def costs(plan: Plan) -> list[SearchCost]:
    """Returns one for each search. Searches of one strategy, length and space are simulated once."""
    simulated: dict[tuple[object, ...], tuple[int, bool, int]] = {}
    result = []
    for planned in plan.searches:
        if planned.strategy is not None:
            key = (planned.cell.strategy, planned.problem.full, *planned.problem.space)
            if key not in simulated:
                trials, checkpoints = zip(*(_simulate(planned, seed) for seed in range(_SIMULATIONS)), strict=True)
                simulated[key] = round(sum(trials) / len(trials)), len(set(trials)) == 1, max(checkpoints)
            result.append(SearchCost(planned, *simulated[key]))
    return result


def _simulate(planned: SearchPlan, seed: int) -> tuple[int, int]:
    """Runs a search on random scores. Returns its trials, and the most checkpoints that it holds at once."""
    assert planned.strategy is not None
    problem = planned.problem
    search = Search(planned.strategy, problem)
    scores = random.Random(seed)
    paused: set[Trial] = set()
    latest: list[Trial] = []  # the trial that was last given a score
    orders_seen = 0
    most_checkpoints = 0

    def random_score(trial: Trial) -> float:
        nonlocal most_checkpoints, orders_seen
        paused.difference_update(other for other in [*latest, *search.study.orders[orders_seen:]] if other.status)
        orders_seen = len(search.study.orders)
        if len(trial.stops) > 1:  # a pruner judges it on its way, and so each trial that runs beside it
            most_checkpoints = max(most_checkpoints, min(problem.parallel, problem.budget // problem.full))
        if trial.stops[0] < problem.full:
            paused.add(trial)
        most_checkpoints = max(most_checkpoints, len(paused))
        latest[:] = [trial]
        return trial.loss if trial.step else scores.random()

    search.advance(random_score)
    trials = search.study.trials
    if planned.decodes_again:
        most_checkpoints = sum(len(trial.losses) for trial in trials)
    return sum(not trial.in_sweep for trial in trials), most_checkpoints


def race_steps(plan: Plan) -> tuple[int, int]:
    """Returns the least and the most steps of `seeds: auto`: the first round alone, and all rivals to the last seed."""
    rivals = [search for search in plan.searches if search.strategy]
    if not plan.spec.races or len(rivals) == len(plan.spec.data):
        return 0, 0
    steps_a_seed = sum(search.problem.full for search in rivals)
    return plan.spec.search.min_seeds * steps_a_seed, plan.spec.search.max_seeds * steps_a_seed


class DiskUse(NamedTuple):
    """The most bytes that a run holds at once."""

    checkpoints: int
    models: int
    weights: int  # that trials keep for their finals. A run can do without them

    @property
    def essential(self) -> int:
        return self.checkpoints + self.models


@lru_cache(maxsize=8)
def disk_needed(plan: Plan, slots: int) -> DiskUse:
    """Counts timed checkpoints too: any job may outlast `resources.checkpoint_every`, or meet the time limit."""
    jobs = slots + 1  # one waits for the next free slot
    # A job writes its next checkpoint before its last one goes, and a final's holds its best weights as well.
    of_final = max(cost.planned.checkpoint_bytes + cost.planned.trained_bytes for cost in costs(plan))
    checkpoints = _paused_bytes(plan, jobs) + slots * 2 * of_final

    saved = [int(weights * (1 + _VOCABULARY_SHARE)) + _FILES_BESIDE_WEIGHTS for weights in plan.model_bytes.values()]
    rivals = sum(cost.planned.cell.seed == plan.spec.search_seeds[0] for cost in costs(plan)) // len(saved)
    in_store = min(rivals, 1 + RUNNERS_UP) if rivals > 1 else 0  # for each dataset, beside its kept model
    being_packed = slots  # in the temporary folder
    waiting_to_be_judged = jobs
    being_unpacked = 1  # beside the model that it replaces
    models = (1 + in_store) * sum(saved) + (being_packed + waiting_to_be_judged + being_unpacked) * max(saved)
    capacity = plan.spec.resources.disk
    checkpoints = min(checkpoints, capacity)
    weights = min(_weights_bytes(plan, jobs), int(capacity * WEIGHTS_SHARE), capacity - checkpoints)
    return DiskUse(checkpoints, models, weights)


def _weights_bytes(plan: Plan, jobs: int) -> int:
    """Counts each evaluation's weights, for the leader and the open trials of the searches that are under way."""
    sizes = []
    for cost in costs(plan):
        planned = cost.planned
        if planned.keeps_weights:
            trials = 1 + max(cost.checkpoints, jobs)
            sizes.append(trials * len(planned.problem.grid) * planned.trained_bytes)
    return sum(sorted(sizes)[-jobs:])


def retrains_winner(plan: Plan, search: SearchPlan) -> bool:
    """Returns whether a search's winner will be trained again, since it can't keep a leader's and a trial's weights."""
    if search.strategy is None or search.is_one_training:
        return False
    needed = 2 * len(search.problem.grid) * search.trained_bytes
    return not search.keeps_weights or needed > plan.spec.resources.disk * WEIGHTS_SHARE


class Scoring(NamedTuple):
    """What is scored besides the training steps, in text pairs."""

    evaluations: int  # of trials, at most
    evaluated_pairs: int
    finals: int  # with the untrained models
    final_pairs: int


def scoring_of(plan: Plan) -> Scoring:
    """Counts the searches' evaluations and their finals' passes over validation and test, without any race."""
    evaluations = evaluated_pairs = 0
    for search in plan.searches:
        splits = plan.datasets[search.cell.dataset, search.cell.seed].splits
        problem = search.problem
        if search.strategy and not search.is_one_training:
            count = math.ceil(len(problem.grid) * (problem.budget + search.sweep_steps) / problem.full)
            evaluations += count
            evaluated_pairs += count * len(splits["validation"])
    final_pairs = sum(pairs_of_final(plan, search) for search in plan.searches)
    return Scoring(evaluations, evaluated_pairs, len(plan.searches), final_pairs)


def pairs_of_final(plan: Plan, search: SearchPlan) -> int:
    """Returns the pairs that a final scores: validation at each evaluation and at the best one, and then test."""
    splits = plan.datasets[search.cell.dataset, search.cell.seed].splits
    passes = len(search.problem.grid) + 1 if search.strategy else 1
    return passes * len(splits["validation"]) + len(splits["test"])


def _paused_bytes(plan: Plan, jobs: int) -> int:
    """Counts the checkpoints of trials that may go on.

    A search starts only if all those under way are waiting for a job. Several can wait for the same one, if they
    have the same dataset, model, optimizer and seed. So there are as many such groups under way as there are jobs.
    """
    by_group: Counter[tuple[str, str, int]] = Counter()
    for cost in costs(plan):
        cell = cost.planned.cell
        by_group[cell.dataset_and_model, cell.optimizer, cell.seed] += cost.checkpoints * cost.planned.checkpoint_bytes
    return sum(size for _, size in by_group.most_common(jobs))
