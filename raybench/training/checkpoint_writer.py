"""Reads and writes what one job keeps: its checkpoints, and a final's model."""

import socket
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError

from raybench.errors import is_disk_full
from raybench.storage.stores import FileAccess
from raybench.training import checkpoints
from raybench.training.accelerators import Accelerator
from raybench.training.jobs import Job, checkpoint_name, model_name
from raybench.training.update_queue import UpdateQueue


class Resumable(Protocol):
    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class Paused(Exception):
    """The run's time is up, and the job has saved its place."""


class ModelNotStored(Exception):
    """A final's model could not be stored."""


class CheckpointWriter:
    """Every worker of a slot must make the same calls. Only the first writes."""

    def __init__(
        self, job: Job, disk: FileAccess, accelerator: Accelerator, updates: UpdateQueue, every: float
    ) -> None:
        self._job, self._disk, self._accelerator, self._updates, self._every = job, disk, accelerator, updates, every
        self._key = job.key
        self._saved_at = time.monotonic()

    def resume(self, training: Resumable) -> None:
        """It stays at step 0 if the checkpoint can't be read."""
        if not self._job.start:
            return
        name = checkpoint_name(self._key, self._job.start)
        try:
            with self._disk.reading(name) as path:
                state = checkpoints.load(path)
        except OSError:
            state = None
        if all(self._accelerator.gather(state is not None)) and state is not None:
            training.restore(state)
        else:
            self._updates.update.step = 0
            self._updates.update.unreadable = True
            self._updates.update.warnings.append(f"The checkpoint {name} is missing or torn. It is trained again.")

    def after_step(self, training: Resumable, step: int) -> None:
        """Saves when it is time to, and the driver has room."""
        updates, agree = self._updates, self._accelerator.agree
        updates.update.step = step
        updates.beat()
        if not agree(updates.told_to_pause or time.monotonic() - self._saved_at > self._every):
            return
        if agree(updates.flush(asks_to_save=True).save):
            self.save(training, step)
            updates.flush(saved=True)
        self._saved_at = time.monotonic()
        if agree(updates.told_to_pause):
            raise Paused

    def save(self, training: Resumable, step: int) -> None:
        state = training.state()
        try:
            if self._accelerator.rank == 0:
                with self._disk.writing(checkpoint_name(self._key, step)) as path:
                    checkpoints.save(state, path)
        except (OSError, SafetensorError) as error:
            if is_disk_full(error):
                raise
            self._updates.update.warnings.append(f"{socket.gethostname()} could not store a checkpoint: {error}.")

    def save_model(self, write: Callable[[Path], None]) -> None:
        """As one file, so that it too is there whole or not at all."""
        if self._accelerator.rank:
            return
        try:
            with tempfile.TemporaryDirectory(prefix="raybench-") as folder:
                write(Path(folder))
                with self._disk.writing(model_name(self._key)) as path, zipfile.ZipFile(path, "w") as archive:
                    for file in sorted(Path(folder).rglob("*")):
                        archive.write(file, file.relative_to(folder))
        except OSError as error:
            raise ModelNotStored(f"{socket.gethostname()} could not store a model: {error}") from error
