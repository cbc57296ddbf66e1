"""Locates and locks a results folder's mlflow.db, and records the state in which the writer left it.

Nothing here imports MLflow, so `raybench ui` can tell in milliseconds that a database is ready to be served.
"""

from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

from filelock import BaseFileLock, FileLock
from pydantic import BaseModel

from raybench.results.folder import ResultsFolder, write_atomically

CONTENTS = 2  # raise it when the mirror starts to write more, so that `raybench ui` adds that to a finished folder


class _DatabaseState(BaseModel):
    """What the writer knows of mlflow.db. It is of no use in a copy of the folder, whose files have other inodes."""

    identity: tuple[str, int, str]
    experiment_id: int
    revision: tuple[int, int] | None = None  # None while the writer has the database open
    journal_bytes: int | None = None  # None unless the database has all of the journal up to here
    contents: int = 1


def sqlite_uri(path: Path) -> str:
    return "sqlite:///" + "".join(quote(char) if char in "%?#" else char for char in str(path))


def embedded_uri(folder: ResultsFolder) -> str:
    """Returns the tracking URI of the folder's own database."""
    return sqlite_uri(folder.mlflow)


def writer_lock(folder: ResultsFolder, uri: str) -> BaseFileLock:
    """Returns the lock that a process holds while it writes this folder's results to `uri`."""
    return FileLock(folder.logs / ("mlflow-db.lock" if uri == embedded_uri(folder) else "mlflow.lock"))


def record_open(folder: ResultsFolder, experiment_id: str) -> None:
    """Records that the writer has checked the database, and is now writing this experiment to it."""
    state = _DatabaseState(identity=_identity(folder), experiment_id=int(experiment_id))
    write_atomically(_state_file(folder), state.model_dump_json())


def record_closed(folder: ResultsFolder, experiment_id: str, journal_bytes: int | None) -> None:
    """Records that the writer is done. `journal_bytes` is the length that it synced, or None if it is behind."""
    state = _DatabaseState(
        identity=_identity(folder),
        experiment_id=int(experiment_id),
        revision=_revision(folder),
        journal_bytes=journal_bytes,
        contents=CONTENTS,
    )
    write_atomically(_state_file(folder), state.model_dump_json())


def forget_state(folder: ResultsFolder) -> None:
    _state_file(folder).unlink(missing_ok=True)


def experiment_id(folder: ResultsFolder) -> int | None:
    """Returns the id of the folder's experiment, or None if no writer has checked this database yet."""
    state = _read_state(folder)
    return state.experiment_id if state else None


def is_unchanged(folder: ResultsFolder) -> bool:
    """Returns whether the database is exactly as the writer closed it, and so needs no check."""
    state = _read_state(folder)
    return state is not None and state.revision == _revision(folder)


def is_synced(folder: ResultsFolder) -> bool:
    """Returns whether the database is unchanged, and has all that the journal has."""
    state = _read_state(folder)
    if state is None or state.contents < CONTENTS:
        return False
    return state.journal_bytes == folder.journal.stat().st_size and is_unchanged(folder) and folder.artifacts.exists()


def _state_file(folder: ResultsFolder) -> Path:
    return folder.logs / "mlflow-db.json"


def _read_state(folder: ResultsFolder) -> _DatabaseState | None:
    with suppress(FileNotFoundError, ValueError):
        state = _DatabaseState.model_validate_json(_state_file(folder).read_bytes())
        if state.identity == _identity(folder):
            return state
    return None


def _identity(folder: ResultsFolder) -> tuple[str, int, str]:
    """Returns what changes when the database is moved or replaced, or when MLflow may expect other tables."""
    return folder.mlflow.resolve().as_uri(), folder.mlflow.stat().st_ino, version("mlflow")


def _revision(folder: ResultsFolder) -> tuple[int, int]:
    """Returns what changes with every write. Unlike the modification time, the ctime can't be set by an archive."""
    stat = folder.mlflow.stat()
    return stat.st_size, stat.st_ctime_ns
