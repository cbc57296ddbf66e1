"""Turns what all the searches need into jobs, so that nothing is trained twice, and records what comes back."""

import logging
import math
import shutil
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from raybench.engine.best_models import BestModels
from raybench.engine.checkpoint_cache import CheckpointCache
from raybench.engine.cost import disk_needed
from raybench.engine.plan import Plan, SearchPlan
from raybench.engine.race import Race
from raybench.engine.retries import RetryPolicy
from raybench.engine.search_runner import KeyedRecipe, SearchRunner
from raybench.errors import RaybenchError
from raybench.results.folder import write_atomically
from raybench.results.index import Journal
from raybench.results.rows import Underway
from raybench.search.study import Trial
from raybench.spec.recipe import Recipe
from raybench.storage.stores import Directory, FileStore
from raybench.training.jobs import Job, JobUpdate, TrialLabel, weights_key

log = logging.getLogger(__name__)


@dataclass
class RunningJob:
    """What the scheduler knows of a job that has not ended."""

    key: str  # of its checkpoints
    description: str  # names it at the start of a warning
    checkpoint_bytes: int
    uncounted_steps: int = 0  # new steps that no search has counted yet, for the progress bar
    is_answered: bool = False  # its last evaluation is in, so a search counts its steps
    timed_checkpoint: int | None = None  # the step of its latest


class JobScheduler:
    """An executor calls `next_job` whenever it has room, and `receive` with each update of a running job."""

    def __init__(
        self, plan: Plan, journal: Journal, on_change: Callable[["JobScheduler"], None], store: FileStore | None = None
    ) -> None:
        """`store` is where workers keep checkpoints: by default, in the results folder."""
        self.plan = plan
        self.journal = journal
        self.checkpoints = CheckpointCache(store or Directory(journal.folder.checkpoints), plan.spec.resources.disk)
        self.running: dict[str, RunningJob] = {}  # by training key, since a training has one job at a time
        self.race = Race(plan, journal)
        self.waiting: deque[SearchPlan] = deque()
        self.active: list[SearchRunner] = []
        self.has_stepped = False  # whether any job has taken a step since this start
        self._on_change = on_change
        self._best_models = BestModels(plan, journal, self.checkpoints.store, lambda: not (self.waiting or self.active))
        self._retries = RetryPolicy(journal)
        self._prefetched: Job | None = None
        self._warned_of_disk = False
        self._warnings: set[str] = set()  # that workers have sent. Each slot's is likely to send the same

        self._resume_searches()
        self._advance(self.active, *self.checkpoints.keys.difference(self.checkpoints.weights_keys))
        self.checkpoints.trim(self._loss_at)
        self._best_models.update(*self.checkpoints.saved_models)

    def _resume_searches(self) -> None:
        """Resumes all searches that had begun at once, or one would drop the checkpoints that another needs."""
        searches = self.plan.searches
        while searches:
            for search in searches:
                if search.cell in self.journal.begun or self.journal.search(search.cell):
                    runner = SearchRunner(search, self.journal)
                    runner.advance()
                    if not runner.finished:
                        self.active.append(runner)
                else:
                    self.waiting.append(search)
            searches = self._next_rounds()

    def _next_rounds(self) -> list[SearchPlan]:
        if not self.plan.spec.races:
            return []
        unfinished = [*self.waiting, *(runner.plan for runner in self.active)]
        return self.race.next_rounds(busy={search.cell.dataset for search in unfinished})

    @property
    def finished(self) -> bool:
        return not (self.waiting or self.active or self.running or self._missing_model())

    def prefetch_job(self) -> bool:
        """Takes the job that `next_job` will give, and returns whether there is one."""
        self._prefetched = self.next_job()
        return self._prefetched is not None

    def has_open_trial(self, training: str) -> bool:
        return any(runner.has_open_trial(training) for runner in self.active)

    def next_job(self) -> Job | None:
        """Serves earlier searches first. Another search starts only when the active ones have no job to give."""
        if self._prefetched:
            job, self._prefetched = self._prefetched, None
            return job
        for runner in self.active:
            found = self._job_for(runner)
            if found:
                return found
        while self.waiting:
            runner = SearchRunner(self.waiting.popleft(), self.journal)
            self.active.append(runner)
            self._advance([runner])
            found = None if runner.finished else self._job_for(runner)
            if found:
                return found
        if self.running:
            return None
        self._best_models.update()  # the choice may have changed by a search that needed no training
        missing = self._missing_model()
        return self._final_job(*missing) if missing else None

    def _missing_model(self) -> tuple[SearchPlan, Recipe] | None:
        """Returns the search and recipe of a chosen model that was deleted by hand, lost, or not expected to win."""
        for search, recipe in self._best_models.missing():
            if recipe.final not in self.journal.failed:
                return search, recipe
        return None

    def _job_for(self, runner: SearchRunner) -> Job | None:
        for trial, keyed in runner.wanted.items():
            if keyed.training not in self.running:
                label = self._announce(runner.plan, trial, keyed)
                if runner.plan.is_one_training and keyed.recipe.final not in self.journal.failed:
                    return self._final_job(runner.plan, keyed.recipe, label)
                return self._segment_job(runner, trial, keyed, label)
        final = runner.final()
        if final and final.training not in self.running:
            return self._final_job(runner.plan, final)
        return None

    def _announce(self, search: SearchPlan, trial: Trial, keyed: KeyedRecipe) -> TrialLabel:
        """Records that the trial is under way, so that MLflow can show its curve as it grows."""
        cell = search.cell
        params = keyed.recipe.hyperparameters | trial.params
        self.journal.add(
            Underway(
                cell=cell,
                number=trial.number,
                training=keyed.training,
                decoding=keyed.decoding,
                params=params,
                until=keyed.next_stop(trial),
            )
        )
        config = {"dataset": cell.dataset, "optimizer": cell.optimizer, "seed": cell.seed} | params
        if cell.model:
            config["model"] = cell.model
        return TrialLabel(id=f"{cell}/{trial.number}", config=config)

    def _segment_job(self, runner: SearchRunner, trial: Trial, keyed: KeyedRecipe, label: TrialLabel) -> Job:
        """Returns the job that trains a trial up to its next stop, from the latest checkpoint that can be used."""
        recipe = keyed.recipe
        stop = keyed.next_stop(trial)
        running = RunningJob(keyed.training, _describe(runner.plan, recipe, label), runner.plan.checkpoint_bytes)
        self.running[keyed.training] = running

        known = self.journal.evaluations(keyed.training)
        recorded = known[-1].step if known else 0
        scored = {evaluation.step for evaluation in known if evaluation.decoding == keyed.decoding}
        # A kill can leave a checkpoint that is ahead of the journal. It must not skip an evaluation.
        first_unrecorded = next((step for step in recipe.evaluations(stop) if step > recorded), stop)
        start = max((step for step in self.checkpoints.steps(keyed.training) if step <= first_unrecorded), default=0)
        evaluate = [step for step in recipe.evaluations(stop) if step >= start and step not in scored]
        return Job(
            recipe=recipe,
            trial=label,
            evaluate=evaluate,
            recorded=recorded,
            start=start,
            save=start < stop and runner.should_checkpoint(trial, keyed) and self._reserve(running, stop),
            keep_weights=self._reserve_weights(runner.plan, keyed, evaluate),
            odds_of_winning=runner.plan.problem.full / runner.plan.problem.budget,
        )

    def _reserve_weights(self, search: SearchPlan, keyed: KeyedRecipe, evaluate: list[int]) -> list[int]:
        """Returns the steps at which a segment keeps its weights: none, unless a final could have all that it needs."""
        recipe = keyed.recipe
        if not search.keeps_weights or recipe.with_length(recipe.steps).training != keyed.training:
            return []
        key = weights_key(keyed.training)
        kept = self.checkpoints.steps(key)
        missing = [step for step in recipe.grid if step not in kept]
        now = [step for step in missing if step <= max(evaluate, default=0)]
        size = search.trained_bytes
        if not (set(now) <= set(evaluate) and self._disk_can_spare(size * len(missing))):
            return []
        return now if self.checkpoints.reserve_weights(key, now, size, len(missing) - len(now)) else []

    def _disk_can_spare(self, size: int) -> bool:
        """Returns whether each running job could write this much, and leave room for what the run can't do without."""
        if self.plan.spec.resources.storage:
            return True
        jobs = len(self.running)
        return shutil.disk_usage(self.journal.folder.root).free > jobs * size + disk_needed(self.plan, jobs).essential

    def _final_job(self, search: SearchPlan, recipe: Recipe, label: TrialLabel | None = None) -> Job:
        """Returns a final's job. If it answers a trial too, its evaluations are sent as they come."""
        with_best_weights = search.checkpoint_bytes + search.trained_bytes
        self.running[recipe.training] = RunningJob(recipe.final, _describe(search, recipe, label), with_best_weights)
        return Job(
            recipe=recipe,
            trial=label,
            final=True,
            evaluate=recipe.grid if label else [],
            start=max(self.checkpoints.steps(recipe.final), default=0),
            save=recipe.length > 0,
            from_weights=label is None and self.checkpoints.steps(weights_key(recipe.training)) == recipe.grid,
        )

    def receive(self, job: Job, update: JobUpdate) -> bool:
        """Records an update and advances the searches. Returns whether a checkpoint that it asks to save has room."""
        training = job.recipe.training
        running = self.running[training]
        self._record(job, update, running)
        self.has_stepped |= update.step > job.start
        running.is_answered |= any(one.diverged or one.step in job.evaluate[-1:] for one in update.evaluations)
        running.uncounted_steps = 0 if running.is_answered else max(0, update.step - job.recorded)

        if update.unreadable and job.start in self.checkpoints.steps(running.key):
            self.checkpoints.drop(running.key, job.start)
        if update.saved:
            self._replace_timed_checkpoint(job, running, update.saved)
        if update.last:
            del self.running[training]
            self.checkpoints.confirm(running.key)
            self.checkpoints.confirm(weights_key(training))
        self._advance(self.active, training, running.key)
        if update.final:
            self._best_models.update(update.final.key)

        if update.halt:
            raise RaybenchError(f"the run stopped: {update.halt}. The same command resumes it.")
        self._retries.stop_if_all_fail()
        return update.asks_to_save and self._has_room(running, update.step)

    def _record(self, job: Job, update: JobUpdate, running: RunningJob) -> None:
        for warning in update.warnings:
            if warning not in self._warnings:
                self._warnings.add(warning)
                log.warning(warning)
        if update.final and update.outputs:
            lines = "".join(f"{output.model_dump_json()}\n" for output in update.outputs)
            write_atomically(self.journal.folder.outputs / f"{update.final.key}.jsonl", lines)
        rows = [update.setup, *update.evaluations, update.final, update.work]
        self.journal.add(*[row for row in rows if row])
        self._retries.observe(job, update, running.description)

    def _advance(self, runners: list[SearchRunner], *changed_keys: str) -> None:
        """Lets these searches read the journal's news, and drops the checkpoints that none needs any more."""
        keys = set(changed_keys)
        for runner in runners:
            keys |= runner.advance(changed_keys)
        if any(runner.finished for runner in runners):
            self.active = [runner for runner in self.active if not runner.finished]
            self.waiting += self._next_rounds()
        for key in keys - {running.key for running in self.running.values()}:
            steps = self.checkpoints.steps(key)
            if not steps or self._is_decodable(key):
                continue
            if any(runner.needs_checkpoint(key) for runner in self.active):
                steps.pop()  # every evaluation before the latest is recorded, so no search needs an earlier one
            for step in steps:
                self.checkpoints.drop(key, step)
        self._drop_weights_of_losers()
        self._on_change(self)

    def _drop_weights_of_losers(self) -> None:
        kept = self.checkpoints.weights_keys
        if kept:
            contenders = [*self.running, *(training for each in self.active for training in each.possible_winners())]
            for key in set(kept) - set(map(weights_key, contenders)):
                self.checkpoints.drop_all(key)

    def _is_decodable(self, key: str) -> bool:
        """Returns whether a later trial may decode this training anew, which makes all its checkpoints useful."""
        return any(key in runner.decodable for runner in self.active)

    def _reserve(self, running: RunningJob, step: int) -> bool:
        in_use = {other.key for other in self.running.values()} | set(map(weights_key, self.running))
        return self.checkpoints.reserve(running.key, step, running.checkpoint_bytes, in_use, self._loss_at)

    def _loss_at(self, training: str, step: int) -> float:
        objective = self.plan.spec.search.objective
        evaluations = [one for one in self.journal.evaluations(training) if one.step == step and one.scores]
        return min((self.journal.loss_to_minimize(one.scores[objective]) for one in evaluations), default=math.inf)

    def _has_room(self, running: RunningJob, step: int) -> bool:
        if step in self.checkpoints.steps(running.key) or self._reserve(running, step):
            return True
        if not self._warned_of_disk:
            log.warning("resources.disk has no room for a timed checkpoint, so a kill would lose more. Raise it.")
        self._warned_of_disk = True
        return False

    def _replace_timed_checkpoint(self, job: Job, running: RunningJob, step: int) -> None:
        self.checkpoints.confirm(running.key, step)
        steps = self.checkpoints.steps(running.key)
        if step not in steps:  # it could not be written
            return
        for earlier in steps[: steps.index(step)]:
            if earlier == running.timed_checkpoint or not self._is_decodable(running.key):
                self.checkpoints.drop(running.key, earlier)
        running.timed_checkpoint = step
        self._retries.reset(job)

    def pause(self) -> None:
        """Saves the model of the answer so far, for an experiment that stops at its time limit."""
        self._best_models.update(is_pausing=True)

    def close(self) -> None:
        """Deletes the checkpoints of a finished experiment."""
        self.checkpoints.clear()
        with suppress(OSError):  # the user has put something there
            self.journal.folder.checkpoints.rmdir()


def _describe(search: SearchPlan, recipe: Recipe, label: TrialLabel | None) -> str:
    if label:
        description = f"Trial {label.id}"
    else:
        description = f"The winner of {search.cell}" if search.strategy else f"The baseline {search.cell}"
    if not search.choices:
        return description
    # A joint search's name doesn't say which optimizer a trial has.
    names = [name for name, choice in search.choices.items() if choice.optimizer == recipe.optimizer]
    return f"{description} (optimizer {names[0]})"
