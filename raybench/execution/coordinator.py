"""Turns what all the searches want into jobs, so that nothing is trained twice, and records what comes back."""

from collections import deque
from collections.abc import Callable, Sequence

from raybench.errors import RaybenchError
from raybench.execution.best import BestModels
from raybench.execution.following import Follower, Keyed
from raybench.execution.plan import Plan
from raybench.execution.shelf import Shelf
from raybench.records.folder import write_whole
from raybench.records.results import Journal
from raybench.records.rows import Underway
from raybench.search.ledger import Trial
from raybench.spec.recipe import Recipe
from raybench.training.jobs import Job, Report

# If this many trainings fail before any succeeds, the fault is not in their configurations.
HOPELESS = 3


class Coordinator:
    def __init__(self, plan: Plan, journal: Journal, on_change: Callable[["Coordinator"], None]) -> None:
        self.plan, self.journal, self._on_change = plan, journal, on_change
        self.waiting = deque(plan.searches)
        self.active: list[Follower] = []
        self.advanced: dict[str, int] = {}  # for each training that a job is out for: the steps that it has added
        self.shelf = Shelf(journal.folder.checkpoints, plan.spec.resources.disk)
        self._models = BestModels(plan, journal)
        self.has_stepped = False  # since this start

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
        if not self.advanced:
            for _, recipe in self._models.missing():  # deleted by hand, or lost in a kill
                if recipe.training not in self.journal.failures:
                    return self._final(recipe)
        return None

    def _job_for(self, follower: Follower) -> Job | None:
        for trial, keyed in follower.wanted():
            if keyed.training not in self.advanced:
                self._announce(follower, trial, keyed)
                if follower.planned.cell.mode == "default":  # its one trial must win, so the final answers it too
                    return self._final(keyed.recipe, report=keyed.recipe.grid)
                return self._segment(follower, trial, keyed)
        final = follower.final()
        return self._final(final) if final and final.training not in self.advanced else None

    def _announce(self, follower: Follower, trial: Trial, keyed: Keyed) -> None:
        self.journal.add(
            Underway(
                cell=follower.planned.cell,
                number=trial.number,
                training=keyed.training,
                decoding=keyed.decoding,
                params=keyed.recipe.hyperparameters | trial.params,
                until=trial.stops[0],
            )
        )

    def _final(self, recipe: Recipe, report: Sequence[int] = ()) -> Job:
        """Its evaluations at the steps in `report` are sent as they come, and not only at its end."""
        self.advanced[recipe.training] = 0
        save = self._models.aside(recipe.final) if recipe.length else None
        return Job(recipe=recipe, final=True, evaluate=list(report), save=save)

    def _segment(self, follower: Follower, trial: Trial, keyed: Keyed) -> Job:
        recipe, training, stop = keyed.recipe, keyed.training, trial.stops[0]
        self.advanced[training] = 0
        known = self.journal.evaluations(training)
        recorded = known[-1].step if known else 0
        scored = {evaluation.step for evaluation in known if evaluation.decoding == keyed.decoding}
        # A kill can leave a checkpoint that is ahead of the journal. It would skip evaluations.
        start = max((step for step in self.shelf.steps(training) if step <= min(stop, recorded)), default=0)
        save = None
        if start < stop and follower.checkpoint_pays(trial, keyed):
            save = self.shelf.reserve(training, stop, follower.planned.checkpoint_bytes, self.advanced, self._badness)
        return Job(
            recipe=recipe,
            evaluate=[step for step in recipe.evaluations(stop) if step >= start and step not in scored],
            recorded=recorded,
            start=start,
            resume=self.shelf.path(training, start) if start else None,
            save=save,
        )

    def _badness(self, training: str, step: int) -> float:
        journal, objective = self.journal, self.plan.spec.search.objective
        scores = [e.scores[objective] for e in journal.evaluations(training) if e.step == step and e.scores]
        return min(map(journal.badness, scores), default=float("inf"))

    def receive(self, job: Job, report: Report) -> None:
        training = job.recipe.training
        if report.final and report.outputs:
            lines = "".join(f"{output.model_dump_json()}\n" for output in report.outputs)
            write_whole(self.journal.folder.outputs / f"{report.final.key}.jsonl", lines)
        for row in (*report.evaluations, report.final, report.failure, report.work):
            if row is not None:
                self.journal.add(row)
        self.has_stepped |= report.step > 0
        self.advanced[training] = max(0, report.step - job.recorded)
        if report.last:
            del self.advanced[training]
            if job.save and not job.final:
                self.shelf.settle(training, job.evaluate[-1])
        self._catch_up(self.active, training)
        if report.final:
            self._models.judge(report.final.key)

        if report.failure and not self.journal.has_evaluations and len(self.journal.failures) >= HOPELESS:
            raise RaybenchError(f"the first {HOPELESS} trainings all failed. The last:\n{report.failure.traceback}")

    def _catch_up(self, followers: list[Follower], *touched: str) -> None:
        trainings = set(touched).union(*(follower.catch_up() for follower in followers))
        self.active = [follower for follower in self.active if not follower.finished]
        alive = set[str]().union(*(follower.trainings() for follower in self.active))
        decodable = set[str]().union(*(follower.decodable for follower in self.active))
        for training in trainings - self.advanced.keys() - decodable:
            # Every evaluation before the latest checkpoint is recorded, so no search needs an earlier one.
            steps = self.shelf.steps(training)
            for step in steps[:-1] if training in alive else steps:
                self.shelf.drop(training, step)
        self._on_change(self)
