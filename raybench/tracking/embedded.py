"""The store in a results folder. What is done for each trial goes straight to SQLite, at a fraction of the cost."""

import logging
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from mlflow import MlflowClient

from raybench.results.folder import ResultsFolder
from raybench.tracking import database, names
from raybench.tracking.store import Held, MlflowStore, Point, now

_NEW_RUN = """
    INSERT INTO runs (run_uuid, name, start_time, artifact_uri, experiment_id, status, lifecycle_stage,
        user_id, source_type, source_name, source_version, entry_point_name)
    VALUES (?, ?, ?, ?, ?, 'RUNNING', 'active', 'unknown', 'UNKNOWN', '', '', '')
"""
_POINT = "(key, value, timestamp, step, run_uuid, is_nan) VALUES (?, ?, ?, ?, ?, 0)"
_LATEST = f"""
    INSERT INTO latest_metrics {_POINT} ON CONFLICT (key, run_uuid) DO UPDATE
    SET value = excluded.value, timestamp = excluded.timestamp, step = excluded.step WHERE excluded.step > step
"""
_PAIR = "(key, value, run_uuid) VALUES (?, ?, ?)"

log = logging.getLogger(__name__)


class Embedded(MlflowStore):
    uploads_are_free = True

    def __init__(self, folder: ResultsFolder, journal: str) -> None:
        uri = database.embedded_uri(folder)
        if not (database.settle(folder) and _opens(uri)):
            _make(folder)
        super().__init__(uri, journal)
        self._folder, self._database = folder, database.connect(folder)
        # A killed process can't tear it. A power cut can, and then it is made again from the journal.
        self._database.execute("PRAGMA synchronous = OFF")
        self._database.execute("PRAGMA foreign_keys = ON")

    def runs(self, tags: Mapping[str, str], *, running: bool = False) -> Iterator[Held]:
        wanted = {**tags, names.JOURNAL: self.journal}
        query = (
            "SELECT run_uuid, status, start_time FROM runs WHERE experiment_id = ? AND lifecycle_stage = 'active'"
            + " AND status = 'RUNNING'" * running
            + " AND EXISTS (SELECT 1 FROM tags WHERE key = ? AND value = ? AND run_uuid = runs.run_uuid)" * len(wanted)
        )
        values = [self.experiment, *(part for pair in wanted.items() for part in pair)]
        for run_id, status, started in self._database.execute(query, values).fetchall():
            own = self._database.execute("SELECT key, value FROM tags WHERE run_uuid = ?", [run_id])
            yield Held(run_id, status, started, dict(own))

    def values(self, run_id: str) -> dict[tuple[str, int], float]:
        points = self._database.execute("SELECT key, step, value FROM metrics WHERE run_uuid = ?", [run_id])
        return {(key, step): value for key, step, value in points}

    def _create(self, name: str, tags: dict[str, str], started: int) -> str:
        run_id = f"{now():012x}{uuid.uuid4().hex[-20:]}"  # ids that rise keep the indexes cheap to extend
        with self._database:
            self._database.execute(_NEW_RUN, [run_id, name, started, self._place(run_id).as_uri(), self.experiment])
            self._log(run_id, [], {}, tags | {"mlflow.runName": name})
        return run_id

    def _log(self, run_id: str, points: list[Point], params: dict[str, str], tags: dict[str, str]) -> None:
        with self._database:
            for statement, rows in (
                (f"INSERT OR IGNORE INTO metrics {_POINT}", points),
                (_LATEST, points),
                (f"INSERT OR IGNORE INTO params {_PAIR}", params.items()),
                (f"INSERT OR REPLACE INTO tags {_PAIR}", tags.items()),
            ):
                self._database.executemany(statement, [(*row, run_id) for row in rows])

    def set_status(self, run_id: str, status: str) -> None:
        with self._database:
            values = [status, None if status == "RUNNING" else now(), run_id]
            self._database.execute("UPDATE runs SET status = ?, end_time = ? WHERE run_uuid = ?", values)

    def upload(self, run_id: str, path: Path, place: str) -> None:
        """By hard links, so that a model is stored once."""
        target = self._place(run_id) / place
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(path, target, copy_function=_link)
        else:
            shutil.copyfile(path, target)

    def _place(self, run_id: str) -> Path:
        return self._folder.artifacts / run_id / "artifacts"


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # this file system has no links
        shutil.copyfile(source, target)


def _opens(uri: str) -> bool:
    try:
        MlflowClient(uri).search_experiments(max_results=1)
    except Exception as error:  # above all, the tables of another version of MLflow
        log.warning("mlflow.db is made again from the journal: %s", error)
        return False
    return True


def _make(folder: ResultsFolder) -> None:
    """Under another name first, since MLflow can't go on with tables that a kill or a full disk left half made."""
    folder.logs.mkdir(exist_ok=True)
    for left in folder.logs.glob("mlflow.new-*.db*"):
        left.unlink()
    new = folder.logs / f"mlflow.new-{uuid.uuid4().hex}.db"  # MLflow makes tables once for each name
    MlflowClient(database.uri_of(new)).search_experiments(max_results=1)
    database.replace(folder, new)
    database.settle(folder)
