"""The one loop that drives a strategy. A live run, resuming, the dry run, the report and replay all go through it."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from raybench.search.problem import Problem
from raybench.search.study import Strategy, Study, Trial


class EarlyEnd(NamedTuple):
    """A trial broke on the way to its next stop, and pays up to `step`."""

    status: Literal["diverged", "failed"]
    step: int


# Tells how a trial's training up to `trial.stops[0]` went: its loss there, its early end, or None if that isn't known.
ResultSource = Callable[[Trial], float | EarlyEnd | None]


class Search:
    """A strategy in progress."""

    def __init__(self, strategy: Strategy, problem: Problem) -> None:
        self.problem = problem
        self.study = Study(problem)
        self._strategy = strategy(self.study)
        self._awaited = next(self._strategy, None)  # the trial whose result the strategy needs next
        self._orders_seen = 0

    @property
    def done(self) -> bool:
        return self._awaited is None

    @property
    def winner(self) -> Trial | None:
        return self.study.winner

    def advance(self, result_of: ResultSource, retry: Iterable[Trial] = ()) -> list[Trial]:
        """Feeds the strategy all that the source knows, and returns the trials that were looked at.

        With a source that knows every result, this runs the search to its end. Otherwise the trials that still have
        `stops` are waiting for training. Pass them as `retry` in a later call, once the source has news of them.
        """
        pending = deque(retry)
        visited: dict[Trial, None] = {}
        pending += self._new_orders()
        while pending:
            trial = pending.popleft()
            visited[trial] = None
            self._feed(trial, result_of)
            self._resume_strategy()
            pending += self._new_orders()
        return list(visited)

    def _new_orders(self) -> list[Trial]:
        orders = self.study.orders[self._orders_seen :]
        self._orders_seen += len(orders)
        return sorted(orders, key=lambda trial: trial.number)

    def _feed(self, trial: Trial, result_of: ResultSource) -> None:
        while trial.stops:
            result = result_of(trial)
            if result is None:
                return
            if isinstance(result, EarlyEnd):
                assert trial.step < result.step <= trial.stops[0]
                trial.status, trial.step = result
                trial.stops = []
                return
            trial.step = trial.stops.pop(0)
            trial.losses[trial.step] = result
            if trial.step == self.problem.full:
                trial.status = "completed"
            elif trial.stops and not trial.should_continue(trial):
                trial.status = "pruned"
                trial.stops = []

    def _resume_strategy(self) -> None:
        if self.done:
            return
        while self._awaited is not None and not self._awaited.stops:
            self._awaited = next(self._strategy, None)
        if self.done:  # a strategy may simply leave the trials that it has no more use for
            self.study.prune(*[trial for trial in self.study.trials if trial.status is None])
