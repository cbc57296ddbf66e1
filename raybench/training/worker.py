"""Serves jobs, one after another, on a bench that stays warm."""

import socket
import time
import traceback
from importlib.metadata import version
from typing import Any

from raybench.errors import NewerFormat, is_disk_full
from raybench.models import table as models
from raybench.records.rows import Evaluation, Setup, Work
from raybench.spec.recipe import Recipe
from raybench.storage.disks import Disk
from raybench.storage.inputs import Inputs
from raybench.training.bench import Bench
from raybench.training.devices import Place
from raybench.training.finals import Finalist
from raybench.training.jobs import Job, Report
from raybench.training.keeper import Keeper, Paused, Unstored
from raybench.training.loop import Training
from raybench.training.outbox import Outbox, Send


class _InEvaluation(Exception):
    """Its cause arose in scoring, with the training itself in order."""


class Worker:
    def __init__(
        self, place: Place, inputs: Inputs, disk: Disk, checkpoint_every: float, slot: int = 0, node: str = ""
    ) -> None:
        self.place, self._inputs, self._disk, self._checkpoint_every = place, inputs, disk, checkpoint_every
        self._where: dict[str, Any] = {"slot": slot, "node": node}
        self._setup: Setup | None = None
        self._bench: Bench | None = None
        self._paused: Training | None = None  # the last segment's, in case the next continues it
        self._outbox: Outbox | None = None

    def unsent(self) -> Report | None:
        """The news of its job that it still holds back. Another thread may ask for this when the job hangs."""
        return self._outbox.report if self._outbox else None

    def serve(self, job: Job, send: Send) -> None:
        outbox, started = Outbox(send, job.start), time.time()
        self._outbox = outbox
        keeper = Keeper(job, self._disk, self.place, outbox, self._checkpoint_every)
        self.place.on_progress = outbox.beat
        try:
            bench, recipe = self._bench_for(job.recipe, outbox)
            self._introduce(outbox)
            steps = (self._final if job.final else self._segment)(job, bench, recipe, keeper, outbox)
        except (Exception, SystemExit) as error:
            outbox.flush(last=True, **self._verdict_on(job, error, outbox))
            if self.place.workers > 1:
                raise
        else:
            times = {"started": started, "ended": time.time()}
            outbox.flush(last=True, work=Work(training=job.recipe.training, **steps, **times, **self._where))
        finally:
            self.place.on_progress = lambda: None

    def _verdict_on(self, job: Job, error: BaseException, outbox: Outbox) -> dict[str, Any]:
        if is_disk_full(error):
            return {"halt": f"a disk is full on {socket.gethostname()}. Make room, or lower resources.disk"}
        if isinstance(error, NewerFormat):
            return {"halt": str(error).removesuffix(".")}
        if isinstance(error, Unstored):
            return {"lost": str(error)}
        cause = error.__cause__ if isinstance(error, _InEvaluation) else error
        assert cause is not None
        # The other workers may be waiting for this one, and a faulted device stays so. The slot must start again.
        if self.place.workers > 1 or self.place.may_be_faulted(cause):
            outbox.flush()
            raise cause from None
        in_training = outbox.report.in_training if job.final else cause is error
        text = "".join(traceback.format_exception(cause))
        return {"failure": job.failure(text, step=outbox.report.step, in_training=in_training)}

    def _introduce(self, outbox: Outbox) -> None:
        versions = {name: version(name) for name in ("torch", "transformers")}
        if (setup := Setup(device=self.place.describe(), versions=versions)) != self._setup:
            self._setup = outbox.report.setup = setup

    def _bench_for(self, recipe: Recipe, outbox: Outbox) -> tuple[Bench, Recipe]:
        """Also gives the recipe with this machine's paths in it."""
        if self._bench is None:
            outbox.flush(preparing=True)
        recipe = self._inputs.localized(recipe)
        bench = self._bench
        if bench is None or (bench.spec, bench.dataset.fingerprint) != (recipe.model, recipe.data):
            self._bench = self._paused = bench = None  # frees the old model's memory first
            outbox.flush(preparing=True)
            self._bench = bench = Bench(recipe.model, self._inputs.dataset(recipe.data), self.place)
        return bench, recipe

    def _training_for(self, job: Job, bench: Bench, recipe: Recipe, keeper: Keeper) -> Training:
        training, self._paused = self._paused, None
        if training and training.recipe.training == recipe.training and job.start <= training.step <= job.evaluate[0]:
            training.recipe = recipe  # the same weights, but perhaps another decoding
            return training
        del training  # frees its optimizer's state
        keeper.resume(training := Training(bench, recipe))
        return training

    def _segment(self, job: Job, bench: Bench, recipe: Recipe, keeper: Keeper, outbox: Outbox) -> dict[str, Any]:
        training = self._training_for(job, bench, recipe, keeper)
        first = outbox.report.step = training.step
        objective = [metric for metric in recipe.metrics if metric.name == recipe.objective]
        try:
            for step in job.evaluate:
                training.advance(step, lambda step: keeper.after_step(training, step))
                try:
                    outbox.add(evaluation := training.evaluate(objective))
                except (Exception, SystemExit) as error:
                    raise _InEvaluation from error
                if evaluation.diverged:
                    break
            else:
                if job.save:
                    keeper.save(training, training.step)
                self._paused = training
        except Paused:
            pass
        rebuilt = max(0, min(job.recorded, training.step) - first)
        return {"rebuilt": rebuilt, "trained": training.step - first - rebuilt}

    def _final(self, job: Job, bench: Bench, recipe: Recipe, keeper: Keeper, outbox: Outbox) -> dict[str, Any]:
        self._paused = None
        outbox.set_in_training(job.is_trial_and_final)
        finalist = Finalist(bench, recipe)
        keeper.resume(finalist)
        first = finalist.training.step
        if first in job.evaluate:  # a checkpoint is taken before its step's evaluation
            outbox.set_in_training(False)

        def on_step(step: int) -> None:
            outbox.report.step = step
            if step in job.evaluate:
                outbox.set_in_training(False)
            keeper.after_step(finalist, step)

        def on_evaluation(evaluation: Evaluation) -> None:
            if evaluation.step in job.evaluate:
                outbox.add(evaluation)
                outbox.set_in_training(evaluation.step < recipe.length and not evaluation.diverged)

        try:
            final, outputs = finalist.run(recipe.length, on_step, on_evaluation)
        except Paused:
            return {"final_steps": finalist.training.step - first}
        if job.save and final.test:
            settings, directions = bench.with_room(recipe.generate), bench.dataset.directions
            keeper.save_model(lambda folder: models.save(bench.model, job.recipe.model, settings, directions, folder))
        signatures = {name: self._inputs.as_at_home(text) for name, text in final.signatures.items()}
        outbox.report.final = final.model_copy(update={"key": job.recipe.final, "signatures": signatures})
        outbox.report.outputs = outputs
        return {"final_steps": finalist.training.step - first}
