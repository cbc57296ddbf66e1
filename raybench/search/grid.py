"""Strategies whose configurations are laid out, not drawn: the grid, the untuned trial and the rate sweep."""

import itertools
import math
from collections.abc import Iterator, Mapping

from raybench.search.problem import Problem, of_model
from raybench.search.study import AwaitedTrials, Strategy, Study
from raybench.spec.base import Params, Value
from raybench.spec.experiment import Sweep
from raybench.spec.space import OPTIMIZER, counts_for, plain

Axes = dict[str, list[Value]]


def _train_all(study: Study, configurations: list[Params]) -> AwaitedTrials:
    trials = [study.new_trial(params) for params in configurations]
    for trial in trials:
        study.train(trial, [study.problem.full])
    yield from study.wait(*trials)


def untuned(study: Study) -> AwaitedTrials:
    yield from _train_all(study, [{}])


def grid(study: Study) -> AwaitedTrials:
    """Each range is cut into equal cells on its scale, and tried at their centres."""
    problem = study.problem
    points = [point for axes in _axes(problem, shape(problem)) for point in _points(problem, axes)]
    yield from _train_all(study, points or [problem.draw(0)])


def _axes(problem: Problem, counts: dict[str, int]) -> Iterator[Axes]:
    """In a joint search, each optimizer has a grid of its own."""
    axes = {key: problem.lattice(key, count) for key, count in counts.items()}
    if OPTIMIZER not in axes:
        yield axes
    for name in axes.get(OPTIMIZER, []):
        yield {key: axis for key, axis in axes.items() if counts_for(key, name)} | {OPTIMIZER: [name]}


def _points(problem: Problem, axes: Axes) -> list[Params]:
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return list(filter(problem.allows, points))


def _size(problem: Problem, axes: Axes) -> int:
    linked = {key: axis for key, axis in axes.items() if of_model(key) or key == OPTIMIZER}
    return max(1, len(_points(problem, linked))) * math.prod(len(axes[key]) for key in axes.keys() - linked)


def shape(problem: Problem) -> dict[str, int]:
    """The finest grid that the budget pays for. Choices come first; then lr gets about twice the others' points."""
    space, counts = problem.space, dict.fromkeys(problem.space, 1)

    def can_grow(key: str) -> bool:
        # An endless range needs a bound, since the keys of an optimizer that the grid leaves out cost nothing.
        if counts[key] >= (problem.budget // problem.full if math.isinf(space[key].size) else space[key].size):
            return False
        grown = _axes(problem, counts | {key: counts[key] + 1})
        return sum(_size(problem, axes) for axes in grown) * problem.full <= problem.budget

    def turn(key: str) -> tuple[bool, float, bool]:
        rate = plain(key) == "lr"
        return space[key].scale != "choice", counts[key] / (2 if rate else 1), not rate

    while growing := list(filter(can_grow, space)):
        counts[min(growing, key=turn)] += 1
    return counts


def grid_caveat(problem: Problem) -> str | None:
    short = [
        key
        for key, count in shape(problem).items()
        if count < (problem.space[key].size if problem.space[key].scale == "choice" else 2)
    ]
    return f"The budget is too small for the grid to cover {', '.join(short)}." if short else None


def then_sweep(strategy: Strategy, sweeps: Sweep | Mapping[Value, Sweep]) -> Strategy:
    """Afterwards, trains the winner at evenly spaced rates, ends included. That is charged apart from the budget.

    In a joint search, each optimizer may have a sweep of its own.
    """

    def sweep_for(params: Params) -> Sweep | None:
        return sweeps if isinstance(sweeps, Sweep) else sweeps.get(params[OPTIMIZER])

    def swept(study: Study) -> AwaitedTrials:
        yield from strategy(study)
        if (winner := study.winner) and (sweep := sweep_for(winner.params)):
            study.begin_sweep(sweep.points * study.problem.full)
            rates = [sweep.lr.at(point / (sweep.points - 1)) for point in range(sweep.points)]
            yield from _train_all(study, [winner.params | {"lr": rate} for rate in rates])

    return swept
