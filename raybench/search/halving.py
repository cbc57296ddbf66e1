"""Synchronous halving strategies, which wait for a whole rung before they choose. Ray Tune has none that does."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import cycle

from raybench.search.hopeless import stops_of
from raybench.search.problem import Problem
from raybench.search.study import AwaitedTrials, Study


def successive_halving(study: Study) -> AwaitedTrials:
    """Runs the widest bracket that the budget pays for. If diverged trials leave enough unspent, another follows."""
    problem = study.problem
    while study.remaining >= problem.full:
        yield from _bracket(study, _widest_bracket(problem.rungs, problem.eta, study.remaining), problem.rungs)


def hyperband(study: Study) -> AwaitedTrials:
    """Repeats Algorithm 1 of Li et al. 2018. The bracket in which the budget runs out is narrowed to fit."""
    problem = study.problem
    for width, rungs in cycle(hyperband_brackets(problem)):
        if study.remaining < problem.full:
            return
        yield from _bracket(study, min(width, _widest_bracket(rungs, problem.eta, study.remaining)), rungs)


def hyperband_brackets(problem: Problem) -> list[tuple[int, list[int]]]:
    """Returns each bracket's width, `ceil((s_max + 1) / (s + 1) * eta^s)`, and its s + 1 rungs."""
    count = len(problem.rungs)
    brackets = []
    for s in reversed(range(count)):
        width = math.ceil(count * problem.eta**s / (s + 1))
        brackets.append((width, problem.rungs[-s - 1 :]))
    return brackets


def hyperband_caveat(problem: Problem) -> str | None:
    """Returns a warning if the budget doesn't pay for one pass through all brackets."""
    one_pass = sum(cost(width, rungs, problem.eta) for width, rungs in hyperband_brackets(problem))
    if one_pass <= problem.budget:
        return None
    return (
        f"One pass of Hyperband costs {one_pass / problem.full:.1f} full trainings, which is over the budget. "
        "Its brackets run in order, and the one in which the budget ends is narrowed."
    )


def _bracket(study: Study, width: int, rungs: Sequence[int]) -> AwaitedTrials:
    """Starts `width` trials, and at each rung continues the best 1/eta of them."""
    problem = study.problem
    trials = [study.new_trial(problem.draw(len(study.trials))) for _ in range(width)]
    for rung, size in zip(rungs, sizes(width, len(rungs), problem.eta), strict=True):
        study.prune(*trials[size:])
        trials = [trial for trial in trials[:size] if not trial.broken]
        for trial in trials:
            study.train(trial, [rung])
        yield from study.wait(*trials)
        trials.sort(key=lambda trial: trial.rank)


def restart_halving(study: Study) -> AwaitedTrials:
    """Trains the better half of each round again from the start, for twice as long, as in Agnihotri 2019."""
    problem = study.problem
    drawn = 0
    while study.remaining >= problem.full:
        width, lengths = _rounds(problem, study.remaining)
        chosen = [problem.draw(drawn + number) for number in range(width)]
        drawn += width
        for length, size in zip(lengths, sizes(width, len(lengths), 2), strict=True):
            trials = [study.new_trial(params, length) for params in chosen[:size]]
            for trial in trials:
                study.train(trial, [length])
            yield from study.wait(*trials)
            study.prune(*trials)
            chosen = [trial.params for trial in sorted(trials, key=lambda trial: trial.rank) if not trial.broken]


def possible_ends(problem: Problem) -> set[int]:
    """Returns every step at which some strategy may end a trial that has not diverged or failed."""
    return {*problem.rungs, *stops_of(problem), *_round_lengths(problem)}


def _round_lengths(problem: Problem) -> list[int]:
    """Returns the steps of every round that `restart_halving` may use, shortest first."""
    rounds = min(max(3, len(problem.grid).bit_length()), problem.full.bit_length())
    return [problem.full // 2**halvings for halvings in reversed(range(rounds))]


def _rounds(problem: Problem, budget: int) -> tuple[int, list[int]]:
    """Returns the first round's number of trials, and each round's steps, for `restart_halving`.

    A round costs two full trainings, as in Agnihotri 2019. A large budget widens the rounds before it makes them tiny.
    """
    lengths = _round_lengths(problem)[-max(1, budget // (2 * problem.full)) :]

    def price(width: int) -> int:
        return sum(size * length for size, length in zip(sizes(width, len(lengths), 2), lengths, strict=True))

    return _widest(price, budget), lengths


def restart_caveat(problem: Problem) -> str | None:
    """Returns a warning if the budget pays for only one round."""
    if len(_rounds(problem, problem.budget)[1]) > 1:
        return None
    return "restart_halving needs a budget of 4 for two rounds. With one, it is random search."


def sizes(width: int, rungs: int, eta: int) -> list[int]:
    """Returns the trials at each rung. Each keeps `floor(n / eta)`, but at least one, so that some trial finishes."""
    return [max(1, width // eta**rung) for rung in range(rungs)]


def cost(width: int, rungs: Sequence[int], eta: int) -> int:
    """Returns the steps that a bracket takes, where a continued trial pays only the increment."""
    increments = [end - start for start, end in zip([0, *rungs], rungs, strict=False)]
    return sum(size * steps for size, steps in zip(sizes(width, len(rungs), eta), increments, strict=True))


def _widest_bracket(rungs: Sequence[int], eta: int, budget: int) -> int:
    return _widest(lambda width: cost(width, rungs, eta), budget)


def _widest(price: Callable[[int], int], budget: int) -> int:
    """Returns the largest width whose price is within the budget."""
    return bisect_right(range(1, budget + 1), budget, key=price)
