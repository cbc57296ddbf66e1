"""Strategies that start one trial after another: a sampler chooses it, and a pruner may end it early."""

from collections import deque
from collections.abc import Callable

import numpy as np

from raybench.search.problem import Problem
from raybench.search.samplers import PENALTY, Sampler
from raybench.search.study import AwaitedTrials, Study, Trial


class Pruner:
    """Decides at each of its `stops` whether a trial continues. This one lets every trial run to its end."""

    def __init__(self, problem: Problem) -> None:
        self.stops = [problem.full]

    def current_rule(self) -> Callable[[Trial], bool] | None:
        """Returns whether a trial continues, as a function that knows only the trials that have been told so far."""
        return None

    def tell(self, trial: Trial) -> None:
        """Learns from a trial that has ended."""


class AshaPruner(Pruner):
    """A trial continues if it is in the best 1/eta of those that reached its rung before it.

    That is the rule of Ray Tune's `ASHAScheduler`, which itself decides in the order in which results arrive.
    """

    def __init__(self, problem: Problem) -> None:
        self.stops = problem.rungs
        self._eta = problem.eta
        self._losses: dict[int, list[float]] = {rung: [] for rung in self.stops}

    def current_rule(self) -> Callable[[Trial], bool]:
        # Ray takes this percentile of the negated losses. Doing the same makes ties round in the same way.
        percent = (1 - 1 / self._eta) * 100
        cutoffs = {
            rung: -float(np.percentile(np.negative(losses), percent)) for rung, losses in self._losses.items() if losses
        }
        return lambda trial: trial.step not in cutoffs or trial.loss <= cutoffs[trial.step]

    def tell(self, trial: Trial) -> None:
        losses = trial.losses
        if trial.broken:  # it counts among the worst at every rung, so that its good start stops no other trial
            losses = dict.fromkeys(self.stops[: len(losses) + 1], PENALTY)
        for rung, loss in losses.items():
            self._losses[rung].append(loss)


def sequential(
    study: Study, make_sampler: Callable[[Problem], Sampler], make_pruner: Callable[[Problem], Pruner]
) -> AwaitedTrials:
    """Decides trial k from the results of the trials up to k - `search.parallel`.

    A trial starts only if the budget could pay for all of it, since only a full-length trial can win.
    """
    problem = study.problem
    sampler = make_sampler(problem)
    pruner = make_pruner(problem)
    needs_results = make_sampler is not Sampler or make_pruner is not Pruner
    running: deque[Trial] = deque()
    while True:
        number = len(study.trials)
        has_room = len(running) < sampler.parallel(number) or not needs_results
        params = sampler.ask(number) if has_room and study.remaining >= problem.full else None
        if params is not None:
            trial = study.new_trial(params)
            study.train(trial, pruner.stops, pruner.current_rule())
            running.append(trial)
        elif running:
            trial = running.popleft()
            yield from study.wait(trial)
            sampler.tell(trial)
            pruner.tell(trial)
        else:
            return
