"""Counts a plan's steps and evaluations, by running its strategies on made-up scores."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from raybench.engine.cost import retrains_winner
from raybench.engine.plan import Plan, SearchPlan
from raybench.search.problem import quantile
from raybench.search.search import Search
from raybench.spec.recipe import Recipe


class WorkUnit(NamedTuple):
    """A step, an evaluation of the objective alone, one of all metrics, or a test of all metrics."""

    kind: Literal["step", "objective", "metrics", "test"]
    dataset: str  # with the model's name, where the spec lists several
    optimizer: str = ""  # only for a step


class _PlannedTraining(NamedTuple):
    key: str  # trainings with one key are the same work
    recipe: Recipe
    steps: int  # nominal ones, since a step is timed at the spec's batch size
    evaluations: int
    final: bool


def workload(plan: Plan, *, shared: bool) -> Counter[WorkUnit]:
    """Returns how often each unit of work occurs, taking every seed to cost what the first does.

    With `shared`, what several searches have in common counts once.
    """
    work: Counter[WorkUnit] = Counter()
    longest: dict[object, tuple[str, _PlannedTraining]] = {}
    for index, planned in enumerate(plan.searches):
        if planned.cell.seed == plan.spec.search_seeds[0]:
            trainings = list(_trainings(plan, planned))
            if plan.spec.races:  # its first round, which is the least that it takes
                final = trainings[-1]
                entrant = final._replace(steps=planned.recipe.length)
                seeds = range(plan.spec.search.min_seeds)
                trainings += [entrant._replace(key=f"{final.key}/{seed}") for seed in seeds]
            for number, training in enumerate(trainings):
                key = training.key if shared else (index, number)
                if key not in longest or training.steps > longest[key][1].steps:
                    longest[key] = planned.cell.dataset_and_model, training
    for dataset, training in longest.values():
        work[WorkUnit("step", dataset, training.recipe.optimizer)] += training.steps
        work[WorkUnit("metrics" if training.final else "objective", dataset)] += training.evaluations
        if training.final:
            work[WorkUnit("test", dataset)] += 1
    return Counter({unit: count * len(plan.spec.search_seeds) for unit, count in work.items() if count})


def _trainings(plan: Plan, planned: SearchPlan) -> Iterator[_PlannedTraining]:
    """Yields the trainings of one search: its trials, and then its final."""
    winner = planned.recipe
    if planned.strategy:
        search = Search(planned.strategy, planned.problem)
        # A configuration has one score in all searches, so that they agree on winners as real ones do.
        search.advance(lambda trial: quantile(0, 0, planned.recipe_of(trial.params).training))
        assert search.winner
        winner = planned.recipe_of(search.winner.params)
        trials = [] if planned.cell.mode == "default" else search.study.trials  # its final is its trial
        for trial in trials:
            recipe, scale = planned.recipe_and_scale_of(trial)
            evaluations = len(recipe.evaluations(scale.own_step(trial.step)))
            yield _PlannedTraining(recipe.training, recipe, trial.step, evaluations, final=False)
    steps = planned.recipe.length if planned.is_one_training or retrains_winner(plan, planned) else 0
    yield _PlannedTraining(winner.final, winner, steps, len(winner.evaluations(winner.length)), final=True)
