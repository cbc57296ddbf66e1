"""Reads and writes what one job stores: its checkpoints, the weights that it keeps, and a final's model."""

import socket
import tempfile
import time
import zipfile
from collections.abc import Callable, MutableSequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from safetensors import SafetensorError

from raybench.errors import is_disk_full
from raybench.storage.stores import FileAccess
from raybench.training import checkpoints
from raybench.training.accelerators import Accelerator
from raybench.training.background_write import BackgroundWrite, has_memory_for
from raybench.training.jobs import LAST_WRITE_SECONDS, Job, UpdateBuffer, checkpoint_name, model_name, weights_key


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Paused(Exception):
    """The run's time is up, and the job has saved its place."""


class ModelNotStored(Exception):
    """A final's model could not be stored."""


_Purpose = Literal["timed", "end of segment", "kept weights"]


class _Underway(NamedTuple):
    write: BackgroundWrite
    purpose: _Purpose
    step: int


class CheckpointWriter:
    """Every rank of a slot must make the same calls. Only rank 0 writes.

    It writes in the background, one file at a time, so the host holds one snapshot at most.
    """

    def __init__(
        self,
        job: Job,
        files: FileAccess,
        accelerator: Accelerator,
        updates: UpdateBuffer,
        every_seconds: float,
        seconds_to_keep: MutableSequence[float],
    ) -> None:
        """It appends to `seconds_to_keep` how long each write of kept weights has held the job up."""
        self._job = job
        self._key = job.key
        self._files = files
        self._accelerator = accelerator
        self._updates = updates
        self._every_seconds = every_seconds
        self._seconds_to_keep = seconds_to_keep
        self._seconds_to_copy = 0.0  # the latest kept weights to the host
        self._saved_at = time.monotonic()
        self._underway: _Underway | None = None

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

    def keep_weights(self, evaluated_state: Callable[[], dict[str, Any]], step: int) -> None:
        """Stores an evaluated state. It only saves time, so no error stops the job, not even a full disk."""
        self._finish_and_report()
        started = time.perf_counter()
        state = evaluated_state()
        self._seconds_to_copy = time.perf_counter() - started
        self._start(state, "kept weights", step)

    def after_step(self, trainer: Stateful, step: int) -> None:
        """Sends a heartbeat, and saves if a timed checkpoint is due and the driver has room. May raise `Paused`."""
        updates = self._updates
        from_rank_0 = self._accelerator.broadcast
        updates.pending.step = step
        if self._underway and self._underway.write.has_ended:
            self._finish_and_report()
        updates.heartbeat()
        is_due = updates.told_to_pause or time.monotonic() - self._saved_at > self._every_seconds
        if not from_rank_0(is_due):
            return
        self._finish_and_report()  # so that the driver drops the checkpoint before the last, and has its room
        if from_rank_0(updates.flush(asks_to_save=True).save):
            self._start(trainer.state_dict(), "timed", step)
        self._saved_at = time.monotonic()
        if from_rank_0(updates.told_to_pause):
            raise Paused

    def save(self, trainer: Stateful, step: int) -> None:
        """Stores the checkpoint that a segment ends with."""
        self._finish_and_report()
        self._start(trainer.state_dict(), "end of segment", step)

    def _start(self, state: dict[str, Any], purpose: _Purpose, step: int) -> None:
        if self._accelerator.rank > 0:
            return
        self._updates.check_not_crowded()
        is_weights = purpose == "kept weights"  # which are a copy already
        name = checkpoint_name(weights_key(self._job.recipe.training) if is_weights else self._key, step)
        in_background = has_memory_for(state, self._accelerator.processes_on_host)
        write = BackgroundWrite(state, self._files, name, copy=in_background and not is_weights)
        self._underway = _Underway(write, purpose, step)
        if not in_background:
            self._finish_and_report()

    def _finish_and_report(self) -> None:
        self.finish()
        if self._updates.pending.saved:
            self._updates.flush()

    def finish(self) -> None:
        """Waits for the write that is under way, and puts its outcome into the next update. A full disk raises."""
        if self._underway is None:
            return
        write, purpose, step = self._underway
        write.wait()
        self._underway = None
        error = write.error
        if error and not isinstance(error, OSError | SafetensorError):
            raise error
        if purpose == "kept weights":
            self._seconds_to_keep.append(self._seconds_to_copy + write.delay)
            return
        if error and is_disk_full(error):
            raise error
        if error:
            self._updates.pending.warnings.append(f"{socket.gethostname()} could not store a checkpoint: {error}.")
        if purpose == "timed":
            self._updates.pending.saved = step

    def let_write_end(self) -> None:
        """Gives the write that is under way time to end, for a job that is cut short. Any thread may call it."""
        underway = self._underway
        if underway:
            underway.write.wait(LAST_WRITE_SECONDS)

    def save_model(self, write: Callable[[Path], None]) -> None:
        """Stores the folder that `write` fills as one zip file, so that it is there whole or not at all."""
        self._finish_and_report()
        if self._accelerator.rank > 0:
            return
        self._updates.check_not_crowded()
        try:
            with tempfile.TemporaryDirectory(prefix="raybench-") as folder:
                write(Path(folder))
                with self._files.writing(model_name(self._key)) as path, zipfile.ZipFile(path, "w") as archive:
                    for file in sorted(Path(folder).rglob("*")):
                        archive.write(file, file.relative_to(folder))
        except OSError as error:
            raise ModelNotStored(f"{socket.gethostname()} could not store a model: {error}") from error
