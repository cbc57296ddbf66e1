"""The few things that raybench asks of MLflow's client."""

import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from raybench.tracking import names

Point = tuple[str, float, int, int]  # name, value, time in ms, step


class Held(NamedTuple):
    """A run, as the store has it."""

    id: str
    status: str  # MLflow's own
    started: int  # in ms
    tags: Mapping[str, str]


def now() -> int:
    return int(time.time() * 1000)


def find(client: MlflowClient, experiment: str, tags: Mapping[str, str], *, running: bool = False) -> Iterator[Run]:
    """The runs with these tags. The values are raybench's own ids and words, never a user's text."""
    assert all(value.replace(" ", "").isalnum() for value in tags.values())
    wanted = [f"tags.`{name}` = '{value}'" for name, value in tags.items()] + ["status = 'RUNNING'"] * running
    token = None
    while True:
        page = client.search_runs([experiment], " and ".join(wanted), page_token=token)
        yield from page
        if not (token := page.token):
            return


class MlflowStore:
    """One journal's runs, in a server or a database."""

    uploads_are_free = False

    def __init__(self, uri: str, journal: str) -> None:
        self.client, self.journal, self.experiment = MlflowClient(uri), journal, ""
        # A database, unlike a server, has no place of its own for artifacts.
        database = Path(unquote(uri.removeprefix("sqlite:///"))).absolute()
        self._artifacts = database.with_name("mlartifacts").as_uri() if uri.startswith("sqlite:///") else None

    def open_experiment(self, name: str, tags: Mapping[str, str]) -> None:
        if found := self.client.get_experiment_by_name(name):
            self.experiment = str(found.experiment_id)
            if found.lifecycle_stage == "deleted":
                self.client.restore_experiment(self.experiment)
            for key in tags.keys() - found.tags.keys():
                self.client.set_experiment_tag(self.experiment, key, tags[key])
        else:
            self.experiment = self.client.create_experiment(name, self._artifacts, dict(tags))

    def runs(self, tags: Mapping[str, str], *, running: bool = False) -> Iterator[Held]:
        for run in find(self.client, self.experiment, {**tags, names.JOURNAL: self.journal}, running=running):
            yield Held(run.info.run_id, run.info.status, run.info.start_time, run.data.tags)

    def has(self, run_id: str) -> bool:
        """May raise instead, if the run is gone."""
        return bool(self.client.get_run(run_id).info.lifecycle_stage == "active")

    def values(self, run_id: str) -> dict[tuple[str, int], float]:
        """By name and step."""
        histories = (self.client.get_metric_history(run_id, key) for key in self.client.get_run(run_id).data.metrics)
        return {(point.key, point.step): point.value for history in histories for point in history}

    def create(self, name: str, tags: Mapping[str, str], started: int) -> str:
        own = {names.JOURNAL: self.journal, names.FORMAT_TAG: str(names.FORMAT)}
        return self._create(name, {**tags, **own}, started)

    def log(
        self,
        run_id: str,
        points: Iterable[Point] = (),
        params: Mapping[str, object] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """The same point at the same time is stored once, however often it is sent."""
        texts = {names.key(name): str(value) for name, value in (params or {}).items()}
        self._log(run_id, list(points), texts, {names.key(name): value for name, value in (tags or {}).items()})

    def discard(self, run_id: str) -> None:
        """Restoring a deleted experiment brings back all its runs, so the tags say which to delete again."""
        self.log(run_id, tags={"kind": names.DISCARDED, names.SEARCH: names.DISCARDED})
        self.set_status(run_id, "KILLED")
        self.client.delete_run(run_id)

    def _create(self, name: str, tags: dict[str, str], started: int) -> str:
        return str(self.client.create_run(self.experiment, started, tags, name).info.run_id)

    def _log(self, run_id: str, points: list[Point], params: dict[str, str], tags: dict[str, str]) -> None:
        self.client.log_batch(
            run_id,
            [Metric(*point) for point in points],
            [Param(*pair) for pair in params.items()],
            [RunTag(*pair) for pair in tags.items()],
            synchronous=True,
        )

    def set_status(self, run_id: str, status: str) -> None:
        if status == "RUNNING":
            self.client.update_run(run_id, status=status)
        else:
            self.client.set_terminated(run_id, status)

    def upload(self, run_id: str, path: Path, place: str) -> None:
        if path.is_dir():
            self.client.log_artifacts(run_id, str(path), place)
        else:
            self.client.log_artifact(run_id, str(path))
