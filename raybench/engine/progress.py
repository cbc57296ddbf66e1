"""How far a run is, and how long the rest will take."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from raybench.engine.plan import Plan, SearchPlan
from raybench.engine.scheduler import JobScheduler
from raybench.engine.search_runner import SearchRunner


@dataclass(frozen=True)
class Progress:
    share: float  # of the planned steps, from 0 to 1
    searches_done: int
    searches: int
    best: dict[str, float]  # the best objective of a full-length trial, by dataset
    objective: str
    seconds_left: float | None


def _steps(planned: SearchPlan) -> int:
    """Its budget, its sweep and its final. In mode `default` those are one training."""
    return (
        planned.problem.budget + planned.sweep_steps + (0 if planned.cell.mode == "default" else planned.problem.full)
    )


def _nominal(steps: int, training: str, runners: list[SearchRunner]) -> int:
    """Converts a training's optimizer steps to those that the searches count."""
    for runner in runners:
        if training in runner.scales:
            scale = runner.scales[training]
            return steps * scale.nominal // scale.own
    return steps


class ProgressTracker:
    """The rate counts steps that were answered from the journal, so the time left allows for sharing."""

    def __init__(self, plan: Plan, show: Callable[[Progress], None]) -> None:
        self._show = show
        self._total = sum(map(_steps, plan.searches))
        self._searches = sum(planned.strategy is not None for planned in plan.searches)
        self._origin: tuple[float, int] | None = None  # the clock and the count at the first trained step
        self._done = 0

    def __call__(self, scheduler: JobScheduler) -> None:
        journal, active = scheduler.journal, scheduler.active
        unfinished = [*scheduler.waiting, *(runner.planned for runner in active)]
        under_way = sum(runner.steps_done for runner in active)
        under_way += sum(_nominal(out.added, training, active) for training, out in scheduler.out.items())
        done = self._total - sum(map(_steps, unfinished)) + under_way
        self._done = done = min(max(done, self._done), self._total)

        seconds_left = None
        if self._origin is None and scheduler.has_stepped:
            self._origin = time.monotonic(), done
        elif self._origin and done > self._origin[1]:
            seconds_left = (time.monotonic() - self._origin[0]) * (self._total - done) / (done - self._origin[1])

        searches_left = sum(planned.strategy is not None for planned in unfinished)
        self._show(
            Progress(
                done / self._total,
                self._searches - searches_left,
                self._searches,
                dict(journal.leaders),
                journal.start.objective,
                seconds_left,
            )
        )
