"""Finds what a run would refuse in its results folder and its storage, and leaves both as they are."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raybench.errors import BadInput, BadSpec, is_disk_full
from raybench.redaction import redact, without_secrets
from raybench.results.folder import ResultsFolder
from raybench.results.index import FolderIndex
from raybench.storage.stores import Directory, FileStore, open_store
from raybench.storage.sync import StorageSync


@contextmanager
def reaching(storage: str | None) -> Iterator[None]:
    """Turns trouble with `resources.storage` in the block into a refusal of that key."""
    try:
        yield
    except (OSError, ValueError) as error:
        if storage is None or is_disk_full(error):
            raise
        problem = f"can't use {storage}: {error}. Check its name, and this machine's right to write there."
        raise BadSpec("resources.storage", redact(problem, storage)) from None


def check_folder(folder: ResultsFolder) -> None:
    """Refuses a results folder that a run could not claim."""
    folder.check_usable()
    if folder.journal.exists() and folder.logs.exists():
        with folder.claimed():  # it creates nothing new here
            return
    try:
        _try_writing_in(folder.root)
    except OSError as error:
        raise BadInput(f"can't write to {folder.root}: {error.strerror}. Give another --out.") from None


def results_to_resume(folder: ResultsFolder, storage: str | None) -> FolderIndex:
    """Reads the journal that a run would go on from: the folder's, or its copy's if that is ahead. It may be empty."""
    results = FolderIndex(folder)
    newer = None
    if storage:
        with reaching(storage):
            store = open_store(storage)
            newer = StorageSync(folder, store, without_secrets(storage)).newer_journal()
            _try_storing(store, folder.root.name)
    if newer is not None:
        with tempfile.TemporaryDirectory(prefix="raybench-") as scratch:
            results = FolderIndex(ResultsFolder(scratch))
            results.folder.journal.write_bytes(newer)
            results.refresh()
        results.folder = folder
    elif folder.journal.exists():
        results.refresh()
    return results


def _try_storing(store: FileStore, name: str) -> None:
    if isinstance(store, Directory):
        _try_writing_in(store.root / name)
        return
    probe = f"{name}.{uuid.uuid4().hex}.probe"  # only a write shows that a bucket exists, and takes files
    with store.writing(probe) as path:
        path.touch()
    store.delete(probe)


def _try_writing_in(folder: Path) -> None:
    """Raises the `OSError` that creating the folder, or a file in it, would."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    tempfile.TemporaryFile(dir=existing).close()
