"""Turns what all the searches want into jobs, so that nothing is trained twice, and records what comes back."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from raybench.engine.best_models import BestModels
from raybench.engine.checkpoint_cache import CheckpointCache
from raybench.engine.plan import Plan, SearchPlan
from raybench.engine.retries import RetryPolicy
from raybench.engine.search_runner import KeyedRecipe, SearchRunner
from raybench.errors import RaybenchError
from raybench.results.folder import write_atomically
from raybench.results.index import Journal
from raybench.results.rows import Underway
from raybench.search.study import Trial
from raybench.spec.recipe import Recipe
from raybench.storage.stores import Directory, FileStore
from raybench.training.jobs import Job, JobUpdate

log = logging.getLogger(__name__)


@dataclass
class RunningJob:
    """What is known of a job that has not come back."""

    key: str
    label: str  # names it in a warning
    checkpoint_bytes: int
    added: int = 0  # new steps that no search has counted yet
    answered: bool = False  # its last evaluation is in, and a search counts its steps
    saved: int | None = None  # the step of its latest timed checkpoint


def _label(planned: SearchPlan, recipe: Recipe, trial: Trial | None) -> str:
    """A trial's id holds its optimizer, except in a joint search."""
    if trial is None:
        label = f"The winner of {planned.cell}" if planned.strategy else f"The baseline {planned.cell}"
    else:
        label = f"Trial {planned.cell}/{trial.number}"
    if not planned.choices:
        return label
    names = [name for name, choice in planned.choices.items() if choice.optimizer == recipe.optimizer]
    return f"{label} (optimizer {names[0]})"


class JobScheduler:
    def __init__(
        self, plan: Plan, journal: Journal, on_change: Callable[["JobScheduler"], None], store: FileStore | None = None
    ) -> None:
        """`store` is where workers keep checkpoints: by default, in the results folder."""
        self.plan, self.journal, self._on_change = plan, journal, on_change
        self.checkpoint_cache = CheckpointCache(
            store or Directory(journal.folder.checkpoints), plan.spec.resources.disk
        )
        self._models = BestModels(plan, journal, self.checkpoint_cache.store)
        self._retries = RetryPolicy(journal)
        self.out: dict[str, RunningJob] = {}  # by training
        self.has_stepped = False  # since this start
        self._warned_of_room = False

        # All that was under way is taken up at once, or one search would drop the checkpoints that another is at.
        self.waiting = deque(planned for planned in plan.searches if planned.cell not in journal.begun)
        self.active = [SearchRunner(planned, journal) for planned in plan.searches if planned.cell in journal.begun]
        self._catch_up(self.active, *self.checkpoint_cache.keys)
        self.checkpoint_cache.trim(self._loss_to_minimize)
        for final in self.checkpoint_cache.models:
            self._models.judge(final)

    @property
    def finished(self) -> bool:
        return not (self.waiting or self.active or self.out or self._missing_model())

    def next_job(self) -> Job | None:
        """Earlier searches are served first. Another starts only when those under way can't fill the slots."""
        for runner in self.active:
            if job := self._job_for(runner):
                return job
        while self.waiting:
            self.active.append(runner := SearchRunner(self.waiting.popleft(), self.journal))
            self._catch_up([runner])
            if not runner.finished and (job := self._job_for(runner)):
                return job
        return self._final(*missing) if not self.out and (missing := self._missing_model()) else None

    def _missing_model(self) -> tuple[SearchPlan, Recipe] | None:
        """A best model that was deleted by hand, or lost."""
        return next((pair for pair in self._models.missing() if pair[1].final not in self.journal.failed), None)

    def _job_for(self, runner: SearchRunner) -> Job | None:
        planned = runner.planned
        for trial, keyed in runner.wanted.items():
            if keyed.training not in self.out:
                self._announce(runner, trial, keyed)
                # The one trial of mode `default` must win, so its final answers it too.
                if planned.cell.mode == "default" and keyed.recipe.final not in self.journal.failed:
                    return self._final(planned, keyed.recipe, trial)
                return self._segment(runner, trial, keyed)
        final = runner.final()
        return self._final(planned, final) if final and final.training not in self.out else None

    def _announce(self, runner: SearchRunner, trial: Trial, keyed: KeyedRecipe) -> None:
        self.journal.add(
            Underway(
                cell=runner.planned.cell,
                number=trial.number,
                training=keyed.training,
                decoding=keyed.decoding,
                params=keyed.recipe.hyperparameters | trial.params,
                until=keyed.next_stop(trial),
            )
        )

    def _final(self, planned: SearchPlan, recipe: Recipe, trial: Trial | None = None) -> Job:
        """If it is to answer a trial too, its evaluations are sent as they come, and not only at its end."""
        update = recipe.grid if trial else []
        with_best_weights = planned.checkpoint_bytes + self.plan.model_bytes[planned.cell.dataset]
        self.out[recipe.training] = RunningJob(recipe.final, _label(planned, recipe, trial), with_best_weights)
        start = max(self.checkpoint_cache.steps(recipe.final), default=0)
        return Job(recipe=recipe, final=True, evaluate=list(update), start=start, save=recipe.length > 0)

    def _segment(self, runner: SearchRunner, trial: Trial, keyed: KeyedRecipe) -> Job:
        recipe, training, stop = keyed.recipe, keyed.training, keyed.next_stop(trial)
        self.out[training] = out = RunningJob(
            training, _label(runner.planned, recipe, trial), runner.planned.checkpoint_bytes
        )
        known = self.journal.evaluations(training)
        recorded = known[-1].step if known else 0
        scored = {evaluation.step for evaluation in known if evaluation.decoding == keyed.decoding}
        # A kill can leave a checkpoint that is ahead of the journal. It must not skip an evaluation.
        unrecorded = next((step for step in recipe.evaluations(stop) if step > recorded), stop)
        start = max((step for step in self.checkpoint_cache.steps(training) if step <= unrecorded), default=0)
        return Job(
            recipe=recipe,
            evaluate=[step for step in recipe.evaluations(stop) if step >= start and step not in scored],
            recorded=recorded,
            start=start,
            save=start < stop and runner.checkpoint_pays(trial, keyed) and self._reserve(out, stop),
        )

    def _reserve(self, out: RunningJob, step: int) -> bool:
        in_use = {other.key for other in self.out.values()}
        return self.checkpoint_cache.reserve(out.key, step, out.checkpoint_bytes, in_use, self._loss_to_minimize)

    def _loss_to_minimize(self, training: str, step: int) -> float:
        journal, objective = self.journal, self.plan.spec.search.objective
        scores = [e.scores[objective] for e in journal.evaluations(training) if e.step == step and e.scores]
        return min(map(journal.loss_to_minimize, scores), default=float("inf"))

    def receive(self, job: Job, update: JobUpdate) -> bool:
        """Returns whether a checkpoint that the report asks to save has room."""
        training = job.recipe.training
        out = self.out[training]
        for warning in update.warnings:
            log.warning(warning)
        self._record(job, update)
        self.has_stepped |= update.step > job.start
        out.answered |= any(e.diverged or e.step in job.evaluate[-1:] for e in update.evaluations)
        out.added = 0 if out.answered else max(0, update.step - job.recorded)
        if update.unreadable and job.start in self.checkpoint_cache.steps(out.key):
            self.checkpoint_cache.drop(out.key, job.start)
        if update.saved:
            self._replace_checkpoint(job, out, update.step)
        if update.last:
            del self.out[training]
            self.checkpoint_cache.settle(out.key)
        self._catch_up(self.active, training, out.key)
        if update.final:
            self._models.judge(update.final.key)
        if update.halt:
            raise RaybenchError(f"the run stopped: {update.halt}. The same command resumes it.")
        self._retries.stop_if_hopeless()
        return update.asks_to_save and self._make_room(job, out, update.step)

    def _record(self, job: Job, update: JobUpdate) -> None:
        if update.final and update.outputs:
            lines = "".join(f"{output.model_dump_json()}\n" for output in update.outputs)
            write_atomically(self.journal.folder.outputs / f"{update.final.key}.jsonl", lines)
        self.journal.add(*filter(None, (update.setup, *update.evaluations, update.final, update.work)))
        self._retries.note(job, update, self.out[job.recipe.training].label)

    def _make_room(self, job: Job, out: RunningJob, step: int) -> bool:
        if step in self.checkpoint_cache.steps(out.key) or self._reserve(out, step):
            return True
        if not self._warned_of_room:
            log.warning("resources.disk has no room for a timed checkpoint, so a kill would lose more. Raise it.")
        self._warned_of_room = True
        return False

    def _replace_checkpoint(self, job: Job, out: RunningJob, step: int) -> None:
        self.checkpoint_cache.settle(out.key, step)
        if step in (held := self.checkpoint_cache.steps(out.key)):
            decodable = any(out.key in runner.decodable for runner in self.active)
            for earlier in held[: held.index(step)]:
                if earlier == out.saved or not decodable:
                    self.checkpoint_cache.drop(out.key, earlier)
            out.saved = step
            self._retries.forgive(job)

    def _catch_up(self, runners: list[SearchRunner], *touched: str) -> None:
        keys = set(touched).union(*(runner.catch_up(touched) for runner in runners))
        self.active = [runner for runner in self.active if not runner.finished]
        for key in keys - {out.key for out in self.out.values()}:
            if (steps := self.checkpoint_cache.steps(key)) and not any(
                key in runner.decodable for runner in self.active
            ):
                # Every evaluation before the latest checkpoint is recorded, so no search needs an earlier one.
                for step in steps[:-1] if any(runner.may_continue(key) for runner in self.active) else steps:
                    self.checkpoint_cache.drop(key, step)
        self._on_change(self)

    def close(self) -> None:
        """Once the experiment is finished."""
        self.checkpoint_cache.clear()
        with suppress(OSError):  # unless the user has put something there
            self.journal.folder.checkpoints.rmdir()
