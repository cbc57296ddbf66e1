"""Strategies whose configurations are laid out, not drawn: the grid, the untuned trial and the rate sweep."""

import itertools
import math

from raybench.search.ledger import Ledger, Strategy, Waits
from raybench.search.problem import Problem
from raybench.spec.base import Params
from raybench.spec.experiment import Sweep


def _train_all(ledger: Ledger, configurations: list[Params]) -> Waits:
    trials = [ledger.new(params) for params in configurations]
    for trial in trials:
        ledger.train(trial, [ledger.problem.full])
    yield from ledger.wait(*trials)


def untuned(ledger: Ledger) -> Waits:
    yield from _train_all(ledger, [{}])


def grid(ledger: Ledger) -> Waits:
    """Each range is cut into equal cells on its scale, and tried at their centres."""
    problem = ledger.problem
    axes = [problem.lattice(key, count) for key, count in shape(problem).items()]
    points = [dict(zip(problem.space, values, strict=True)) for values in itertools.product(*axes)]
    yield from _train_all(ledger, points)


def shape(problem: Problem) -> dict[str, int]:
    """The finest grid that the budget pays for. Choices come first; then lr gets about twice the others' points."""
    space, counts = problem.space, dict.fromkeys(problem.space, 1)

    def can_grow(key: str) -> bool:
        grown = math.prod(counts.values()) // counts[key] * (counts[key] + 1)
        return counts[key] < space[key].size and grown * problem.full <= problem.budget

    def turn(key: str) -> tuple[bool, float, bool]:
        return space[key].scale != "choice", counts[key] / (2 if key == "lr" else 1), key != "lr"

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


def then_sweep(strategy: Strategy, sweep: Sweep) -> Strategy:
    """Afterwards, trains the winner at evenly spaced rates, ends included. That is charged apart from the budget."""

    def swept(ledger: Ledger) -> Waits:
        yield from strategy(ledger)
        if winner := ledger.winner:
            ledger.begin_sweep(sweep.points * ledger.problem.full)
            rates = [sweep.lr.at(point / (sweep.points - 1)) for point in range(sweep.points)]
            yield from _train_all(ledger, [winner.params | {"lr": rate} for rate in rates])

    return swept
