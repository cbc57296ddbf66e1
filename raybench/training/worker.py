"""Serves jobs, one after another, on a bench that stays warm."""

import time
import traceback
from collections.abc import Callable

from raybench.corpora.dataset import Dataset
from raybench.models import table as models
from raybench.records.rows import Evaluation, Failure, Work
from raybench.spec.recipe import Recipe
from raybench.training.bench import Bench
from raybench.training.devices import Place
from raybench.training.finals import run_final
from raybench.training.jobs import Job, Report
from raybench.training.loop import Training

REPORT_EVERY_SECONDS = 2.0


class Outbox:
    """Holds news back for a moment, so that a fast trial sends few messages."""

    def __init__(self, send: Callable[[Report], None]) -> None:
        self._send = send
        self._sent_at = time.monotonic()
        self.report = Report()

    def add(self, evaluation: Evaluation) -> None:
        self.report.evaluations.append(evaluation)

    def on_step(self, step: int) -> None:
        self.report.step = step
        if time.monotonic() - self._sent_at > REPORT_EVERY_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._send(self.report)
        self._sent_at = time.monotonic()
        self.report = Report(step=self.report.step)


class Worker:
    def __init__(self, place: Place, fetch: Callable[[str], Dataset], slot: int = 0) -> None:
        self.place, self.slot = place, slot
        self._fetch = fetch  # a dataset by its fingerprint
        self._bench: Bench | None = None
        self._paused: Training | None = None  # the last segment's, in case the next continues it

    def serve(self, job: Job, send: Callable[[Report], None]) -> None:
        outbox, started = Outbox(send), time.time()
        try:
            steps = self._final(job, outbox) if job.final else self._segment(job, outbox)
            outbox.report.work = Work(
                training=job.recipe.training, slot=self.slot, started=started, ended=time.time(), **steps
            )
        except Exception:
            if self.place.workers > 1:
                raise  # the others may be waiting for this worker, so the whole slot must start again
            outbox.report.failure = Failure(training=job.recipe.training, traceback=traceback.format_exc())
        outbox.flush()

    def _bench_for(self, recipe: Recipe) -> Bench:
        bench = self._bench
        if bench is None or (bench.spec, bench.dataset.fingerprint) != (recipe.model, recipe.data):
            self._bench = bench = None  # frees the old model's memory first
            self._bench = bench = Bench(recipe.model, self._fetch(recipe.data), self.place)
        return bench

    def _training_for(self, job: Job) -> Training:
        training, self._paused = self._paused, None
        if training and training.recipe.training == job.recipe.training and training.step == job.start:
            training.recipe = job.recipe  # the same weights, but perhaps another decoding
            return training
        del training  # frees its optimizer's state
        training = Training(self._bench_for(job.recipe), job.recipe)
        if job.resume:
            training.resume(job.resume)
        return training

    def _segment(self, job: Job, outbox: Outbox) -> dict[str, int]:
        training = self._training_for(job)
        first = training.step
        objective = [metric for metric in job.recipe.metrics if metric.name == job.recipe.objective]
        for step in job.evaluate:
            training.advance(step, outbox.on_step)
            outbox.add(evaluation := training.evaluate(objective))
            if evaluation.diverged:
                break
        else:
            if job.save:
                training.save(job.save)
            self._paused = training
        rebuilt = max(0, min(job.recorded, training.step) - first)
        return {"rebuilt": rebuilt, "trained": training.step - first - rebuilt}

    def _final(self, job: Job, outbox: Outbox) -> dict[str, int]:
        self._paused = None
        recipe, bench = job.recipe, self._bench_for(job.recipe)

        def on_evaluation(evaluation: Evaluation) -> None:
            if evaluation.step in job.evaluate:
                outbox.add(evaluation)

        final, outputs = run_final(bench, recipe, on_step=outbox.on_step, on_evaluation=on_evaluation)
        if job.save and final.test and self.place.rank == 0:
            models.save(bench.model, recipe.model, bench.with_room(recipe.generate), bench.dataset.directions, job.save)
        outbox.report.final, outbox.report.outputs = final, outputs
        return {"final": final.curve[-1].step}
