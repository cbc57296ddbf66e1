"""Names the files of a results folder, and guards what is written to it."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from raybench.errors import BadInput
from raybench.results.rows import ROW

JOURNAL = "journal.jsonl"
ORIGIN = "origin.json"  # in a saved model: where it came from. It is written last, so it marks the model as whole
_HEADER = b'{"kind":"journal","format":'  # how a journal of any format starts


class ResultsFolder:
    """The paths in one experiment's results folder, which need not exist yet."""

    def __init__(self, root: str | Path) -> None:
        check_local(root)
        self.root = Path(root).expanduser().absolute()
        self.spec = self.root / "spec.yaml"
        self.journal = self.root / JOURNAL
        self.trials = self.root / "trials.csv"
        self.results = self.root / "results.csv"
        self.best_spec = self.root / "best.yaml"
        self.mlflow = self.root / "mlflow.db"
        self.artifacts = self.root / "mlartifacts"
        self.models = self.root / "models"
        self.earlier_models = self.root / "earlier_models"
        self.outputs = self.root / "outputs"
        self.checkpoints = self.root / "checkpoints"
        self.report = self.root / "report"
        self.tune = self.root / "tune"
        self.logs = self.root / "logs"

    def check_usable(self) -> None:
        """Raises `BadInput` if the path is a file, or a folder that holds someone else's files."""
        if self.root.exists() and not self.root.is_dir():
            raise BadInput(f"{self.root} is a file. Give --out a folder.")
        if self.root.exists() and not self._is_ours():
            raise BadInput(f"{self.root} holds files that raybench didn't write. Give --out a new folder.")
        self.check_contained()

    def _is_ours(self) -> bool:
        """Returns whether the folder is empty or holds a raybench journal."""
        if not self.journal.is_file():
            return not any(self.root.iterdir())
        with self.journal.open("rb") as file:
            start = re.sub(rb"[ \t]", b"", file.read(100))
        # A kill may have come before the first row was whole, and then there is nothing else yet.
        only_begun = _HEADER.startswith(start) and set(self.root.iterdir()) <= {self.journal, self.logs}
        return start.startswith(_HEADER) or only_begun or self._has_an_early_row()

    def _has_an_early_row(self) -> bool:
        """Returns whether one of the first lines is a valid row. The header may be damaged or deleted."""
        with self.journal.open("rb") as file:
            for line in islice(file, 3):
                with suppress(ValueError):
                    ROW.validate_json(line)
                    return True
        return False

    def check_contained(self) -> None:
        """Raises `BadInput` if a link leads out of the folder. Call it before writing there."""
        ours = [path for path in vars(self).values() if path != self.root]
        check_within(self.root, ours)
        for path in ours:
            for parent, folders, files in os.walk(path):
                check_within(self.root, (Path(parent, name) for name in folders + files))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Creates the folder, and keeps other runs out of it."""
        self.check_usable()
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
            self._remove_partials()
            yield

    def _remove_partials(self) -> None:
        """Deletes the temporary files of `write_atomically` whose process is dead. A live one may be a report's."""
        for path in chain(self.root.glob(".*"), self.outputs.glob(".*"), self.report.rglob(".*")):
            found = re.fullmatch(r"\..+\.(\d{1,9})\.partial", path.name)
            if found and not psutil.pid_exists(int(found[1])):
                path.unlink(missing_ok=True)


def read_origin(model: Path) -> dict[str, Any]:
    """Returns what a saved model's origin file says, or nothing if it is missing or damaged."""
    try:
        return dict(json.loads((model / ORIGIN).read_text("utf-8")))
    except (OSError, ValueError, TypeError):
        return {}


def check_local(location: str | Path) -> None:
    """Raises `BadInput` if the location is a URL, such as a bucket's."""
    remote = re.match(r"([a-z][a-z0-9]+):/", str(location))  # a Path has lost the second slash
    if remote:
        raise BadInput(
            f"{remote[1]}://… is not a folder on this machine. Give a local one. "
            f"For a run to keep a copy in a bucket, add --set resources.storage={remote[1]}://…"
        )


def check_within(root: Path, paths: Iterable[Path]) -> None:
    """Raises `BadInput` if one of the paths is a link that leads out of `root`.

    A folder may come from anybody, and writing through such a link could change any of the user's files.
    """
    for path in paths:
        if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
            raise BadInput(f"{path} is a link that leads out of {root}. Remove it, or put a copy in its place.")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Writes a file so that readers see the old content or the new, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.unlink(missing_ok=True)  # it could be a link
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
