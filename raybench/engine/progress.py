"""How far a run is, and how long the rest will take."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from raybench.engine.cost import pairs_of_final, race_steps, retrains_winner
from raybench.engine.plan import Plan, SearchPlan
from raybench.engine.scheduler import JobScheduler
from raybench.engine.search_runner import SearchRunner
from raybench.results.index import JournalIndex


@dataclass(frozen=True)
class Progress:
    share: float  # of the planned steps, from 0 to 1
    searches_done: int
    searches: int
    best: dict[str, float]  # the best objective of a full-length trial, by dataset and model
    objective: str
    seconds_left: float | None
    racing: dict[str, tuple[int, list[str]]]  # by dataset: the seeds that its round reaches, and who is still in
    max_seeds: int


class ProgressTracker:
    """Its pace counts the steps that were answered from the journal too, so the time left allows for sharing.

    The pace of a step includes the trials' evaluations. A final's scoring counts as the steps that take as long.
    """

    def __init__(self, plan: Plan, show: Callable[[Progress], None]) -> None:
        self._show = show
        self._max_seeds = plan.spec.search.max_seeds
        self._plan = plan
        self._search_steps = self._planned_steps(plan.searches)
        self._least_race_steps = race_steps(plan)[0]
        self._total_steps = self._search_steps + self._least_race_steps  # it grows with each further round
        self._full_training = max(search.problem.full for search in plan.searches)
        last = plan.searches[-1]
        self._validation_pairs = len(plan.datasets[last.cell.dataset, last.cell.seed].splits["validation"])
        self._pairs_a_final = pairs_of_final(plan, last)
        self._share = 0.0
        self._searches = sum(search.strategy is not None for search in plan.searches)
        self._steps_done = 0
        self._began: tuple[float, int, int] | None = None  # the time, and the steps and finals done, at the first step
        self._jobs_seen = 0
        self._segment_seconds = 0.0
        self._segment_steps = 0

    def update(self, scheduler: JobScheduler) -> None:
        active = scheduler.active
        unfinished = [*scheduler.waiting, *(runner.plan for runner in active)]
        journal = scheduler.journal
        unfinished_cells = {search.cell for search in unfinished}
        ended = [journal.search(search.cell) for search in self._plan.searches if search.cell not in unfinished_cells]
        search_steps = self._search_steps - sum(search.budget - search.charged for search in ended if search)
        planned = search_steps + self._planned_steps(scheduler.race.searches)
        self._total_steps = max(planned, search_steps + self._least_race_steps) if unfinished else planned
        done = planned - self._planned_steps(unfinished)
        done += sum(runner.steps_done for runner in active)
        done += sum(_nominal(job.uncounted_steps, training, active) for training, job in scheduler.running.items())
        self._steps_done = min(max(done, self._steps_done), self._total_steps)
        finals_done = len(self._plan.searches) + len(scheduler.race.searches) - len(unfinished)
        finals_left = len(unfinished) + (self._total_steps - planned) // self._full_training
        if self._began is None and scheduler.has_stepped:
            self._began = time.monotonic(), self._steps_done, finals_done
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
                seconds_left=self._seconds_left(finals_done, finals_left, self._steps_a_final(journal)),
                racing=dict(scheduler.race.running),
                max_seeds=self._max_seeds,
            )
        )

    def _seconds_left(self, finals_done: int, finals_left: int, steps_a_final: float) -> float | None:
        if self._began is None:
            return None
        began_at, steps_then, finals_then = self._began
        if self._steps_done <= steps_then:
            return None
        done = self._steps_done - steps_then + steps_a_final * (finals_done - finals_then)
        left = self._total_steps - self._steps_done + steps_a_final * finals_left
        return (time.monotonic() - began_at) * left / done

    def _steps_a_final(self, journal: JournalIndex) -> float:
        """Returns how many steps take as long as a final's scoring, going by the latest final or untrained model."""
        for job in journal.work[self._jobs_seen :]:
            if job.trained and not job.final_steps:
                self._segment_seconds += job.ended - job.started
                self._segment_steps += job.trained + job.rebuilt
        self._jobs_seen = len(journal.work)
        latest = next(reversed(journal.finals.values()), None)
        if not (latest and latest.curve and self._segment_seconds):
            return 0.0
        seconds_a_pair = latest.curve[-1].eval_seconds / self._validation_pairs
        return seconds_a_pair * self._pairs_a_final * self._segment_steps / self._segment_seconds

    def _planned_steps(self, searches: Iterable[SearchPlan]) -> int:
        """Returns the steps of their budgets and sweeps, and of the winners that are trained again."""
        return sum(
            search.problem.budget + search.sweep_steps + search.problem.full * retrains_winner(self._plan, search)
            for search in searches
        )


def _nominal(steps: int, training: str, runners: list[SearchRunner]) -> int:
    """Converts a training's optimizer steps to those that the searches count."""
    for runner in runners:
        if training in runner.scales:
            scale = runner.scales[training]
            return steps * scale.nominal // scale.own
    return steps
