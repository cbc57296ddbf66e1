"""Runs jobs one after another, and keeps the model and its tokenized data loaded between them."""

import socket
import statistics
import time
import traceback
from bdb import BdbQuit
from collections import deque
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

from raybench.errors import NewerFormat, is_disk_full
from raybench.models import registry as models
from raybench.results.rows import Evaluation, Final, Prediction, Setup, Work
from raybench.spec.recipe import Recipe
from raybench.storage.inputs import Inputs
from raybench.storage.stores import FileAccess
from raybench.training.accelerators import Accelerator
from raybench.training.checkpoint_writer import CheckpointWriter, ModelNotStored, Paused
from raybench.training.finals import FinalTrainer
from raybench.training.jobs import Crowded, Job, JobUpdate, SendUpdate, UpdateBuffer
from raybench.training.model_and_data import ModelAndData
from raybench.training.trainer import Trainer

_NEGLIGIBLE_SECONDS = 0.25  # for keeping one evaluation's weights


class _EvaluationError(Exception):
    """Its cause arose in scoring, so the training itself is in order."""


@cache
def _library_versions() -> dict[str, str]:
    """Reading them from the disk takes longer than a short job does."""
    return {name: version(name) for name in ("torch", "transformers")}


class Worker:
    """One process of a slot. Both executors use it, and it knows of neither."""

    def __init__(
        self,
        accelerator: Accelerator,
        inputs: Inputs,
        checkpoints: FileAccess,
        checkpoint_every: float,
        slot: int = 0,
        node: str = "",
        is_crowded: Callable[[], bool] = lambda: False,
    ) -> None:
        """Once `is_crowded` says that memory has run out on a shared card, it gives every job back."""
        self.accelerator = accelerator
        self._inputs = inputs
        self._checkpoints = checkpoints
        self._checkpoint_every = checkpoint_every  # seconds
        self._slot = slot
        self._node = node
        self._is_crowded = is_crowded
        self._sent_setup: Setup | None = None
        self._loaded: ModelAndData | None = None
        self._last_trainer: Trainer | None = None  # the last segment's, in case the next continues it
        self._updates: UpdateBuffer | None = None
        self._writer: CheckpointWriter | None = None
        self._seconds_to_keep: deque[float] = deque(maxlen=9)  # that keeping the loaded model's weights has cost

    def unsent_update(self) -> JobUpdate | None:
        """Returns what it has not yet sent of its job. Another thread may ask for this when the job hangs."""
        return self._updates.pending if self._updates and not self._is_crowded() else None

    def let_write_end(self) -> None:
        """Waits for the checkpoint that is being written. Another thread may call this before it ends the process."""
        if self._writer:
            self._writer.let_write_end()

    def run(self, job: Job, send: SendUpdate) -> None:
        """Runs a job, and sends its updates. It raises only if this process can't go on to another job."""
        try:
            self._run(job, send)
        except Crowded:
            self._updates = None
            send(JobUpdate(last=True, crowded=True))

    def _run(self, job: Job, send: SendUpdate) -> None:
        started = time.time()
        self._updates = updates = UpdateBuffer(send, job.start, self._is_crowded)
        self._writer = writer = CheckpointWriter(
            job, self._checkpoints, self.accelerator, updates, self._checkpoint_every, self._seconds_to_keep
        )
        self.accelerator.on_progress = updates.heartbeat
        try:
            loaded, recipe = self._load(job.recipe, updates)
            self._add_setup(updates)
            train = self._train_final if job.final else self._train_segment
            steps = train(job, loaded, recipe, writer, updates)
            writer.finish()
        except BdbQuit:
            raise
        except (Exception, SystemExit) as error:
            writer.let_write_end()
            updates.flush(last=True, **self._ending_for(job, error, updates))
            if self.accelerator.workers > 1:
                raise
        else:
            where_and_when = {"slot": self._slot, "node": self._node, "started": started, "ended": time.time()}
            updates.flush(last=True, work=Work(training=job.recipe.training, **steps, **where_and_when))
        finally:
            self.accelerator.on_progress = lambda: None
            writer.let_write_end()

    def _load(self, recipe: Recipe, updates: UpdateBuffer) -> tuple[ModelAndData, Recipe]:
        """Returns the recipe's model and data, and the recipe with this machine's paths in it."""
        if self._loaded is None:
            updates.flush(loading=True)  # its files may have to be fetched
        recipe = self._inputs.localized(recipe)
        if self._loaded and self._loaded.spec != recipe.model:
            self._last_trainer = None  # its weights are about to go
        if not (self._loaded and self._loaded.data == recipe.data and self._loaded.switch_to(recipe.model)):
            self._loaded = self._last_trainer = None  # frees the old model's memory first
            self._seconds_to_keep.clear()
            updates.flush(loading=True)
            self._loaded = ModelAndData(recipe.model, self._inputs.dataset(recipe.data), self.accelerator)
        return self._loaded, recipe

    def _add_setup(self, updates: UpdateBuffer) -> None:
        setup = Setup(device=self.accelerator.describe(), versions=_library_versions())
        if setup != self._sent_setup:
            self._sent_setup = updates.pending.setup = setup

    def _train_segment(
        self, job: Job, loaded: ModelAndData, recipe: Recipe, writer: CheckpointWriter, updates: UpdateBuffer
    ) -> dict[str, Any]:
        """Trains up to each step of `job.evaluate`, and scores the objective there. Returns the steps that it took."""
        trainer = self._trainer_for(job, loaded, recipe, writer)
        first_step = updates.pending.step = trainer.step
        objective = [metric for metric in recipe.metrics if metric.name == recipe.objective]
        try:
            for step in job.evaluate:
                trainer.train(step, lambda step: writer.after_step(trainer, step))
                if job.save and step == job.evaluate[-1]:
                    writer.save(trainer, step)  # it is written during the evaluation, which changes none of it
                try:
                    evaluation = trainer.evaluate(objective)
                except BdbQuit:
                    raise
                except (Exception, SystemExit) as error:
                    raise _EvaluationError from error
                if step in job.keep_weights and not evaluation.diverged:
                    self._keep_weights(job, trainer, writer, evaluation)
                updates.pending.evaluations.append(evaluation)
                if evaluation.diverged:
                    break
            else:
                self._last_trainer = trainer
        except Paused:
            pass
        rebuilt = max(0, min(job.recorded, trainer.step) - first_step)
        return {"rebuilt": rebuilt, "trained": trainer.step - first_step - rebuilt}

    def _keep_weights(self, job: Job, trainer: Trainer, writer: CheckpointWriter, evaluation: Evaluation) -> None:
        """Keeps them unless that takes longer than it is likely to save, as with a fast device and slow storage."""
        likely_saving = max(job.odds_of_winning * evaluation.train_seconds, _NEGLIGIBLE_SECONDS)
        costs = self._seconds_to_keep
        is_too_slow = len(costs) >= 2 and statistics.median_low(costs) > likely_saving
        if not self.accelerator.broadcast(is_too_slow):
            writer.keep_weights(trainer.evaluated_state, evaluation.step)

    def _trainer_for(self, job: Job, loaded: ModelAndData, recipe: Recipe, writer: CheckpointWriter) -> Trainer:
        """Returns the last segment's trainer if the job continues it, and otherwise one from the job's checkpoint."""
        last = self._last_trainer
        self._last_trainer = None
        if last and last.recipe.training == recipe.training and job.start <= last.step <= job.evaluate[0]:
            last.recipe = recipe  # the same weights, but perhaps another decoding
            return last
        del last  # frees its optimizer's state
        trainer = Trainer(loaded, recipe)
        writer.resume(trainer)
        return trainer

    def _train_final(
        self, job: Job, loaded: ModelAndData, recipe: Recipe, writer: CheckpointWriter, updates: UpdateBuffer
    ) -> dict[str, Any]:
        """Scores the curve with every metric, tests the best step, and stores the model. Returns the steps taken."""
        self._last_trainer = None
        scored = FinalTrainer(loaded, recipe).run_from_weights(writer.kept_weights) if job.from_weights else None
        if scored:
            self._end_final(job, loaded, recipe, writer, updates, *scored)
            return {}

        updates.set_in_training(job.is_trial_and_final)
        final_trainer = FinalTrainer(loaded, recipe)
        writer.resume(final_trainer)
        first_step = final_trainer.trainer.step
        if first_step in job.evaluate:  # a checkpoint is taken before its step's evaluation
            updates.set_in_training(False)

        def on_step(step: int) -> None:
            updates.pending.step = step
            if step in job.evaluate:
                updates.set_in_training(False)
            writer.after_step(final_trainer, step)

        def on_evaluation(evaluation: Evaluation) -> None:
            if evaluation.step in job.evaluate:
                updates.pending.evaluations.append(evaluation)
                updates.set_in_training(evaluation.step < recipe.length and not evaluation.diverged)

        try:
            final, outputs = final_trainer.run(recipe.length, on_step, on_evaluation)
        except Paused:
            pass
        else:
            self._end_final(job, loaded, recipe, writer, updates, final, outputs)
        return {"final_steps": final_trainer.trainer.step - first_step}

    def _end_final(
        self,
        job: Job,
        loaded: ModelAndData,
        recipe: Recipe,
        writer: CheckpointWriter,
        updates: UpdateBuffer,
        final: Final,
        outputs: list[Prediction],
    ) -> None:
        if job.save and final.test:
            settings = loaded.with_output_limit(recipe.generate)
            directions = loaded.dataset.directions
            writer.save_model(lambda folder: models.save(loaded.model, job.recipe.model, settings, directions, folder))
        signatures = {name: self._inputs.as_at_home(text) for name, text in final.signatures.items()}
        updates.pending.final = final.model_copy(update={"key": job.recipe.final, "signatures": signatures})
        updates.pending.outputs = outputs

    def _ending_for(self, job: Job, error: BaseException, updates: UpdateBuffer) -> dict[str, Any]:
        """Returns the fields of the last update of a job that raised: whether it failed, was lost, or halts the run."""
        if is_disk_full(error):
            return {"halt": f"a disk is full on {socket.gethostname()}. Make room, or lower resources.disk"}
        if isinstance(error, NewerFormat):
            return {"halt": str(error).removesuffix(".")}
        if isinstance(error, ModelNotStored):
            return {"lost": str(error)}
        cause = error.__cause__ if isinstance(error, _EvaluationError) else error
        assert cause is not None
        # The other ranks may be waiting for this one, and a faulted device stays so. The slot must start again.
        if self.accelerator.workers > 1 or self.accelerator.may_be_faulted(cause):
            updates.flush()
            raise cause from None
        in_training = updates.pending.in_training if job.final else cause is error
        text = "".join(traceback.format_exception(cause))
        return {"failure": job.failure(text, step=updates.pending.step, in_training=in_training)}
