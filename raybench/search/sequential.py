"""Strategies that start one trial after another: a sampler chooses it, and a stopper may end it early."""

from collections import deque

from raybench.search.pruners import Pruner
from raybench.search.samplers import Sampler
from raybench.search.study import Study, Trial, Waits


def sequential(study: Study, sampler_type: type[Sampler], stopper_type: type[Pruner]) -> Waits:
    """Trial k is decided from the results of trials up to k - parallel.

    A trial starts only if the budget could pay for all of it, since only a full-length trial can win.
    """
    problem = study.problem
    sampler, stopper = sampler_type(problem), stopper_type(problem)
    learns = sampler_type is not Sampler or stopper_type is not Pruner
    running: deque[Trial] = deque()
    while running or study.balance >= problem.full:
        if study.balance >= problem.full and (len(running) < problem.parallel or not learns):
            trial = study.new(sampler.ask(len(study.trials)))
            study.train(trial, stopper.stops, stopper.judge())
            running.append(trial)
        else:
            trial = running.popleft()
            yield from study.wait(trial)
            sampler.tell(trial)
            stopper.tell(trial)
