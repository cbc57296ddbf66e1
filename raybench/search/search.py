"""One search, seen from outside: the trials that it wants trained, and a way to report on them."""

from typing import Literal

from raybench.search.problem import Problem
from raybench.search.study import Strategy, Study, Trial


class Search:
    def __init__(self, strategy: Strategy, problem: Problem) -> None:
        self.problem = problem
        self.study = Study(problem)
        self._waits = strategy(self.study)
        self.awaited = next(self._waits, None)  # the trial whose result the strategy needs next
        self._open: list[Trial] = []
        self._seen = 0

    @property
    def done(self) -> bool:
        return self.awaited is None

    def wanted(self) -> list[Trial]:
        """The trials to train, each as far as its `stops[0]`, in any order or all at once."""
        return [trial for trial in self.open_trials() if trial.stops]

    def open_trials(self) -> list[Trial]:
        """The trials that can still be trained further."""
        self._open = [trial for trial in self._open + self.study.trials[self._seen :] if trial.status is None]
        self._seen = len(self.study.trials)
        return self._open

    def report(self, trial: Trial, loss: float) -> None:
        """The trial reached its next stop. `loss` is its objective, signed so that lower is better."""
        trial.step = trial.stops.pop(0)
        trial.losses[trial.step] = loss
        if trial.step == self.problem.full:
            trial.status = "completed"
        elif trial.stops and not trial.goes_on(trial):
            trial.status, trial.stops = "pruned", []
        self._resume()

    def report_end(self, trial: Trial, status: Literal["diverged", "failed"], step: int) -> None:
        """The trial broke on its way, and pays up to `step`."""
        assert trial.step < step <= trial.stops[0]
        trial.step, trial.status, trial.stops = step, status, []
        self._resume()

    def _resume(self) -> None:
        while self.awaited is not None and not self.awaited.stops:
            self.awaited = next(self._waits, None)

    @property
    def winner(self) -> Trial | None:
        return self.study.winner
