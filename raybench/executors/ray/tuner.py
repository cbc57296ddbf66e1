"""Carries the pool's trials through Ray Tune: one Tune trial for each configuration that is trained.

The decisions are the engine's, since Tune's own schedulers decide in the order in which results arrive. The searcher
and the scheduler here put them into effect: they start, continue, pause, resume and stop Tune's trials.
"""

import re
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.progress_reporter import TrialProgressCallback
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from raybench.executors.ray.broker import SubmittedJob, can_continue_after
from raybench.executors.ray.pool import WorkerPool
from raybench.executors.ray.trainable import PooledTrainable
from raybench.patching import environment
from raybench.training.jobs import Job, JobUpdate

# A Tuner keeps every trial in memory. So after this many for each job that is out at once, another takes over.
TRIALS_PER_TUNER = 500
_SWEEP_EVERY_SECONDS = 1  # for paused trials that have been pruned

_TUNE_SETTINGS = {
    "TUNE_MAX_PENDING_TRIALS_PG": "4096",  # the pool's capacity is the limit
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),  # the journal resumes a run, not Tune's snapshots
    "RAY_AIR_NEW_OUTPUT": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",  # Tune imports MLflow to see whether a callback is that library's
}


def run_tuner(pool: WorkerPool, callbacks: Sequence[tune.Callback], folder: Path) -> None:
    """Runs Tune trials until the pool has no more, or this Tuner has had its share. Tune's files go into `folder`."""
    scheduler = PoolScheduler(pool)
    trainable = type("raybench", (PooledTrainable,), {"broker_name": pool.name})
    # A trial's actor holds no CPU, and stays on this node, which is the one that a run can't outlive anyway.
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    resources = tune.PlacementGroupFactory([{"memory": 1}], bundle_label_selector=[here])
    tuner_arguments: dict[str, Any] = {
        "tune_config": tune.TuneConfig(
            search_alg=_PoolSearcher(scheduler),
            scheduler=scheduler,
            num_samples=sys.maxsize,
            reuse_actors=True,
            trial_name_creator=lambda trial: scheduler.name_of_suggested(),
            trial_dirname_creator=lambda trial: f"{trial}_{trial.trial_id}",
        ),
        "run_config": tune.RunConfig(
            name=folder.name,
            storage_path=str(folder.parent),
            callbacks=[*callbacks, _QuietProgress()],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    }
    try:
        with environment(_TUNE_SETTINGS):
            tune.Tuner(tune.with_resources(trainable, resources), **tuner_arguments).fit()
    except Exception:
        if scheduler.error is None:
            raise
    if scheduler.error:  # Tune would wrap it in its own, and bury the message
        raise scheduler.error
    if scheduler.staging_folder:
        shutil.rmtree(scheduler.staging_folder, ignore_errors=True)


class _QuietProgress(TrialProgressCallback):
    """Replaces Tune's own, which at any verbosity prints a line for a trial that ends before it has a result."""

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        pass


@dataclass(eq=False)
class _OpenTrial:
    """A Tune trial that has not ended.

    It is `busy` while its job runs, and `reporting` until Tune has that job's last result. Then it is `idle`, and keeps
    its actor, which takes seconds to start anew. It is `paused` once another trial has needed the actor.
    """

    job: Job  # its latest
    state: Literal["busy", "reporting", "idle", "paused"] = "busy"
    jobs_out: int = 1  # the jobs whose last result Tune has yet to see
    trial: Any = None  # Tune's


def _key_of(job: Job) -> tuple[str, str]:
    return job.recipe.training, job.recipe.decoding


class PoolScheduler(FIFOScheduler):
    """Tune calls `suggest` and `choose_trial_to_run` at each turn of its loop. They also take in the pool's updates."""

    def __init__(self, pool: WorkerPool) -> None:
        super().__init__()
        self.error: Exception | None = None
        self.staging_folder: Path | None = None  # Tune's, in Ray's session folder
        self._pool = pool
        self._open: dict[str, _OpenTrial] = {}  # by Tune's trial id
        self._with_actor: dict[str, _OpenTrial] = {}  # those that aren't paused
        self._resumable: dict[tuple[str, str], str] = {}  # the ids of those that can carry a training's next job
        self._suggested: _OpenTrial | None = None  # in this turn of Tune's loop
        self._trials_left = TRIALS_PER_TUNER * pool.capacity
        self._swept_at = time.monotonic()
        pool.on_job_end = self._on_job_end

    @property
    def _winding_down(self) -> bool:
        return self._pool.finished or self._trials_left <= 0

    def name_of_suggested(self) -> str:
        assert self._suggested and self._suggested.job.trial
        return re.sub(r"[^\w.+-]", "_", self._suggested.job.trial.id)

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        """Returns the config of a new trial for the next job, unless an open trial is to carry that job."""
        if self._suggested:
            return None
        self._process_updates()
        if self._winding_down:
            return Searcher.FINISHED
        job = self._job_to_start()
        if job is None or _key_of(job) in self._resumable:
            return None
        assert job.trial is not None
        self._suggested = self._open[trial_id] = self._with_actor[trial_id] = _OpenTrial(job)
        self._resumable[_key_of(job)] = trial_id
        self._trials_left -= 1
        self._pool.submit(self._pool.for_tune.popleft(), trial_id)
        return job.trial.config

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        self._open[trial.trial_id].trial = trial
        self.staging_folder = Path(trial.local_experiment_path)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """Returns the trial that was just suggested, or one to resume. An idle trial gives its actor to it."""
        chosen = self._suggested
        self._suggested = None
        if chosen is None:
            self._process_updates()
            self._stop_ended_trials(tune_controller)
            chosen = self._resume_one(tune_controller)
        elif self._idle():
            self._release_actor(self._idle()[0], tune_controller)
        return chosen.trial if chosen else None

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        """Continues a trial within its job, or straight into its next one. Otherwise it is left idle."""
        if not result.get("end_of_segment"):
            return self.CONTINUE
        current = self._open[trial.trial_id]
        current.jobs_out -= 1
        while current.state == "busy" and not current.jobs_out and self.error is None:
            self._guarded(lambda: self._pool.process_updates(timeout=1))  # the driver's copy is just behind Tune's
        if current.jobs_out:
            return self.CONTINUE
        current.state = "idle"
        return self.NOOP

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> None:
        self._forget(trial.trial_id)

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        self._forget(trial.trial_id)

    def on_trial_remove(self, tune_controller: Any, trial: Trial) -> None:
        self._forget(trial.trial_id)

    def _forget(self, trial_id: str) -> None:
        ended = self._open.pop(trial_id, None)
        self._with_actor.pop(trial_id, None)
        if ended and self._resumable.get(_key_of(ended.job)) == trial_id:
            del self._resumable[_key_of(ended.job)]
        self._pool.broker.forget_tune_trial.remote(trial_id)

    def _on_job_end(self, submitted: SubmittedJob, update: JobUpdate) -> None:
        carrier = self._open.get(submitted.tune_trial or "")
        if carrier:
            carrier.state = "reporting"
            if not can_continue_after(update):
                del self._resumable[_key_of(carrier.job)]

    def _process_updates(self) -> None:
        self._guarded(self._pool.process_updates)
        if self.error:
            raise self.error

    def _guarded(self, process: Callable[[], None]) -> None:
        """Takes in updates, and keeps any error: in some of its calls, Tune would blame that on a trial."""
        if self.error:
            return
        try:
            process()
            self._continue_reporting_trials()
        except Exception as error:
            self.error = error
            self._pool.close()

    def _continue_reporting_trials(self) -> None:
        """Gives a trial its next job before Tune has asked what is to become of it, so that it needs no pause."""
        for job in list(self._pool.for_tune):
            trial_id = self._resumable.get(_key_of(job), "")
            if trial_id and self._open[trial_id].state == "reporting" and self._trials_left > 0:
                self._assign(job, trial_id)

    def _assign(self, job: Job, trial_id: str) -> _OpenTrial:
        carrier = self._with_actor[trial_id] = self._open[trial_id]
        carrier.job = job
        carrier.state = "busy"
        carrier.jobs_out += 1
        self._pool.for_tune.remove(job)
        self._pool.submit(job, trial_id)
        return carrier

    def _idle(self) -> list[_OpenTrial]:
        return [one for one in self._with_actor.values() if one.state == "idle"]

    def _job_to_start(self) -> Job | None:
        """Returns the next job, unless an actor is about to come free for it."""
        states = {one.state for one in self._with_actor.values()}
        if self._winding_down or not self._pool.for_tune or ("reporting" in states and "idle" not in states):
            return None
        return self._pool.for_tune[0]

    def _resume_one(self, tune_controller: Any) -> _OpenTrial | None:
        job = self._job_to_start()
        if job is None or _key_of(job) not in self._resumable:
            return None
        trial_id = self._resumable[_key_of(job)]
        if self._open[trial_id].state == "idle":
            self._release_actor(self._open[trial_id], tune_controller)
        elif self._idle():
            self._release_actor(self._idle()[0], tune_controller)
        return self._assign(job, trial_id) if trial_id in self._open else None

    def _release_actor(self, idle: _OpenTrial, tune_controller: Any) -> None:
        if self._pool.source.has_open_trial(idle.job.recipe.training):
            tune_controller.pause_trial(idle.trial, should_checkpoint=False)
            idle.state = "paused"
            del self._with_actor[idle.trial.trial_id]
        else:
            tune_controller.stop_trial(idle.trial)

    def _stop_ended_trials(self, tune_controller: Any) -> None:
        """Stops the paused trials that have been pruned since, and at the end all that are at rest."""
        if self._winding_down:
            ended = [one for one in self._open.values() if one.state in ("idle", "paused")]
        elif time.monotonic() - self._swept_at > _SWEEP_EVERY_SECONDS:
            self._swept_at = time.monotonic()
            paused = [one for one in self._open.values() if one.state == "paused"]
            ended = [one for one in paused if not self._pool.source.has_open_trial(one.job.recipe.training)]
        else:
            return
        for one in ended:
            tune_controller.stop_trial(one.trial)

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its scheduler and its searcher for snapshots that are never read


class _PoolSearcher(Searcher):
    def __init__(self, scheduler: PoolScheduler) -> None:
        super().__init__()
        self._scheduler = scheduler

    def suggest(self, trial_id: str) -> Any:
        return self._scheduler.suggest(trial_id)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()
