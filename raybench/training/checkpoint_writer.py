"""Reads and writes what one job stores: its checkpoints, the weights that it keeps, and a final's model."""

import socket
import tempfile
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError

from raybench.errors import is_disk_full
from raybench.storage.stores import FileAccess
from raybench.training import checkpoints
from raybench.training.accelerators import Accelerator
from raybench.training.jobs import Job, UpdateBuffer, checkpoint_name, model_name, weights_key


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Paused(Exception):
    """The run's time is up, and the job has saved its place."""


class ModelNotStored(Exception):
    """A final's model could not be stored."""


class CheckpointWriter:
    """Every rank of a slot must make the same calls. Only rank 0 writes."""

    def __init__(
        self, job: Job, files: FileAccess, accelerator: Accelerator, updates: UpdateBuffer, every_seconds: float
    ) -> None:
        self._job = job
        self._key = job.key
        self._files = files
        self._accelerator = accelerator
        self._updates = updates
        self._every_seconds = every_seconds
        self._saved_at = time.monotonic()

    def resume(self, trainer: Stateful) -> None:
        """Loads the checkpoint that the job starts from. If that can't be read, the trainer stays at step 0."""
        if not self._job.start:
            return
        name = checkpoint_name(self._key, self._job.start)
        state = self._load(name)
        if state is not None:
            trainer.load_state_dict(state)
        else:
            self._updates.pending.step = 0
            self._updates.pending.unreadable = True
            self._updates.pending.warnings.append(f"The checkpoint {name} is missing or torn. It is trained again.")

    def _load(self, name: str) -> dict[str, Any] | None:
        """Returns None on every rank if any of them can't read the file."""
        try:
            with self._files.reading(name) as path:
                state = checkpoints.load(path)
        except OSError:
            state = None
        return state if all(self._accelerator.all_gather(state is not None)) else None

    def kept_weights(self, step: int) -> dict[str, Any] | None:
        self._updates.heartbeat()
        return self._load(checkpoint_name(weights_key(self._job.recipe.training), step))

    def keep_weights(self, state: dict[str, Any], step: int) -> None:
        """Stores an evaluated state. It only saves time, so no error stops the job, not even a full disk."""
        if self._accelerator.rank > 0:
            return
        name = checkpoint_name(weights_key(self._job.recipe.training), step)
        with suppress(OSError, SafetensorError), self._files.writing(name) as path:
            checkpoints.save(state, path)

    def after_step(self, trainer: Stateful, step: int) -> None:
        """Sends a heartbeat, and saves if a timed checkpoint is due and the driver has room. May raise `Paused`."""
        updates = self._updates
        from_rank_0 = self._accelerator.broadcast
        updates.pending.step = step
        updates.heartbeat()
        is_due = updates.told_to_pause or time.monotonic() - self._saved_at > self._every_seconds
        if not from_rank_0(is_due):
            return
        if from_rank_0(updates.flush(asks_to_save=True).save):
            self.save(trainer, step)
            updates.flush(saved=True)
        self._saved_at = time.monotonic()
        if from_rank_0(updates.told_to_pause):
            raise Paused

    def save(self, trainer: Stateful, step: int) -> None:
        state = trainer.state_dict()
        if self._accelerator.rank > 0:
            return
        try:
            with self._files.writing(checkpoint_name(self._key, step)) as path:
                checkpoints.save(state, path)
        except (OSError, SafetensorError) as error:
            if is_disk_full(error):
                raise
            self._updates.pending.warnings.append(f"{socket.gethostname()} could not store a checkpoint: {error}.")

    def save_model(self, write: Callable[[Path], None]) -> None:
        """Stores the folder that `write` fills as one zip file, so that it is there whole or not at all."""
        if self._accelerator.rank > 0:
            return
        try:
            with tempfile.TemporaryDirectory(prefix="raybench-") as folder:
                write(Path(folder))
                with self._files.writing(model_name(self._key)) as path, zipfile.ZipFile(path, "w") as archive:
                    for file in sorted(Path(folder).rglob("*")):
                        archive.write(file, file.relative_to(folder))
        except OSError as error:
            raise ModelNotStored(f"{socket.gethostname()} could not store a model: {error}") from error
