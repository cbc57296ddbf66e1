"""One Ray Tune run for a whole experiment. Each Tune trial is one job, and a thin, reused actor."""

import sys
from collections import deque
from pathlib import Path
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.search import Searcher

from raybench.errors import RaybenchError
from raybench.runtime.cluster import environment
from raybench.training.jobs import Job, Report


class Source(Protocol):
    def next_job(self) -> Job | None:
        """None if nothing can start until a job that is out comes back, or if there is no more work."""

    def receive(self, job: Job, report: Report) -> None: ...


def tune_until_done(source: Source, first: Job, broker: str, lanes: int, scratch: Path) -> None:
    """Keeps up to `lanes` of the source's jobs out at a time."""
    searcher = _Dispatcher(source, first, broker, lanes)
    settings = {
        "TUNE_MAX_PENDING_TRIALS_PG": str(lanes),
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),  # the journal resumes a run, not Tune's snapshots
        "RAY_AIR_NEW_OUTPUT": "0",
    }
    with environment(settings):
        tune.Tuner(
            tune.with_resources(Errand, tune.PlacementGroupFactory([{"memory": 1}])),  # a trial holds no CPU
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                num_samples=sys.maxsize,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=str(scratch),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()
    if searcher.error:
        raise searcher.error


class Errand(tune.Trainable):
    """Hands its job to the pool, and relays the reports. With no job, it stands by until it is dismissed."""

    def setup(self, config: dict[str, Any]) -> None:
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
            "reports": [report.model_dump_json() for report in reports],
            "done": not reports or reports[-1].last,
        }


class _Dispatcher(Searcher):
    """Interleaves all the searches.

    Tune ends an actor that has no trial, and a new one takes seconds to start. So a lane with no job is given
    a trial that stands by. After an error nothing more is issued, and `fit` winds down.
    """

    def __init__(self, source: Source, first: Job, broker: str, lanes: int) -> None:
        super().__init__()
        self._source, self._name, self._lanes = source, broker, lanes
        self._broker: Any = ray.get_actor(broker)
        self._ready = deque([first])
        self._out: dict[str, Job] = {}  # by Tune's trial id
        self._standing_by: list[str] = []
        self._dismissed: set[str] = set()
        self.error: Exception | None = None
        self._restock()

    def suggest(self, trial_id: str) -> Any:
        if self.error or not (self._ready or self._out):
            return Searcher.FINISHED
        if len(self._out) + len(self._standing_by) + len(self._dismissed) >= self._lanes:
            return None
        if self._ready:
            self._out[trial_id] = self._ready.popleft()
            return {"broker": self._name, "ticket": trial_id, "job": self._out[trial_id].model_dump_json()}
        self._standing_by.append(trial_id)
        return {"broker": self._name, "ticket": trial_id, "job": ""}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        try:
            for report in map(Report.model_validate_json, result["reports"]):
                self._source.receive(self._out.pop(trial_id) if report.last else self._out[trial_id], report)
            self._restock()
        except Exception as error:  # Tune would wrap it in its own, and bury the message
            self._stop(error)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        self._dismissed.discard(trial_id)
        if result is not None and not error:
            self.on_trial_result(trial_id, result)
            return
        try:
            cause = ray.get(self._broker.why_closed.remote()) or "Ray Tune lost a trial, and logs/ray.log says why"
        except ray.exceptions.RayError:
            cause = "the pool's broker died"
        self._stop(RaybenchError(f"the run stopped: {cause}. The same command resumes it."))

    def _restock(self) -> None:
        """Fetches the jobs that there are lanes for, and dismisses the trials that stand in their way."""
        while len(self._ready) + len(self._out) < self._lanes and (job := self._source.next_job()):
            self._ready.append(job)
        busy = len(self._ready) + len(self._out)
        while len(self._standing_by) > (self._lanes - busy if busy else 0):
            self._dismissed.add(ticket := self._standing_by.pop())
            self._broker.dismiss.remote(ticket)

    def _stop(self, error: Exception) -> None:
        self.error = self.error or error
        self._broker.close.remote(str(error))

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher for snapshots that are never read

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()
