"""How far a run is, and how long the rest will take."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from raybench.engine.cost import race_steps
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
    racing: dict[str, tuple[int, list[str]]]  # by dataset: the seeds that its round reaches, and who is still in
    max_seeds: int


class ProgressTracker:
    """Its pace counts the steps that were answered from the journal too, so the time left allows for sharing."""

    def __init__(self, plan: Plan, show: Callable[[Progress], None]) -> None:
        self._show = show
        self._max_seeds = plan.spec.search.max_seeds
        self._search_steps = sum(map(_planned_steps, plan.searches))
        self._least_race_steps = race_steps(plan)[0]
        self._total_steps = self._search_steps + self._least_race_steps  # it grows with each further round
        self._full_training = max(search.problem.full for search in plan.searches)
        self._share = 0.0
        self._searches = sum(search.strategy is not None for search in plan.searches)
        self._steps_done = 0
        self._first_step: tuple[float, int] | None = None  # the time and the steps done when training began

    def update(self, scheduler: JobScheduler) -> None:
        active = scheduler.active
        unfinished = [*scheduler.waiting, *(runner.plan for runner in active)]
        planned = self._search_steps + sum(map(_planned_steps, scheduler.race.searches))
        self._total_steps = max(planned, self._search_steps + self._least_race_steps) if unfinished else planned
        done = planned - sum(map(_planned_steps, unfinished))
        done += sum(runner.steps_done for runner in active)
        done += sum(_nominal(job.uncounted_steps, training, active) for training, job in scheduler.running.items())
        self._steps_done = min(max(done, self._steps_done), self._total_steps)
        if self._first_step is None and scheduler.has_stepped:
            self._first_step = time.monotonic(), self._steps_done
        # Until a race is over, it may take another round.
        next_round = self._full_training * sum(len(rivals) for _, rivals in scheduler.race.running.values())
        self._share = max(self._share, self._steps_done / (self._total_steps + next_round))
        searching = sum(search.strategy is not None and not search.in_race for search in unfinished)

        self._show(
            Progress(
                share=self._share,
                searches_done=self._searches - searching,
                searches=self._searches,
                best=dict(scheduler.journal.leaders),
                objective=scheduler.journal.start.objective,
                seconds_left=self._seconds_left(),
                racing=dict(scheduler.race.running),
                max_seeds=self._max_seeds,
            )
        )

    def _seconds_left(self) -> float | None:
        if self._first_step is None:
            return None
        began_at, steps_then = self._first_step
        if self._steps_done == steps_then:
            return None
        seconds_a_step = (time.monotonic() - began_at) / (self._steps_done - steps_then)
        return seconds_a_step * (self._total_steps - self._steps_done)


def _planned_steps(search: SearchPlan) -> int:
    """Returns the steps of its budget, its sweep and its final."""
    final = 0 if search.is_one_training else search.problem.full
    return search.problem.budget + search.sweep_steps + final


def _nominal(steps: int, training: str, runners: list[SearchRunner]) -> int:
    """Converts a training's optimizer steps to those that the searches count."""
    for runner in runners:
        if training in runner.scales:
            scale = runner.scales[training]
            return steps * scale.nominal // scale.own
    return steps
