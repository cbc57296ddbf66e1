"""Writes and uploads one checkpoint in a thread, while training or evaluation goes on."""

import threading
import time
from typing import Any

from raybench.storage.stores import FileAccess
from raybench.training import footprint
from raybench.training.checkpoints import Snapshot, flatten

# A copy that only a background write needs may take this share of a worker's part of the host's memory.
SPARE_MEMORY_SHARE = 0.1


def has_memory_for(state: Any, processes_on_host: int) -> bool:
    """Tensors on a device don't count, since a write in the foreground copies them to the host too."""
    size = sum(tensor.nbytes for tensor in flatten(state)[1].values() if tensor.is_cpu)
    return size <= SPARE_MEMORY_SHARE * footprint.machine_memory() / processes_on_host


class BackgroundWrite:
    """Takes a snapshot at once, in the caller's thread. Its own thread touches no device, and frees the snapshot."""

    def __init__(self, state: Any, files: FileAccess, name: str, *, copy: bool) -> None:
        """Without `copy`, the caller must leave the state's tensors on the host as they are until this has ended."""
        started = time.perf_counter()
        self.error: Exception | None = None
        self._snapshot = Snapshot.of(state, copy=copy)
        self._ended = threading.Event()
        threading.Thread(target=self._write, args=(files, name), name="raybench-checkpoint", daemon=True).start()
        self.delay = time.perf_counter() - started  # the seconds for which it has held its caller up

    def _write(self, files: FileAccess, name: str) -> None:
        try:
            with files.writing(name) as path:
                self._snapshot.write(path)
                del self._snapshot  # before the upload
        except Exception as error:
            self.error = error
        finally:
            self._ended.set()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def wait(self, seconds: float | None = None) -> None:
        started = time.perf_counter()
        self._ended.wait(seconds)
        self.delay += time.perf_counter() - started
