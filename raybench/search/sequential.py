"""Strategies that start one trial after another: a sampler chooses it, and a stopper may end it early."""

from collections import deque

from raybench.search.ledger import Ledger, Trial, Waits
from raybench.search.samplers import Sampler
from raybench.search.stoppers import Stopper


def sequential(ledger: Ledger, sampler_type: type[Sampler], stopper_type: type[Stopper]) -> Waits:
    """Trial k is decided from the results of trials up to k - parallel.

    A trial starts only if the budget could pay for all of it, since only a full-length trial can win.
    """
    problem = ledger.problem
    sampler, stopper = sampler_type(problem), stopper_type(problem)
    learns = sampler_type is not Sampler or stopper_type is not Stopper
    running: deque[Trial] = deque()
    while running or ledger.balance >= problem.full:
        if ledger.balance >= problem.full and (len(running) < problem.parallel or not learns):
            trial = ledger.new(sampler.ask(len(ledger.trials)))
            ledger.train(trial, stopper.stops, stopper.judge())
            running.append(trial)
        else:
            trial = running.popleft()
            yield from ledger.wait(trial)
            sampler.tell(trial)
            stopper.tell(trial)
