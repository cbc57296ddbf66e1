"""Keeps a copy of a results folder in `resources.storage`, from which another machine can resume."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raybench.errors import BadSpec, RaybenchError
from raybench.results.folder import ORIGIN, ResultsFolder
from raybench.storage.stores import Directory, FileStore

EVERY_SECONDS = 20
STOP_SECONDS = 5  # the longest wait for the last sync after Ctrl-C

_KEY = "resources.storage"
_MODEL_FOLDERS = ("models/", "earlier_models/")

log = logging.getLogger(__name__)


class StorageSync:
    """Syncs a results folder with its copy in `storage`, which `label` names in messages.

    The copy is itself a results folder. It lacks the logs, and MLflow's store, which is rebuilt from the journal.
    """

    def __init__(self, folder: ResultsFolder, storage: FileStore, label: str) -> None:
        self.folder = folder
        self.store = storage.below(folder.root.name)
        self.label = f"{label.partition('?')[0].rstrip('/')}/{folder.root.name}"
        self.conflict: RaybenchError | None = None  # the error to raise, once another run is found to write there too
        self._journal = folder.journal.name
        self._journal_sizes: set[int | None] = set()  # the copy has one of these, if only this run writes to it
        self._sent: dict[str, tuple[int, int]] = {}  # by name: the size and mtime of each file as it was sent

    def newer_journal(self) -> bytes | None:
        """Returns the copy's journal if that is ahead of the folder's. Refuses a copy that isn't this folder's.

        It writes nothing, to the folder or to the copy.
        """
        if isinstance(self.store, Directory):
            there = self.store.root.resolve()
            here = self.folder.root.resolve()
            if there.is_relative_to(here) or here.is_relative_to(there):
                raise BadSpec(_KEY, f"the copy {there} would overlap the results folder. Give another folder.")
        if self.store.size(self._journal) is None:
            if self.store.sizes():
                raise BadSpec(_KEY, f"{self.label} holds files that raybench didn't write. Give --out another name.")
            return None
        with self.store.reading(self._journal) as path:
            copied = _whole_lines(path)
        own = _whole_lines(self.folder.journal) if self.folder.journal.exists() else b""
        if own.startswith(copied):
            return None
        if not copied.startswith(own):
            raise BadSpec(
                _KEY,
                f"{self.label} and {self.folder.root} hold different runs. Give --out another name for a new run, "
                "or move that folder away to go on from the copy.",
            )
        return copied

    def restore(self) -> None:
        """Downloads the copy into the folder, if the copy is ahead."""
        copied = self.newer_journal()
        sizes = self.store.sizes()
        self._journal_sizes = {sizes.get(self._journal)}
        if copied is not None:
            log.info("Resuming from the copy in %s.", self.label)
            if not _whole_lines(self.folder.journal):
                # Its first row shows whose folder this is, if the download is cut short.
                self.folder.journal.write_bytes(copied[: copied.index(b"\n") + 1])
            self._download(sizes)
        local = self._files()  # a file in outputs/ never changes, and there are too many to send at every start
        self._sent = {name: local[name] for name in local.keys() & sizes.keys() if name.startswith("outputs/")}

    def _download(self, sizes: dict[str, int]) -> None:
        """Downloads the outputs and the complete models, each with its origin.json last, and then the journal."""
        local = Directory(self.folder.root)
        models = tuple(
            name.removesuffix(ORIGIN) for name in sizes if name.startswith(_MODEL_FOLDERS) and ORIGIN in name
        )
        names = [name for name in sizes if name.startswith(("outputs/", *models)) and ".." not in name.split("/")]
        for name in [*sorted(names, key=lambda name: name.endswith(ORIGIN)), self._journal]:
            with local.writing(name) as path:
                self.store.fetch(name, path)

    def _files(self) -> dict[str, tuple[int, int]]:
        """Returns the size and mtime of each file that belongs in the copy, apart from the journal, by name."""
        folder = self.folder
        found = {}
        roots = folder.outputs, folder.earlier_models, folder.models, folder.report
        trees = (path for root in roots for path in root.rglob("*"))
        for path in (folder.spec, folder.best_spec, folder.trials, folder.results, *trees):
            if path.is_file() and not path.name.startswith("."):
                stat = path.stat()
                found[path.relative_to(folder.root).as_posix()] = stat.st_size, stat.st_mtime_ns
        return found

    def update(self) -> None:
        """Uploads what has changed. The journal goes last, so that the files it refers to are already there.

        The very first update sends the journal alone, which marks the copy as this run's.
        """
        size = self.store.size(self._journal)
        if size not in self._journal_sizes:
            self.conflict = RaybenchError(f"another run writes to {self.label}. Stop one, or give --out another name.")
            return
        journal = _whole_lines(self.folder.journal)
        if size is not None:
            self._send_files()
        if len(journal) != size:
            self._journal_sizes = {size, len(journal)}  # a write that seems to fail may still have arrived
            with self.store.writing(self._journal) as path:
                path.write_bytes(journal)
            self._journal_sizes = {len(journal)}

    def _send_files(self) -> None:
        """Uploads the changed files."""
        changed = {name: state for name, state in self._files().items() if self._sent.get(name) != state}
        # An earlier model must be whole in the copy before the files of its successor overwrite it there.
        earlier = {name: state for name, state in changed.items() if name.startswith("earlier_models/")}
        self._send(earlier)
        self._send({name: state for name, state in changed.items() if name not in earlier})

    def _send(self, changed: dict[str, tuple[int, int]]) -> None:
        """A model's origin.json is deleted first and sent last, so that the model is incomplete meanwhile."""
        origins = [name for name in changed if name.startswith(_MODEL_FOLDERS) and name.endswith(ORIGIN)]
        for name in origins:
            self.store.delete(name)
        for name in [*(name for name in changed if name not in origins), *origins]:
            if name in origins and self._files().get(name) != changed[name]:
                continue  # a better model has replaced it meanwhile
            self.store.store(self.folder.root / name, name)
            self._sent[name] = changed[name]

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """Syncs the copy from a thread during the block, and once more at its end. An outage only causes a warning."""
        ending = threading.Event()

        def sync_repeatedly() -> None:
            in_sync = True
            last = False
            while not (last or self.conflict):
                last = ending.wait(EVERY_SECONDS)
                try:
                    self.update()
                    in_sync = True
                except OSError as error:
                    if in_sync or last:
                        remedy = "Repeat the command to sync it" if last else "Training goes on"
                        log.warning("The copy in %s is behind: %s. %s.", self.label, error, remedy)
                    in_sync = False

        thread = threading.Thread(target=sync_repeatedly, daemon=True)
        thread.start()
        timeout = None
        try:
            yield
        except KeyboardInterrupt:
            timeout = STOP_SECONDS
            raise
        finally:
            ending.set()
            thread.join(timeout)


def _whole_lines(path: Path) -> bytes:
    """Returns a file's content without a last line that is still being written."""
    content = path.read_bytes()
    return content[: content.rfind(b"\n") + 1]
