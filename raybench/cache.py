"""What is built once and kept: downloads, corpora as they were read, vocabularies and tokens.

Every entry is named by all that determines it, so none is ever stale, and any can be deleted between runs.
"""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from raybench.errors import BadInput


def root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "raybench"
    return Path(os.environ.get("RAYBENCH_CACHE") or usual).expanduser().absolute()


def built_once(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """The folder that `build` fills. Of the processes that ask at once, one builds it and the rest wait."""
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
            shutil.rmtree(partial, ignore_errors=True)  # left by a kill
            partial.mkdir()
            try:
                build(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder
