"""One Ray Tune run for a whole experiment. Each Tune trial is one job, and a thin, reused actor."""

import sys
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
            run_config=tune.RunConfig(name="tune", storage_path=str(scratch), verbose=0),
        ).fit()
    if searcher.error:
        raise searcher.error


class Errand(tune.Trainable):
    """Hands its job to the pool, and relays the reports."""

    def setup(self, config: dict[str, Any]) -> None:
        self._broker = ray.get_actor(config["broker"])
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._unsent: Job | None = Job.model_validate_json(new_config["job"])
        self._id = self._unsent.id
        return True

    def step(self) -> dict[str, Any]:
        job, self._unsent = self._unsent, None
        reports = ray.get(self._broker.news.remote(self._id, job))
        return {"reports": [report.model_dump_json() for report in reports], "done": reports[-1].last}


class _Dispatcher(Searcher):
    """Interleaves all the searches. After an error it issues nothing more, and `fit` winds down."""

    def __init__(self, source: Source, first: Job, broker: str, lanes: int) -> None:
        super().__init__()
        self._source, self._broker, self._lanes = source, broker, lanes
        self._first: Job | None = first
        self._out: dict[str, Job] = {}
        self.error: Exception | None = None

    def suggest(self, trial_id: str) -> Any:
        if self.error:
            return Searcher.FINISHED
        if len(self._out) >= self._lanes:
            return None
        job, self._first = self._first or self._source.next_job(), None
        if job is None:
            return None if self._out else Searcher.FINISHED
        self._out[trial_id] = job
        return {"broker": self._broker, "job": job.model_dump_json()}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        try:
            for report in result["reports"]:
                self._source.receive(self._out[trial_id], Report.model_validate_json(report))
        except Exception as error:  # Tune would wrap it in its own, and bury the message
            self._stop(error)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if error or result is None:
            self._stop(RaybenchError(f"the run stopped: {self._why_closed() or 'Ray Tune lost a trial'}."))
        else:
            self.on_trial_result(trial_id, result)
        del self._out[trial_id]

    def _why_closed(self) -> Any:
        try:
            return ray.get(ray.get_actor(self._broker).why_closed.remote())
        except (ValueError, ray.exceptions.RayError):
            return "the pool's broker died"

    def _stop(self, error: Exception) -> None:
        if self.error is None:
            self.error = error
            if self._why_closed() is None:
                ray.get_actor(self._broker).close.remote(str(error))

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher for snapshots that are never read

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()
