"""A results folder's mlflow.db as a file. None of this imports MLflow, which would double the wait for its UI."""

import sqlite3
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

from filelock import BaseFileLock, FileLock

from raybench.results.folder import ResultsFolder
from raybench.tracking import names

_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)  # the last is a missing table
_ODDITIES = """
    SELECT 1 FROM sqlite_master WHERE type IN ('trigger', 'view')
        AND lower(tbl_name) IN ('experiments', 'experiment_tags', 'runs', 'tags', 'params', 'metrics', 'latest_metrics')
    UNION ALL SELECT 1 FROM runs WHERE run_uuid GLOB '*[^0-9a-f]*'
"""


def uri_of(path: Path) -> str:
    return "sqlite:///" + "".join(quote(char) if char in "%?#" else char for char in str(path))


def embedded_uri(folder: ResultsFolder) -> str:
    return uri_of(folder.mlflow)


def lock(folder: ResultsFolder, uri: str) -> BaseFileLock:
    """The one writer's."""
    return FileLock(folder.logs / ("mlflow-db.lock" if uri == embedded_uri(folder) else "mlflow.lock"))


def connect(folder: ResultsFolder) -> sqlite3.Connection:
    return sqlite3.connect(f"{folder.mlflow.as_uri()}?mode=rw", uri=True, timeout=20)


def settle(folder: ResultsFolder) -> bool:
    """Points all artifacts into this folder, wherever it was before. False if there is no sound database."""
    if not folder.mlflow.exists():
        return False
    try:
        with closing(connect(folder)) as database, database:
            if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                return False
            if database.execute(_ODDITIES).fetchone():  # these could lead a path out of the folder again
                return False
            for table, column, value in (
                ("experiments", "artifact_location", ":root"),
                ("runs", "artifact_uri", ":root || '/' || run_uuid || '/artifacts'"),
            ):
                elsewhere, root = f"{column} IS NOT {value}", {"root": folder.artifacts.as_uri()}
                if database.execute(f"SELECT 1 FROM {table} WHERE {elsewhere}", root).fetchone():
                    database.execute(f"UPDATE {table} SET {column} = {value} WHERE {elsewhere}", root)
    except sqlite3.Error as error:
        if error.sqlite_errorcode & 0xFF in _DAMAGE:
            return False
        raise
    return True


def replace(folder: ResultsFolder, new: Path) -> None:
    """The old one may have a user's notes, so it is kept."""
    for suffix in ("-journal", "-wal", "-shm", ""):
        if (old := folder.root / f"mlflow.db{suffix}").exists():
            old.replace(folder.logs / f"mlflow.old.db{suffix}")
    new.replace(folder.mlflow)


def level_mark(journal_bytes: int) -> str:
    """Another version of MLflow may have other tables."""
    return f"{journal_bytes} bytes, mlflow {version('mlflow')}"


def is_level(folder: ResultsFolder, journal_bytes: int) -> bool:
    query = "SELECT 1 FROM tags JOIN runs USING (run_uuid) WHERE key = ? AND value = ? AND lifecycle_stage = 'active'"
    return folder.artifacts.exists() and bool(_ask(folder, query, names.LEVEL, level_mark(journal_bytes)))


def experiment_id(folder: ResultsFolder) -> int | None:
    found = _ask(folder, "SELECT max(experiment_id) FROM experiment_tags WHERE key = ?", names.OURS)
    return found if isinstance(found, int) else None


def _ask(folder: ResultsFolder, query: str, *values: str) -> object:
    try:
        with closing(connect(folder)) as database:
            return next(iter(database.execute(query, values).fetchone() or ()), None)
    except sqlite3.Error:
        return None
