"""Stoppers decide, at each rung, whether a trial goes on."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from raybench.search.problem import Problem
from raybench.search.samplers import PENALTY
from raybench.search.study import Trial


class Pruner:
    """Lets every trial run to its end."""

    def __init__(self, problem: Problem) -> None:
        self.stops = [problem.full]

    def judge(self) -> Callable[[Trial], bool] | None:
        """Whether a trial goes on, by what has been told so far. What is told later doesn't reach it."""
        return None

    def tell(self, trial: Trial) -> None:
        pass


class AshaPruner(Pruner):
    """Ray Tune's `ASHAScheduler`: a trial goes on if it is in the best 1/eta of those that reached its rung before."""

    def __init__(self, problem: Problem) -> None:
        from ray.tune.schedulers import ASHAScheduler

        self.stops = problem.rungs
        self._eta = problem.eta
        # Ray puts its rungs at powers of eta, so rung i is reported to it as time eta^i.
        self._scheduler = ASHAScheduler(
            "time", "loss", "min", max_t=self._eta ** len(self.stops), reduction_factor=self._eta
        )

    def judge(self) -> Callable[[Trial], bool]:
        # deepcopy would visit every recorded loss, which takes milliseconds once there are thousands.
        records = {id(losses): losses.copy() for _, losses in self._scheduler._brackets[0]._rungs}
        scheduler = copy.deepcopy(self._scheduler, records)
        return lambda trial: self._report(scheduler, trial, trial.step, trial.loss)

    def tell(self, trial: Trial) -> None:
        # A trial that broke counts among the worst at every rung. Its good start must not stop the others.
        losses = dict.fromkeys(self.stops[: len(trial.losses) + 1], PENALTY) if trial.broken else trial.losses
        for step, loss in losses.items():
            self._report(self._scheduler, trial, step, loss)

    def _report(self, scheduler: Any, trial: Trial, step: int, loss: float) -> bool:
        stand_in = SimpleNamespace(trial_id=trial.number)
        scheduler.on_trial_add(None, stand_in)
        result = {"time": self._eta ** self.stops.index(step), "loss": loss}
        decision = scheduler.on_trial_result(None, stand_in, result)
        scheduler.on_trial_remove(None, stand_in)
        return bool(decision == scheduler.CONTINUE)
