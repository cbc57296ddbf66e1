"""The cache of things that are built once: downloads, parsed corpora, vocabularies, tokens and MLflow's empty database.

An entry's key covers everything that determines it, so no entry is ever stale, and any can be deleted between runs.
"""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from raybench.errors import BadInput


def root() -> Path:
    """Returns the cache's folder: `RAYBENCH_CACHE`, or else `raybench` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "raybench"
    return Path(os.environ.get("RAYBENCH_CACHE") or default).expanduser().absolute()


def built_once(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """Returns the entry's folder, and first calls `build` to fill it if it doesn't exist.

    If several processes ask at once, one builds it and the others wait.
    """
    folder = root() / kind / key
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_name(f".{key}.lock")).acquire()
    except OSError as error:
        raise BadInput(f"can't write to {folder.parent}: {error.strerror}. Set RAYBENCH_CACHE to a folder.") from None
    with lock:
        if not folder.is_dir():
            partial = folder.with_name(f".{key}.partial")
            shutil.rmtree(partial, ignore_errors=True)  # a killed process may have left it
            partial.mkdir()
            try:
                build(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder
