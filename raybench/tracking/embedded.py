"""The MLflow store inside a results folder: mlflow.db and mlartifacts/.

MLflow stores absolute artifact paths, and has no call that changes one. So the database of a moved, copied or foreign
folder is treated like a damaged one: it is set aside in logs/, and a new one takes its place. What users added to
the old one is copied over here, and the mirror then writes everything else from the journal.
"""

import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import chdir, suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path
from urllib.parse import unquote

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, Metric, Param, Run, ViewType

from raybench import cache
from raybench.errors import BadInput
from raybench.results.folder import ResultsFolder
from raybench.tracking import database, logged_models, names
from raybench.tracking.store import MlflowStore, all_pages, close_connections, has_additions

_DEFAULT_EXPERIMENT = "0"  # MLflow creates it in every new database
_REGISTERED_AS = "mlflow.modelVersions"  # a logged model's tag. The registry stays in the old database
_RUN_ID = re.compile(r"[0-9a-f]{32}")
_MODEL_ID = re.compile(r"m-[0-9a-f]{32}")
_RUN_ARTIFACTS = re.compile(r"/mlartifacts/((?:\d+/)?[0-9a-f]{32})/artifacts$")

# SQLite's names for errors. A temporary one says nothing about what the file holds.
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_TEMPORARY = tuple(f"SQLITE_{name}" for name in ("BUSY", "LOCKED", "FULL", "IOERR", "CANTOPEN", "READONLY", "NOMEM"))

log = logging.getLogger(__name__)


class EmbeddedStore(MlflowStore):
    """A results folder's own store. Opening it rebuilds a database that is missing, unusable or known as `damaged`."""

    uploads_are_cheap = True

    def __init__(self, folder: ResultsFolder, journal_id: str, *, damaged: bool = False) -> None:
        close_connections()
        self._folder = folder
        self._changed_by_others = not database.is_unchanged(folder)
        if damaged or (self._changed_by_others and not _is_usable(folder)):
            _rebuild(folder, journal_id)
            self._changed_by_others = False
        super().__init__(database.embedded_uri(folder), journal_id)

    def open_experiment(self, name: str, tags: dict[str, str]) -> dict[str, str]:
        stored_tags = super().open_experiment(name, tags)
        database.record_open(self._folder, self.experiment_id)
        return stored_tags

    def upload(self, run_id: str, path: Path, artifact_path: str) -> None:
        """Hard-links a folder, so that a model is stored once. It writes to no path that the database names."""
        target = _artifacts_of(self._folder, run_id) / artifact_path
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(path, target, copy_function=_link)
        else:
            shutil.copyfile(path, target)

    def link_model(self, model_id: str, path: Path) -> None:
        with suppress(OSError):  # this file system has no hard links, and the experiment's run has a copy
            shutil.copytree(path, _files_of_model(self._folder, model_id), copy_function=_relink, dirs_exist_ok=True)

    def discard_model(self, model_id: str) -> None:
        """Deletes the model's links too, which would keep the former weights on the disk."""
        shutil.rmtree(_files_of_model(self._folder, model_id).parent, ignore_errors=True)
        super().discard_model(model_id)

    def close(self, journal_bytes: int | None) -> None:
        # Someone else's database may have triggers, which our own writes have now fired.
        if self._changed_by_others:
            _check(self._folder, read_curves=False)
        database.record_closed(self._folder, self.experiment_id, journal_bytes)


def is_damage(error: BaseException) -> bool:
    """Returns whether an error from MLflow means that its SQLite file is damaged."""
    return any(name.startswith(_DAMAGE) for name in _sqlite_error_names(error))


def _is_temporary(error: BaseException) -> bool:
    return isinstance(error, OSError) or any(name.startswith(_TEMPORARY) for name in _sqlite_error_names(error))


def _sqlite_error_names(error: BaseException | None) -> Iterator[str]:
    while error is not None:
        yield getattr(error, "sqlite_errorname", "")
        error = error.__cause__ or error.__context__


def _artifacts_of(folder: ResultsFolder, run_id: str) -> Path:
    if not _RUN_ID.fullmatch(run_id):
        raise ValueError(f"{run_id!r} is not a run id")
    return folder.artifacts / run_id / "artifacts"


def _files_of_model(folder: ResultsFolder, model_id: str) -> Path:
    if not _MODEL_ID.fullmatch(model_id):
        raise ValueError(f"{model_id!r} is not a logged model's id")
    return folder.artifacts / "models" / model_id / "artifacts"


def _relink(source: str, target: str) -> None:
    Path(target).unlink(missing_ok=True)
    os.link(source, target)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # this file system has no hard links
        shutil.copyfile(source, target)


def _is_usable(folder: ResultsFolder) -> bool:
    if not folder.mlflow.exists() or not folder.mlflow.stat().st_size:
        return False
    try:
        _check(folder, read_curves=True)
    except Exception as error:  # each kind of damage, and each other version of MLflow's tables, has its own
        if _is_temporary(error):
            raise
        log.warning("mlflow.db is rebuilt from the journal: %s", error)
        return False
    return True


def _check(folder: ResultsFolder, *, read_curves: bool) -> None:
    """Raises if the database can't be read, or if an artifact path in it leads out of the folder's mlartifacts/."""
    client = MlflowClient(database.embedded_uri(folder))
    root = folder.artifacts.resolve()

    def check_inside(uri: str) -> None:
        is_plain_path = re.fullmatch(r"file:///[^?#]*", uri)
        if not (is_plain_path and Path(unquote(uri.removeprefix("file://"))).resolve().is_relative_to(root)):
            raise ValueError(f"it keeps artifacts at {uri!r}, outside this folder")

    for experiment in all_pages(client.search_experiments, ViewType.ALL):
        if experiment.lifecycle_stage == "active" or experiment.experiment_id != _DEFAULT_EXPERIMENT:
            check_inside(experiment.artifact_location)
        for model in all_pages(client.search_logged_models, [experiment.experiment_id]):
            check_inside(model.artifact_location)
            check_inside(_files_of_model(folder, model.model_id).as_uri())
        for run in all_pages(client.search_runs, [experiment.experiment_id], run_view_type=ViewType.ALL):
            check_inside(run.info.artifact_uri)
            check_inside(_artifacts_of(folder, run.info.run_id).as_uri())
            if read_curves and run.data.metrics:  # a run's points lie together, so one curve shows most damage
                client.get_metric_history(run.info.run_id, max(run.data.metrics))


def empty_database() -> Path:
    """Returns a cached database with this MLflow version's tables, which MLflow takes seconds to create."""

    def build(folder: Path) -> None:
        path = folder / f"{uuid.uuid4().hex}.db"  # a process creates the tables only once for each URI
        # The default experiment's artifact path is made from the current directory, and goes into every results folder.
        with chdir(folder.anchor):
            client = MlflowClient(database.sqlite_uri(path))
            client.rename_experiment(_DEFAULT_EXPERIMENT, "Default (unused)")
            client.delete_experiment(_DEFAULT_EXPERIMENT)  # that path is in no results folder
        path.rename(folder / "mlflow.db")

    return cache.built_once("mlflow", f"empty-{version('mlflow')}", build) / "mlflow.db"


def _rebuild(folder: ResultsFolder, journal_id: str) -> None:
    """Replaces mlflow.db. The new one is filled under another name, so a kill or a full disk loses nothing."""
    folder.logs.mkdir(exist_ok=True)
    database.forget_state(folder)
    for leftover in folder.logs.glob("mlflow.new*.db*"):
        leftover.unlink()
    new = shutil.copyfile(empty_database(), folder.logs / "mlflow.new.db")
    obsolete_artifacts = []
    if folder.mlflow.exists() and folder.mlflow.stat().st_size:
        try:
            obsolete_artifacts = _copy_additions(folder, journal_id, MlflowClient(database.sqlite_uri(new)))
        except Exception as error:
            if isinstance(error, BadInput) or _is_temporary(error):
                raise
            log.warning("Notes and tags in the old mlflow.db can't all be read: %s", error)
        close_connections()
        _set_aside(folder)
    new.replace(folder.mlflow)
    for artifacts in obsolete_artifacts:
        shutil.rmtree(artifacts.parent, ignore_errors=True)


def _set_aside(folder: ResultsFolder) -> None:
    """Moves mlflow.db to logs/mlflow.old.db, or to mlflow.old.2.db and so on, so that none is ever overwritten."""
    candidates = (f"mlflow.old.{number}.db" if number > 1 else "mlflow.old.db" for number in count(1))
    name = next(name for name in candidates if not (folder.logs / name).exists())
    for suffix in ("-journal", "-wal", "-shm", ""):
        old = folder.root / f"mlflow.db{suffix}"
        if old.exists():
            old.replace(folder.logs / f"{name}{suffix}")


def _copy_additions(folder: ResultsFolder, journal_id: str, new: MlflowClient) -> list[Path]:
    """Copies from mlflow.db to `new` the experiments, and each run or model that holds what the journal lacks.

    Returns the artifact folders of the old runs and models, which the new database doesn't need.
    """
    old = MlflowClient(database.embedded_uri(folder))
    obsolete_artifacts = []
    for experiment in all_pages(old.search_experiments, ViewType.ALL, order_by=["creation_time"]):
        is_deleted = experiment.lifecycle_stage == "deleted"  # then so are its runs, until it is restored
        view = ViewType.ALL if is_deleted else ViewType.ACTIVE_ONLY
        models = [
            model
            for model in all_pages(old.search_logged_models, [experiment.experiment_id])
            if model.tags.get(names.JOURNAL) == journal_id and _MODEL_ID.fullmatch(model.model_id)
        ]
        obsolete_artifacts += [_files_of_model(folder, model.model_id) for model in models]
        original_models = list(filter(logged_models.has_additions, models))
        source_runs = {model.source_run_id for model in original_models}
        originals = []
        for run in all_pages(old.search_runs, [experiment.experiment_id], run_view_type=view):
            if not _RUN_ID.fullmatch(run.info.run_id):  # MLflow didn't create it
                continue
            artifacts = _old_artifacts(folder, run)
            if artifacts:
                obsolete_artifacts.append(artifacts)
            is_ours = run.data.tags.get(names.JOURNAL) == journal_id
            if is_ours:
                names.check_format(run.data.tags, "this experiment in MLflow")
            files = [path.name for path in artifacts.iterdir()] if artifacts else []
            if not is_ours or has_additions(run, files) or run.info.run_id in source_runs:
                originals.append(run)
        if not originals and experiment.experiment_id == _DEFAULT_EXPERIMENT:
            continue
        experiment_id = new.create_experiment(experiment.name, folder.artifacts.resolve().as_uri(), experiment.tags)
        copies = {run.info.run_id: _copy_run(folder, run, old, new, experiment_id) for run in originals}
        for run in originals:  # the mirror gives the others their parents
            parent = run.data.tags.get(names.PARENT_RUN)
            if parent in copies:
                new.set_tag(copies[run.info.run_id], names.PARENT_RUN, copies[parent])
        for model in original_models:
            _copy_model(folder, model, new, experiment_id, copies.get(model.source_run_id))
        if is_deleted:
            new.delete_experiment(experiment_id)
    return obsolete_artifacts


def _old_artifacts(folder: ResultsFolder, run: Run) -> Path | None:
    """Returns where in this folder the run's artifacts are, wherever the folder was when they were written."""
    match = _RUN_ARTIFACTS.search(run.info.artifact_uri)
    if match is None:
        return None
    path = folder.artifacts / match[1] / "artifacts"
    return path if path.is_dir() else None


def _copy_run(folder: ResultsFolder, run: Run, old: MlflowClient, new: MlflowClient, experiment_id: str) -> str:
    """Copies a run with its curves and artifacts, and returns the id of the copy."""
    metrics = [
        Metric(point.key, point.value, point.timestamp, point.step)
        for key in run.data.metrics
        for point in old.get_metric_history(run.info.run_id, key)
    ]
    tags = dict(run.data.tags)
    if tags.get(names.MIRRORS) == names.MIRRORS_SEARCH:
        tags[names.ENDED_AS] = ""  # or the mirror would take the search's other runs to be there too
    run_id = str(new.create_run(experiment_id, run.info.start_time, tags).info.run_id)
    new.log_batch(run_id, metrics, [Param(*pair) for pair in run.data.params.items()], synchronous=True)
    if run.info.status != "RUNNING":
        new.set_terminated(run_id, run.info.status, run.info.end_time)
    artifacts = _old_artifacts(folder, run)
    if artifacts:
        shutil.copytree(artifacts, _artifacts_of(folder, run_id), copy_function=_link)
    return run_id


def _copy_model(
    folder: ResultsFolder, model: LoggedModel, new: MlflowClient, experiment_id: str, run_id: str | None
) -> None:
    """Copies a logged model with its files. `run_id` is the copy of its source run, which holds its scores."""
    tags = {name: value for name, value in model.tags.items() if name != _REGISTERED_AS}
    model_id = new.create_logged_model(experiment_id, model.name, run_id, tags, model.params).model_id
    if run_id:
        scores = [Metric(m.key, m.value, m.timestamp, m.step, model_id=model_id) for m in model.metrics or []]
        new.log_batch(run_id, scores, synchronous=True)
    if tags.get("kind") == names.REPLACED:  # the mirror completes the other
        new.finalize_logged_model(model_id, "READY")
    files = _files_of_model(folder, model.model_id)
    if files.is_dir():
        shutil.copytree(files, _files_of_model(folder, model_id), copy_function=_link)
