"""The layout of a results folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from raybench.errors import BadInput


class Folder:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser().absolute()
        self.spec = self.root / "spec.yaml"
        self.journal = self.root / "journal.jsonl"
        self.trials = self.root / "trials.csv"
        self.results = self.root / "results.csv"
        self.mlflow = self.root / "mlflow.db"
        self.models = self.root / "models"
        self.outputs = self.root / "outputs"
        self.checkpoints = self.root / "checkpoints"
        self.report = self.root / "report"
        self.logs = self.root / "logs"

    def check_usable(self) -> None:
        """Refuses a place that holds someone else's files."""
        if self.root.exists() and not self.root.is_dir():
            raise BadInput(f"{self.root} is a file. Give --out a folder.")
        if self.root.exists() and not self.journal.exists() and any(self.root.iterdir()):
            raise BadInput(f"{self.root} holds files that raybench didn't write. Give --out a new folder.")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Creates the folder, and keeps other runs out of it."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            self.journal.touch()
            self.logs.mkdir(exist_ok=True)
            lock = FileLock(self.logs / "run.lock").acquire(blocking=False)
        except Timeout:
            raise BadInput(f"another run is using {self.root}. Wait for it, or give another --out.") from None
        except OSError as error:
            raise BadInput(f"can't write to {self.root}: {error.strerror}. Give another --out.") from None
        with lock:
            yield


def write_whole(path: Path, content: str | bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    partial.replace(path)
