"""The folder of `raybench train --out`. It holds a checkpoint while the training lasts, and then the model."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from raybench.engine.best_models import flush_to_disk, has_whole_weights
from raybench.errors import BadInput, RaybenchError, is_disk_full
from raybench.results.folder import ORIGIN, check_local, check_within, read_origin, write_atomically
from raybench.results.rows import Final
from raybench.spec import loading
from raybench.spec.changes import conflicts
from raybench.spec.experiment import ExperimentSpec
from raybench.storage.stores import Directory

if TYPE_CHECKING:
    from raybench.training.checkpoint_writer import Stateful

UNFINISHED = "unfinished-training"  # the subfolder that holds all but the finished model
_SPEC = "spec.yaml"
_KEY = "trained"  # in the origin file: the digest of all that determined the training
_SAVING_SHARE = 0.05  # of the time: the most that the checkpoints at evaluations may take


class ModelFolder:
    """Keeps one training, which is known by a key. It replaces no file of another training, or of the user's."""

    def __init__(self, root: str | Path) -> None:
        """Raises `BadInput` if the folder holds anything but a training of `raybench train`."""
        check_local(root)
        self.root = Path(root).expanduser().absolute()
        self._work = self.root / UNFINISHED
        self._key = ""
        self._saved_at = time.monotonic()
        self._seconds_to_save = 0.0
        if self.root.exists() and not self.root.is_dir():
            raise BadInput(f"{self.root} is a file. Give --out a folder.")
        check_within(self.root, [self._work, *self._work.rglob("*")])
        is_ours = self._work.is_dir() or _KEY in read_origin(self.root)
        if self.root.exists() and any(self.root.iterdir()) and not is_ours:
            raise BadInput(f"{self.root} holds files that `raybench train` didn't write. Give --out a new folder.")

    @contextmanager
    def claimed(self, key: str, spec: ExperimentSpec) -> Iterator[None]:
        """Keeps other processes out, and refuses a folder that has the model or checkpoint of another training."""
        self._key = key
        try:
            self._work.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self._work / "lock").acquire(blocking=False)
        except Timeout:
            raise BadInput(f"another training is using {self.root}. Wait for it, or give another --out.") from None
        except OSError as error:
            raise BadInput(f"can't write to {self.root}: {error.strerror}. Give another --out.") from None
        with lock, self._full_disk_explained():
            try:
                self._refuse_another(spec)
                write_atomically(self._work / _SPEC, loading.to_yaml(spec))
                self._saved_at = time.monotonic()
                yield
            finally:
                is_empty = set(self.root.iterdir()) == {self._work} and not self._checkpoint_keys()
                if is_empty or _KEY in read_origin(self.root):
                    shutil.rmtree(self._work, ignore_errors=True)

    def _checkpoint_keys(self) -> list[str]:
        return [path.stem for path in self._work.glob("*.safetensors")]

    def _refuse_another(self, spec: ExperimentSpec) -> None:
        if read_origin(self.root).get(_KEY, self._key) != self._key:
            what, its_spec = "another model", self.root / _SPEC
        elif set(self._checkpoint_keys()) - {self._key}:
            what, its_spec = "another training, which is unfinished", self._work / _SPEC
        else:
            return
        differences: list[str] = []
        with suppress(BadInput):
            differences = list(conflicts(loading.load(its_spec).model_copy(update={"name": spec.name}), spec))
        cause = "; ".join(differences[:4]) or "its data, pretrained model or code differ"
        raise BadInput(f"{self.root} holds {what}: {cause}. Give --out a new folder, or delete that one.")

    @contextmanager
    def _full_disk_explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_disk_full(error):
                raise
            raise RaybenchError(f"the disk is full at {self.root}. Make room. The same command resumes.") from None

    def finished(self) -> Final | None:
        """Returns the result of this training, if its model is here already."""
        origin = read_origin(self.root)
        if _KEY not in origin:
            return None
        if not has_whole_weights(self.root, origin):
            raise BadInput(f"the weights in {self.root} are missing or changed. Give --out a new folder.")
        return Final.model_validate(origin | {"key": origin["final"]})

    @property
    def _checkpoint(self) -> Path:
        return self._work / f"{self._key}.safetensors"

    def resume(self, trainer: "Stateful") -> None:
        """Loads the checkpoint, if there is a whole one."""
        from raybench.training import checkpoints

        state = checkpoints.load(self._checkpoint)
        if state is not None:
            trainer.load_state_dict(state)

    def save_if_older(self, trainer: "Stateful", seconds: float) -> None:
        """Takes a checkpoint if the last is older than that."""
        from raybench.training import checkpoints

        started = time.monotonic()
        if started - self._saved_at >= seconds:
            with Directory(self._work).writing(self._checkpoint.name) as path:
                checkpoints.save(trainer.state_dict(), path)
                flush_to_disk(path.parent)  # it replaces the only other
            self._saved_at = time.monotonic()
            self._seconds_to_save = self._saved_at - started

    def save_if_cheap(self, trainer: "Stateful") -> None:
        """Takes a checkpoint unless that would take much of the time since the last."""
        self.save_if_older(trainer, self._seconds_to_save / _SAVING_SHARE)

    def keep(self, write_model: Callable[[Path], None], final: Final, notes: dict[str, Any]) -> None:
        """Puts the model in place. Its origin file, with the `notes`, comes last and marks it as whole."""
        staged = self._work / "model"
        shutil.rmtree(staged, ignore_errors=True)
        write_model(staged)
        shutil.copyfile(self._work / _SPEC, staged / _SPEC)
        flush_to_disk(staged)
        origin = notes | {_KEY: self._key, "final": final.key} | final.model_dump(exclude={"kind", "key", "by_pair"})
        origin["files"] = {path.name: path.stat().st_size for path in sorted(staged.iterdir())}
        for path in sorted(staged.iterdir()):
            if path.is_dir():  # an attempt that was killed may have moved it already
                shutil.rmtree(self.root / path.name, ignore_errors=True)
            else:
                path.chmod(staged.stat().st_mode & 0o666)  # safetensors makes its files the owner's alone
            path.replace(self.root / path.name)
        write_atomically(self.root / ORIGIN, json.dumps(origin, indent=2) + "\n")

    def discard_checkpoint(self) -> None:
        self._checkpoint.unlink(missing_ok=True)
