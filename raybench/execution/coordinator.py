"""Turns what all the searches want into jobs, so that nothing is trained twice, and records what comes back."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from raybench.errors import RaybenchError
from raybench.execution.best import BestModels
from raybench.execution.following import Follower, Keyed
from raybench.execution.mishaps import Mishaps
from raybench.execution.plan import Plan, Planned
from raybench.execution.shelf import Shelf
from raybench.records.folder import write_whole
from raybench.records.results import Journal
from raybench.records.rows import Underway
from raybench.search.ledger import Trial
from raybench.spec.recipe import Recipe
from raybench.storage.disks import Directory, Store
from raybench.training.jobs import Job, Report

log = logging.getLogger(__name__)


@dataclass
class Out:
    """What is known of a job that has not come back."""

    key: str
    label: str  # names it in a warning
    checkpoint_bytes: int
    added: int = 0  # new steps that no search has counted yet
    answered: bool = False  # its last evaluation is in, and a search counts its steps
    saved: int | None = None  # the step of its latest timed checkpoint


def _label(planned: Planned, recipe: Recipe, trial: Trial | None) -> str:
    """A trial's id holds its optimizer, except in a joint search."""
    if trial is None:
        label = f"The winner of {planned.cell}" if planned.strategy else f"The baseline {planned.cell}"
    else:
        label = f"Trial {planned.cell}/{trial.number}"
    if not planned.choices:
        return label
    names = [name for name, choice in planned.choices.items() if choice.optimizer == recipe.optimizer]
    return f"{label} (optimizer {names[0]})"


class Coordinator:
    def __init__(
        self, plan: Plan, journal: Journal, on_change: Callable[["Coordinator"], None], store: Store | None = None
    ) -> None:
        """`store` is where workers keep checkpoints: by default, in the results folder."""
        self.plan, self.journal, self._on_change = plan, journal, on_change
        self.shelf = Shelf(store or Directory(journal.folder.checkpoints), plan.spec.resources.disk)
        self._models = BestModels(plan, journal, self.shelf.store)
        self._mishaps = Mishaps(journal)
        self.out: dict[str, Out] = {}  # by training
        self.has_stepped = False  # since this start
        self._warned_of_room = False

        # All that was under way is taken up at once, or one search would drop the checkpoints that another is at.
        self.waiting = deque(planned for planned in plan.searches if planned.cell not in journal.begun)
        self.active = [Follower(planned, journal) for planned in plan.searches if planned.cell in journal.begun]
        self._catch_up(self.active, *self.shelf.keys)
        self.shelf.trim(self._badness)
        for final in self.shelf.models:
            self._models.judge(final)

    @property
    def finished(self) -> bool:
        return not (self.waiting or self.active or self.out or self._missing_model())

    def next_job(self) -> Job | None:
        """Earlier searches are served first. Another starts only when those under way can't fill the slots."""
        for follower in self.active:
            if job := self._job_for(follower):
                return job
        while self.waiting:
            self.active.append(follower := Follower(self.waiting.popleft(), self.journal))
            self._catch_up([follower])
            if not follower.finished and (job := self._job_for(follower)):
                return job
        return self._final(*missing) if not self.out and (missing := self._missing_model()) else None

    def _missing_model(self) -> tuple[Planned, Recipe] | None:
        """A best model that was deleted by hand, or lost."""
        return next((pair for pair in self._models.missing() if pair[1].final not in self.journal.failed), None)

    def _job_for(self, follower: Follower) -> Job | None:
        planned = follower.planned
        for trial, keyed in follower.wanted.items():
            if keyed.training not in self.out:
                self._announce(follower, trial, keyed)
                # The one trial of mode `default` must win, so its final answers it too.
                if planned.cell.mode == "default" and keyed.recipe.final not in self.journal.failed:
                    return self._final(planned, keyed.recipe, trial)
                return self._segment(follower, trial, keyed)
        final = follower.final()
        return self._final(planned, final) if final and final.training not in self.out else None

    def _announce(self, follower: Follower, trial: Trial, keyed: Keyed) -> None:
        self.journal.add(
            Underway(
                cell=follower.planned.cell,
                number=trial.number,
                training=keyed.training,
                decoding=keyed.decoding,
                params=keyed.recipe.hyperparameters | trial.params,
                until=keyed.next_stop(trial),
            )
        )

    def _final(self, planned: Planned, recipe: Recipe, trial: Trial | None = None) -> Job:
        """If it is to answer a trial too, its evaluations are sent as they come, and not only at its end."""
        report = recipe.grid if trial else []
        with_best_weights = planned.checkpoint_bytes + self.plan.model_bytes[planned.cell.dataset]
        self.out[recipe.training] = Out(recipe.final, _label(planned, recipe, trial), with_best_weights)
        start = max(self.shelf.steps(recipe.final), default=0)
        return Job(recipe=recipe, final=True, evaluate=list(report), start=start, save=recipe.length > 0)

    def _segment(self, follower: Follower, trial: Trial, keyed: Keyed) -> Job:
        recipe, training, stop = keyed.recipe, keyed.training, keyed.next_stop(trial)
        self.out[training] = out = Out(
            training, _label(follower.planned, recipe, trial), follower.planned.checkpoint_bytes
        )
        known = self.journal.evaluations(training)
        recorded = known[-1].step if known else 0
        scored = {evaluation.step for evaluation in known if evaluation.decoding == keyed.decoding}
        # A kill can leave a checkpoint that is ahead of the journal. It must not skip an evaluation.
        unrecorded = next((step for step in recipe.evaluations(stop) if step > recorded), stop)
        start = max((step for step in self.shelf.steps(training) if step <= unrecorded), default=0)
        return Job(
            recipe=recipe,
            evaluate=[step for step in recipe.evaluations(stop) if step >= start and step not in scored],
            recorded=recorded,
            start=start,
            save=start < stop and follower.checkpoint_pays(trial, keyed) and self._reserve(out, stop),
        )

    def _reserve(self, out: Out, step: int) -> bool:
        in_use = {other.key for other in self.out.values()}
        return self.shelf.reserve(out.key, step, out.checkpoint_bytes, in_use, self._badness)

    def _badness(self, training: str, step: int) -> float:
        journal, objective = self.journal, self.plan.spec.search.objective
        scores = [e.scores[objective] for e in journal.evaluations(training) if e.step == step and e.scores]
        return min(map(journal.badness, scores), default=float("inf"))

    def receive(self, job: Job, report: Report) -> bool:
        """Returns whether a checkpoint that the report asks to save has room."""
        training = job.recipe.training
        out = self.out[training]
        for warning in report.warnings:
            log.warning(warning)
        self._record(job, report)
        self.has_stepped |= report.step > job.start
        out.answered |= any(e.diverged or e.step in job.evaluate[-1:] for e in report.evaluations)
        out.added = 0 if out.answered else max(0, report.step - job.recorded)
        if report.unreadable and job.start in self.shelf.steps(out.key):
            self.shelf.drop(out.key, job.start)
        if report.saved:
            self._replace_checkpoint(job, out, report.step)
        if report.last:
            del self.out[training]
            self.shelf.settle(out.key)
        self._catch_up(self.active, training, out.key)
        if report.final:
            self._models.judge(report.final.key)
        if report.halt:
            raise RaybenchError(f"the run stopped: {report.halt}. The same command resumes it.")
        self._mishaps.stop_if_hopeless()
        return report.asks_to_save and self._make_room(job, out, report.step)

    def _record(self, job: Job, report: Report) -> None:
        if report.final and report.outputs:
            lines = "".join(f"{output.model_dump_json()}\n" for output in report.outputs)
            write_whole(self.journal.folder.outputs / f"{report.final.key}.jsonl", lines)
        self.journal.add(*filter(None, (report.setup, *report.evaluations, report.final, report.work)))
        self._mishaps.note(job, report, self.out[job.recipe.training].label)

    def _make_room(self, job: Job, out: Out, step: int) -> bool:
        if step in self.shelf.steps(out.key) or self._reserve(out, step):
            return True
        if not self._warned_of_room:
            log.warning("resources.disk has no room for a timed checkpoint, so a kill would lose more. Raise it.")
        self._warned_of_room = True
        return False

    def _replace_checkpoint(self, job: Job, out: Out, step: int) -> None:
        self.shelf.settle(out.key, step)
        if step in (held := self.shelf.steps(out.key)):
            decodable = any(out.key in follower.decodable for follower in self.active)
            for earlier in held[: held.index(step)]:
                if earlier == out.saved or not decodable:
                    self.shelf.drop(out.key, earlier)
            out.saved = step
            self._mishaps.forgive(job)

    def _catch_up(self, followers: list[Follower], *touched: str) -> None:
        keys = set(touched).union(*(follower.catch_up(touched) for follower in followers))
        self.active = [follower for follower in self.active if not follower.finished]
        for key in keys - {out.key for out in self.out.values()}:
            if (steps := self.shelf.steps(key)) and not any(key in follower.decodable for follower in self.active):
                # Every evaluation before the latest checkpoint is recorded, so no search needs an earlier one.
                for step in steps[:-1] if any(follower.may_continue(key) for follower in self.active) else steps:
                    self.shelf.drop(key, step)
        self._on_change(self)

    def close(self) -> None:
        """Once the experiment is finished."""
        self.shelf.clear()
        with suppress(OSError):  # unless the user has put something there
            self.journal.folder.checkpoints.rmdir()
