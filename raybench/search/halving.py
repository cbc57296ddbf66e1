"""Strategies that wait for a whole rung before they choose. Ray has none that does."""

from bisect import bisect_right
from collections.abc import Sequence

from raybench.search.ledger import Ledger, Waits


def successive_halving(ledger: Ledger) -> Waits:
    """The widest bracket that the budget pays for. If diverged trials leave enough unspent, another follows."""
    problem = ledger.problem
    while ledger.balance >= problem.full:
        yield from bracket(ledger, widest(problem.rungs, problem.eta, ledger.balance), problem.rungs)


def bracket(ledger: Ledger, width: int, rungs: Sequence[int]) -> Waits:
    problem = ledger.problem
    trials = [ledger.new(problem.draw(len(ledger.trials))) for _ in range(width)]
    for rung, size in zip(rungs, sizes(width, len(rungs), problem.eta), strict=True):
        ledger.prune(*trials[size:])
        trials = [trial for trial in trials[:size] if not trial.broken]
        for trial in trials:
            ledger.train(trial, [rung])
        yield from ledger.wait(*trials)
        trials.sort(key=lambda trial: trial.rank)


def sizes(width: int, rungs: int, eta: int) -> list[int]:
    """Each rung keeps `floor(n / eta)`, but never none: some trial must reach full length."""
    return [max(1, width // eta**rung) for rung in range(rungs)]


def cost(width: int, rungs: Sequence[int], eta: int) -> int:
    increments = [end - start for start, end in zip([0, *rungs], rungs, strict=False)]
    return sum(size * steps for size, steps in zip(sizes(width, len(rungs), eta), increments, strict=True))


def widest(rungs: Sequence[int], eta: int, budget: int) -> int:
    return bisect_right(range(1, budget + 1), budget, key=lambda width: cost(width, rungs, eta))
