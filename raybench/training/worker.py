"""Serves jobs, one after another, on a bench that stays warm."""

import socket
import time
import traceback
from importlib.metadata import version
from typing import Any

from raybench.errors import NewerFormat, is_disk_full
from raybench.models import registry as models
from raybench.results.rows import Evaluation, Setup, Work
from raybench.spec.recipe import Recipe
from raybench.storage.inputs import Inputs
from raybench.storage.stores import FileAccess
from raybench.training.accelerators import Accelerator
from raybench.training.checkpoint_writer import CheckpointWriter, ModelNotStored, Paused
from raybench.training.finals import FinalTrainer
from raybench.training.jobs import Job, JobUpdate
from raybench.training.model_and_data import ModelAndData
from raybench.training.trainer import Trainer
from raybench.training.update_queue import SendUpdate, UpdateQueue


class _InEvaluation(Exception):
    """Its cause arose in scoring, with the training itself in order."""


class Worker:
    def __init__(
        self,
        accelerator: Accelerator,
        inputs: Inputs,
        disk: FileAccess,
        checkpoint_every: float,
        slot: int = 0,
        node: str = "",
    ) -> None:
        self.accelerator, self._inputs, self._disk, self._checkpoint_every = accelerator, inputs, disk, checkpoint_every
        self._where: dict[str, Any] = {"slot": slot, "node": node}
        self._setup: Setup | None = None
        self._model_and_data: ModelAndData | None = None
        self._paused: Trainer | None = None  # the last segment's, in case the next continues it
        self._updates: UpdateQueue | None = None

    def unsent(self) -> JobUpdate | None:
        """The news of its job that it still holds back. Another thread may ask for this when the job hangs."""
        return self._updates.update if self._updates else None

    def serve(self, job: Job, send: SendUpdate) -> None:
        updates, started = UpdateQueue(send, job.start), time.time()
        self._updates = updates
        checkpoint_writer = CheckpointWriter(job, self._disk, self.accelerator, updates, self._checkpoint_every)
        self.accelerator.on_progress = updates.beat
        try:
            model_and_data, recipe = self._model_and_data_for(job.recipe, updates)
            self._introduce(updates)
            steps = (self._final if job.final else self._segment)(
                job, model_and_data, recipe, checkpoint_writer, updates
            )
        except (Exception, SystemExit) as error:
            updates.flush(last=True, **self._verdict_on(job, error, updates))
            if self.accelerator.workers > 1:
                raise
        else:
            times = {"started": started, "ended": time.time()}
            updates.flush(last=True, work=Work(training=job.recipe.training, **steps, **times, **self._where))
        finally:
            self.accelerator.on_progress = lambda: None

    def _verdict_on(self, job: Job, error: BaseException, updates: UpdateQueue) -> dict[str, Any]:
        if is_disk_full(error):
            return {"halt": f"a disk is full on {socket.gethostname()}. Make room, or lower resources.disk"}
        if isinstance(error, NewerFormat):
            return {"halt": str(error).removesuffix(".")}
        if isinstance(error, ModelNotStored):
            return {"lost": str(error)}
        cause = error.__cause__ if isinstance(error, _InEvaluation) else error
        assert cause is not None
        # The other workers may be waiting for this one, and a faulted device stays so. The slot must start again.
        if self.accelerator.workers > 1 or self.accelerator.may_be_faulted(cause):
            updates.flush()
            raise cause from None
        in_training = updates.update.in_training if job.final else cause is error
        text = "".join(traceback.format_exception(cause))
        return {"failure": job.failure(text, step=updates.update.step, in_training=in_training)}

    def _introduce(self, updates: UpdateQueue) -> None:
        versions = {name: version(name) for name in ("torch", "transformers")}
        if (setup := Setup(device=self.accelerator.describe(), versions=versions)) != self._setup:
            self._setup = updates.update.setup = setup

    def _model_and_data_for(self, recipe: Recipe, updates: UpdateQueue) -> tuple[ModelAndData, Recipe]:
        """Also gives the recipe with this machine's paths in it."""
        if self._model_and_data is None:
            updates.flush(preparing=True)
        recipe = self._inputs.localized(recipe)
        model_and_data = self._model_and_data
        if model_and_data is None or (model_and_data.spec, model_and_data.dataset.fingerprint) != (
            recipe.model,
            recipe.data,
        ):
            self._model_and_data = self._paused = model_and_data = None  # frees the old model's memory first
            updates.flush(preparing=True)
            self._model_and_data = model_and_data = ModelAndData(
                recipe.model, self._inputs.dataset(recipe.data), self.accelerator
            )
        return model_and_data, recipe

    def _training_for(
        self, job: Job, model_and_data: ModelAndData, recipe: Recipe, checkpoint_writer: CheckpointWriter
    ) -> Trainer:
        training, self._paused = self._paused, None
        if training and training.recipe.training == recipe.training and job.start <= training.step <= job.evaluate[0]:
            training.recipe = recipe  # the same weights, but perhaps another decoding
            return training
        del training  # frees its optimizer's state
        checkpoint_writer.resume(training := Trainer(model_and_data, recipe))
        return training

    def _segment(
        self,
        job: Job,
        model_and_data: ModelAndData,
        recipe: Recipe,
        checkpoint_writer: CheckpointWriter,
        updates: UpdateQueue,
    ) -> dict[str, Any]:
        training = self._training_for(job, model_and_data, recipe, checkpoint_writer)
        first = updates.update.step = training.step
        objective = [metric for metric in recipe.metrics if metric.name == recipe.objective]
        try:
            for step in job.evaluate:
                training.advance(step, lambda step: checkpoint_writer.after_step(training, step))
                try:
                    updates.add(evaluation := training.evaluate(objective))
                except (Exception, SystemExit) as error:
                    raise _InEvaluation from error
                if evaluation.diverged:
                    break
            else:
                if job.save:
                    checkpoint_writer.save(training, training.step)
                self._paused = training
        except Paused:
            pass
        rebuilt = max(0, min(job.recorded, training.step) - first)
        return {"rebuilt": rebuilt, "trained": training.step - first - rebuilt}

    def _final(
        self,
        job: Job,
        model_and_data: ModelAndData,
        recipe: Recipe,
        checkpoint_writer: CheckpointWriter,
        updates: UpdateQueue,
    ) -> dict[str, Any]:
        self._paused = None
        updates.set_in_training(job.is_trial_and_final)
        finalist = FinalTrainer(model_and_data, recipe)
        checkpoint_writer.resume(finalist)
        first = finalist.training.step
        if first in job.evaluate:  # a checkpoint is taken before its step's evaluation
            updates.set_in_training(False)

        def on_step(step: int) -> None:
            updates.update.step = step
            if step in job.evaluate:
                updates.set_in_training(False)
            checkpoint_writer.after_step(finalist, step)

        def on_evaluation(evaluation: Evaluation) -> None:
            if evaluation.step in job.evaluate:
                updates.add(evaluation)
                updates.set_in_training(evaluation.step < recipe.length and not evaluation.diverged)

        try:
            final, outputs = finalist.run(recipe.length, on_step, on_evaluation)
        except Paused:
            return {"final_steps": finalist.training.step - first}
        if job.save and final.test:
            settings, directions = model_and_data.with_room(recipe.generate), model_and_data.dataset.directions
            checkpoint_writer.save_model(
                lambda folder: models.save(model_and_data.model, job.recipe.model, settings, directions, folder)
            )
        signatures = {name: self._inputs.as_at_home(text) for name, text in final.signatures.items()}
        updates.update.final = final.model_copy(update={"key": job.recipe.final, "signatures": signatures})
        updates.update.outputs = outputs
        return {"final_steps": finalist.training.step - first}
