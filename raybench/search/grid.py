"""Strategies that try fixed configurations: the grid, the untuned trial and the learning-rate sweep."""

import itertools
import math
from collections.abc import Iterator, Mapping

from raybench.params import Params, Value
from raybench.search.problem import Problem, of_model
from raybench.search.study import AwaitedTrials, Strategy, Study
from raybench.spec.experiment import Sweep
from raybench.spec.space import OPTIMIZER, counts_for, plain

Axes = dict[str, list[Value]]


def _train_all(study: Study, configurations: list[Params]) -> AwaitedTrials:
    trials = [study.new_trial(params) for params in configurations]
    for trial in trials:
        study.train(trial, [study.problem.full])
    yield from study.wait(*trials)


def untuned(study: Study) -> AwaitedTrials:
    """Trains the optimizer's defaults, once."""
    yield from _train_all(study, [{}])


def given(study: Study, params: Params) -> AwaitedTrials:
    """Trains one configuration, once."""
    yield from _train_all(study, [params])


def grid(study: Study) -> AwaitedTrials:
    """Cuts each range into equal cells on its scale, and trains every combination of their centres."""
    problem = study.problem
    points = [point for axes in _axes(problem, shape(problem)) for point in _points(problem, axes)]
    yield from _train_all(study, points or [problem.draw(0)])


def _axes(problem: Problem, counts: dict[str, int]) -> Iterator[Axes]:
    """Yields the values of each key: for one grid, or in a joint search for each optimizer's own."""
    axes = {key: problem.lattice(key, count) for key, count in counts.items()}
    if OPTIMIZER not in axes:
        yield axes
    for name in axes.get(OPTIMIZER, []):
        yield {key: axis for key, axis in axes.items() if counts_for(key, name)} | {OPTIMIZER: [name]}


def _points(problem: Problem, axes: Axes) -> list[Params]:
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return list(filter(problem.allows, points))


def _size(problem: Problem, axes: Axes) -> int:
    """Counts a grid's valid points. Only the model's keys and the optimizer can make one invalid."""
    linked = {key: axis for key, axis in axes.items() if of_model(key) or key == OPTIMIZER}
    return max(1, len(_points(problem, linked))) * math.prod(len(axes[key]) for key in axes.keys() - linked)


def shape(problem: Problem) -> dict[str, int]:
    """Returns how many values each key has in the finest grid that the budget pays for.

    Choices are covered first. Then the learning rate gets about twice as many values as each other key.
    """
    space = problem.space
    counts = dict.fromkeys(space, 1)

    def can_grow(key: str) -> bool:
        # A continuous range needs a bound, since the keys of an optimizer that the grid leaves out cost nothing.
        max_count = problem.budget // problem.full if math.isinf(space[key].size) else space[key].size
        if counts[key] >= max_count:
            return False
        grown = _axes(problem, counts | {key: counts[key] + 1})
        return sum(_size(problem, axes) for axes in grown) * problem.full <= problem.budget

    def priority(key: str) -> tuple[bool, float, bool]:
        is_lr = plain(key) == "lr"
        return space[key].scale != "choice", counts[key] / (2 if is_lr else 1), not is_lr

    while growing := list(filter(can_grow, space)):
        counts[min(growing, key=priority)] += 1
    return counts


def grid_caveat(problem: Problem) -> str | None:
    """Returns a warning if the grid leaves out a choice, or has only one value for a range."""
    uncovered = [
        key
        for key, count in shape(problem).items()
        if count < (problem.space[key].size if problem.space[key].scale == "choice" else 2)
    ]
    return f"The budget is too small for the grid to cover {', '.join(uncovered)}." if uncovered else None


def then_sweep(strategy: Strategy, sweeps: Sweep | Mapping[Value, Sweep]) -> Strategy:
    """Returns a strategy that runs `strategy`, and then trains its winner at evenly spaced learning rates.

    The sweep includes both ends of its range, and is charged apart from the budget. In a joint search, each optimizer
    may have a sweep of its own.
    """

    def sweep_for(params: Params) -> Sweep | None:
        return sweeps if isinstance(sweeps, Sweep) else sweeps.get(params[OPTIMIZER])

    def swept(study: Study) -> AwaitedTrials:
        yield from strategy(study)
        winner = study.winner
        if not winner:
            return
        sweep = sweep_for(winner.params)
        if sweep:
            study.begin_sweep(sweep.points * study.problem.full)
            learning_rates = [sweep.lr.at(point / (sweep.points - 1)) for point in range(sweep.points)]
            yield from _train_all(study, [winner.params | {"lr": lr} for lr in learning_rates])

    return swept
