"""One Ray Tune run for a whole experiment. Each Tune trial is one job, and a thin, reused actor."""

import itertools
import os
import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import ray
from ray import tune
from ray.tune.progress_reporter import TrialProgressCallback
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from raybench.errors import RaybenchError, reason_in
from raybench.patching import environment
from raybench.training.jobs import Job, JobUpdate

if TYPE_CHECKING:
    from raybench.executors.ray.pool import Pool

_SETTINGS = {
    "TUNE_MAX_PENDING_TRIALS_PG": "4096",  # the dispatcher keeps to the pool's lanes
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),  # the journal resumes a run, not Tune's snapshots
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_TUNE_CALLBACKS": f"{__name__}._Silent",  # given in RunConfig, it would make Tune import MLflow, with telemetry
}


class Source(Protocol):
    def next_job(self) -> Job | None:
        """None if nothing can start until a job that is out comes back, or if there is no more work."""

    def receive(self, job: Job, update: JobUpdate) -> bool:
        """Whether a checkpoint that the report asks to save has room."""


def tune_until_done(source: Source, first: Job, pool: "Pool", scratch: Path, must_pause: Callable[[], bool]) -> None:
    """Keeps the pool's lanes full of the source's jobs. Once `must_pause`, those that are out save and come back."""
    searcher = _Dispatcher(source, first, pool, must_pause)
    # A trial holds no CPU, and stays on this node, which is the one that a run can't outlive anyway.
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    with environment(_SETTINGS), searcher.raising_its_error():
        tune.Tuner(
            tune.with_resources(Errand, tune.PlacementGroupFactory([{"memory": 1}], bundle_label_selector=[here])),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=_Forgetful(),
                num_samples=sys.maxsize,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: str(trial.config["ticket"]),
            ),
            run_config=tune.RunConfig(
                name=pool.name,
                storage_path=str(scratch),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()


class Errand(tune.Trainable):
    """Hands its job to the pool, and relays the reports. With no job, it stands by until it is dismissed."""

    def setup(self, config: dict[str, Any]) -> None:
        os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # a trial's folder goes with it, and this actor stays
        os.chdir("/")
        self._broker: Any = ray.get_actor(config["broker"])
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._ticket = new_config["ticket"]
        self._unsent = Job.model_validate_json(new_config["job"]) if new_config["job"] else None
        return True

    def step(self) -> dict[str, Any]:
        job, self._unsent = self._unsent, None
        reports = ray.get(self._broker.news.remote(self._ticket, job))
        return {
            "reports": [update.model_dump_json() for update in reports],
            "done": not reports or reports[-1].last,
        }


class _Forgetful(FIFOScheduler):
    """Tune keeps every trial that has ended, in memory and as a folder, and walks through them all at each step."""

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        controller = tune_controller._tune_controller
        for ended in controller._stopped_trials:
            controller._trials.remove(ended)
            controller._trials_to_cache.discard(ended)
            controller._trial_metadata.pop(ended.trial_id, None)
            for folder in (ended.path, ended.local_path, ended.storage.trial_working_directory):
                shutil.rmtree(folder, ignore_errors=True)
        controller._stopped_trials.clear()


class _Silent(TrialProgressCallback):
    """Takes the place of Tune's own, which holds on to every trial even when it prints nothing."""

    def _ignore(self, *args: Any, **info: Any) -> None:
        pass

    on_trial_result = on_trial_error = on_trial_complete = _ignore


class _Dispatcher(Searcher):
    """Interleaves all the searches.

    Tune ends an actor that has no trial, and a new one takes seconds to start. So a lane with no job is given
    a trial that stands by. After an error nothing more is issued, and `fit` winds down.
    """

    def __init__(self, source: Source, first: Job, pool: "Pool", must_pause: Callable[[], bool]) -> None:
        super().__init__()
        self._source, self._pool, self._must_pause = source, pool, must_pause
        self._ready = deque([first])
        self._numbers = itertools.count()
        self._tickets: dict[str, int] = {}  # by Tune's trial id, which is too short to stay unique through a long run
        self._out: dict[int, Job] = {}  # by ticket
        self._standing_by: list[int] = []
        self._lanes = 0
        self._pausing = False
        self.error: Exception | None = None

    @contextmanager
    def raising_its_error(self) -> Iterator[None]:
        """An error that this met is raised when the block ends, in place of any that Tune has made of it."""
        try:
            yield
        except Exception:
            if self.error is None:
                raise
        if self.error:
            raise self.error

    def suggest(self, trial_id: str) -> Any:
        """Tune calls this several times a second, whatever else happens."""
        if problem := self._pool.startup.problem():
            self.error = RaybenchError(f"the run stopped: {problem}")
            raise self.error  # winding down would wait for trials whose actors never start
        self._guarded(self._look_around)
        if self.error or not (self._ready or self._out):
            return Searcher.FINISHED
        if len(self._tickets) >= self._lanes:
            return None
        self._tickets[trial_id] = ticket = next(self._numbers)
        if self._ready:
            self._out[ticket] = self._ready.popleft()
            return {"broker": self._pool.name, "ticket": ticket, "job": self._out[ticket].model_dump_json()}
        self._standing_by.append(ticket)
        return {"broker": self._pool.name, "ticket": ticket, "job": ""}

    def _look_around(self) -> None:
        if not self._pausing and self._must_pause():
            self._pausing = True
            self._pool.broker.pause.remote()
        if self._lanes != self._pool.lanes:
            self._lanes = self._pool.lanes
            self._restock()

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self._guarded(lambda: self._receive(self._tickets[trial_id], result["reports"]))

    def _receive(self, ticket: int, reports: list[str]) -> None:
        for update in map(JobUpdate.model_validate_json, reports):
            has_room = self._source.receive(self._out.pop(ticket) if update.last else self._out[ticket], update)
            if update.asks_to_save:
                self._pool.broker.answer.remote(ticket, has_room)
        self._restock()

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if result is not None and not error:
            self.on_trial_result(trial_id, result)
        else:
            self._guarded(self._explain_loss)
        del self._tickets[trial_id]

    def _explain_loss(self) -> None:
        try:
            cause = ray.get(self._pool.broker.why_closed.remote()) or "Ray Tune lost a trial, and logs/ray.log says why"
        except ray.exceptions.RayError as error:
            cause = f"the pool's broker died or could not start: {reason_in(str(error))}"
        raise RaybenchError(f"the run stopped: {cause.strip()}. The same command resumes it.")

    def _restock(self) -> None:
        """Fetches the jobs that there are lanes for, and dismisses the trials that stand in their way."""
        while (
            not self._pausing and len(self._ready) + len(self._out) < self._lanes and (job := self._source.next_job())
        ):
            self._ready.append(job)
        busy = len(self._ready) + len(self._out)
        while len(self._standing_by) > (self._lanes - busy if busy else 0):
            self._pool.broker.dismiss.remote(self._standing_by.pop())

    def _guarded(self, work: Callable[[], None]) -> None:
        """Tune would wrap an error in its own, and bury the message. After one, the source may be half updated."""
        if self.error is None:
            try:
                work()
            except Exception as error:
                self.error = error
                self._pool.broker.close.remote(str(error))

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher for snapshots that are never read

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()
