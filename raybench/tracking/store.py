"""The few calls that raybench makes to MLflow's client."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.entities import PagedList
from sqlalchemy import Connection, Engine, event

from raybench.tracking import names

T = TypeVar("T")
MetricPoint = tuple[str, float, int, int]  # the name, the value, the time in milliseconds, and the step


class StoredRun(NamedTuple):
    """A run as the store has it."""

    id: str
    status: str  # MLflow's own, such as RUNNING or FINISHED
    start_ms: int
    tags: Mapping[str, str]


_engines: set[Engine] = set()


@event.listens_for(Engine, "engine_connect")
def _remember_engine(connection: Connection) -> None:
    _engines.add(connection.engine)


def close_connections() -> None:
    """Closes the database connections that MLflow pools, which stay with a file after it is deleted or replaced."""
    for engine in _engines:
        engine.dispose()


def now_ms() -> int:
    return int(time.time() * 1000)


def all_pages(search: Callable[..., PagedList[T]], *arguments: Any, **options: Any) -> Iterator[T]:
    """Yields every result of one of the client's `search_` methods."""
    token = None
    while True:
        page = search(*arguments, **options, page_token=token)
        yield from page
        token = page.token
        if not token:
            return


def find_runs(
    client: MlflowClient, experiment_id: str, tags: Mapping[str, str], *, only_running: bool = False
) -> Iterator[Run]:
    """Yields the runs that have these tags. The values go into a filter, so they must never be a user's text."""
    assert all(value.replace(" ", "").isalnum() for value in tags.values())
    conditions = [f"tags.`{name}` = '{value}'" for name, value in tags.items()]
    if only_running:
        conditions.append("status = 'RUNNING'")
    return all_pages(client.search_runs, [experiment_id], " and ".join(conditions))


def has_additions(run: Run, files: Iterable[str]) -> bool:
    """Returns whether one of raybench's runs has a note, a tag, a metric, a name or a file that the journal lacks."""
    return (
        not all(map(names.is_own_tag, run.data.tags))
        or not all(map(names.is_own_metric, run.data.metrics))
        or not names.is_own_run_name(run.info.run_name, run.data.tags)
        or bool(set(files) - {names.SAMPLES})
    )


class MlflowStore:
    """The runs of one journal, on a tracking server or in a database."""

    uploads_are_cheap = False

    def __init__(self, uri: str, journal_id: str) -> None:
        close_connections()
        self.client = MlflowClient(uri)
        self.journal_id = journal_id
        self.experiment_id = ""
        self._artifact_location = None  # a server chooses its own
        if uri.startswith("sqlite:///"):
            database = Path(unquote(uri.removeprefix("sqlite:///")))
            self._artifact_location = database.with_name("mlartifacts").resolve().as_uri()

    @property
    def own_tags(self) -> dict[str, str]:
        """The tags that mark a run or a logged model as this journal's."""
        return {names.JOURNAL: self.journal_id, names.FORMAT_TAG: str(names.FORMAT)}

    def open_experiment(self, name: str, tags: dict[str, str]) -> dict[str, str]:
        """Creates or restores the experiment, adds those of `tags` that it lacks, and returns all that it has."""
        found = self.client.get_experiment_by_name(name)
        if found is None:
            self.experiment_id = self.client.create_experiment(name, self._artifact_location, tags)
            return tags
        self.experiment_id = str(found.experiment_id)
        if found.lifecycle_stage == "deleted":
            self.client.restore_experiment(self.experiment_id)
        self.tag_experiment({key: value for key, value in tags.items() if key not in found.tags})
        return tags | dict(found.tags)

    def tag_experiment(self, tags: Mapping[str, str]) -> None:
        for key, value in tags.items():
            self.client.set_experiment_tag(self.experiment_id, key, value)

    def runs(self, tags: Mapping[str, str], *, only_running: bool = False) -> list[StoredRun]:
        """Returns this journal's runs that have these tags."""
        wanted = {**tags, names.JOURNAL: self.journal_id}
        found = find_runs(self.client, self.experiment_id, wanted, only_running=only_running)
        return [StoredRun(run.info.run_id, run.info.status, run.info.start_time, run.data.tags) for run in found]

    def check_exists(self, run_id: str) -> None:
        """Raises if the run was deleted, or if the store can't be reached."""
        if self.client.get_run(run_id).info.lifecycle_stage != "active":
            raise LookupError("the experiment's runs were deleted")

    def metric_values(self, run_id: str) -> dict[tuple[str, int], float]:
        """Returns the values that raybench has logged to a run, by metric name and step."""
        keys = filter(names.is_own_metric, self.client.get_run(run_id).data.metrics)
        return {(key, point.step): point.value for key in keys for point in self.client.get_metric_history(run_id, key)}

    def create_run(self, name: str, tags: Mapping[str, str], start_ms: int) -> str:
        """Creates a run with the status RUNNING, and returns its id."""
        tags = {names.key(tag): value for tag, value in tags.items()} | self.own_tags
        return str(self.client.create_run(self.experiment_id, start_ms, tags, name).info.run_id)

    def log(
        self,
        run_id: str,
        points: Iterable[MetricPoint] = (),
        params: Mapping[str, object] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """Logs one batch. MLflow stores a point with the same value and time once, however often it is sent."""
        self.client.log_batch(
            run_id,
            [Metric(*point) for point in points],
            [Param(names.key(name), str(value)) for name, value in (params or {}).items()],
            [RunTag(names.key(name), value) for name, value in (tags or {}).items()],
            synchronous=True,
        )

    def set_status(self, run_id: str, status: str) -> None:
        if status == "RUNNING":
            self.client.update_run(run_id, status=status)
        else:
            self.client.set_terminated(run_id, status)

    def discard(self, run_id: str) -> None:
        """Deletes a run. It is tagged first, since restoring an experiment brings all its deleted runs back."""
        self.log(run_id, tags={"kind": names.DISCARDED, names.SEARCH: names.DISCARDED})
        self.set_status(run_id, "KILLED")
        self.client.delete_run(run_id)

    def was_added_to(self, run_id: str) -> bool:
        """Returns whether a user may have added anything to the run."""
        run = self.client.get_run(run_id)
        try:
            return has_additions(run, [file.path for file in self.client.list_artifacts(run_id)])
        except Exception:  # the artifact store is out of reach, and it may hold a user's files
            return True

    def retire(self, run_id: str) -> None:
        """Deletes a run that the journal no longer has. One that a user has added to stays, and is theirs from now."""
        if self.was_added_to(run_id):
            tags = dict.fromkeys(("kind", "status", names.SEARCH), names.REPLACED)
            self.log(run_id, tags=tags | {"stage": "earlier"})
            self.set_status(run_id, "FINISHED")
        else:
            self.discard(run_id)

    def upload(self, run_id: str, path: Path, artifact_path: str) -> None:
        """Logs a folder as `artifact_path`, or a file under its own name."""
        if path.is_dir():
            self.client.log_artifacts(run_id, str(path), artifact_path)
        else:
            self.client.log_artifact(run_id, str(path))

    def logged_models(self) -> list[LoggedModel] | None:
        """Returns this journal's logged models, or None if the server is from before MLflow 3, and can have none."""
        try:
            models = list(all_pages(self.client.search_logged_models, [self.experiment_id]))
        except MlflowException as error:
            if error.error_code == "ENDPOINT_NOT_FOUND":
                return None
            raise
        return [model for model in models if model.tags.get(names.JOURNAL) == self.journal_id]

    def link_model(self, model_id: str, path: Path) -> None:
        """Gives a logged model the files in the folder `path`, in a store where that takes no second copy."""

    def discard_model(self, model_id: str) -> None:
        self.client.delete_logged_model(model_id)

    def close(self, journal_bytes: int | None) -> None:
        """Is called after the last write, with the length of the journal if the store has all of it."""
