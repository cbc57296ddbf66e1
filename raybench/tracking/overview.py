"""The run that has an experiment's spec, report and best models, and its child, which has the journal."""

import hashlib
import time
import zlib
from collections.abc import Mapping
from pathlib import Path

from raybench.spec.protocol import notice
from raybench.tracking import blocks, database, names
from raybench.tracking.outline import Outline
from raybench.tracking.store import Held, MlflowStore, now

OVERVIEW, COPY = "experiment", "journal"  # the kinds of its two runs
COPY_EVERY_SECONDS = 15
_MOST_NOTE = 4900  # characters


class Overview:
    def __init__(self, store: MlflowStore, outline: Outline) -> None:
        self._store, self._outline, self._folder = store, outline, outline.folder
        run = self._adopt(OVERVIEW, f"{outline.start.name}: report, spec and models")
        self._id, self._tags, self._copied_at = run.id, dict(run.tags), -float("inf")
        self._adopt_copy()
        store.set_status(run.id, "RUNNING")
        protocol = {"protocol": said.partition(":")[0].lower()} if (said := notice(outline.start.spec)) else {}
        store.log(run.id, tags={"status": "running", names.LEVEL: "", **protocol})

    def _adopt(self, kind: str, name: str) -> Held:
        found = sorted(self._store.runs({"kind": kind}), key=lambda run: -len(run.tags))
        for run in found:
            names.check_format(run.tags, "this experiment in MLflow")
        for twin in found[1:]:
            self._store.discard(twin.id)
        return found[0] if found else Held(self._store.create(name, {"kind": kind}, now()), "RUNNING", now(), {})

    def _adopt_copy(self) -> None:
        copy = self._adopt(COPY, "journal, for raybench report")
        self._copy_id, (self._copied, self._checksum) = copy.id, self._held_already(copy.tags)
        if (copy.tags.get(names.PARENT_RUN), copy.status) != (self._id, "FINISHED"):
            self._store.log(copy.id, tags={names.PARENT_RUN: self._id})
            self._store.set_status(copy.id, "FINISHED")

    @property
    def ids(self) -> tuple[str, str]:
        return self._id, self._copy_id

    def _held_already(self, tags: Mapping[str, str]) -> tuple[int, int]:
        """The bytes that MLflow has, and their checksum. (0, 0) if this journal doesn't start with those bytes."""
        copied, checksum = int(tags.get(blocks.COPIED, 0)), 0
        with self._folder.journal.open("rb") as file:
            for start in range(0, copied, blocks.BLOCK):
                checksum = zlib.crc32(file.read(min(blocks.BLOCK, copied - start)), checksum)
        return (copied, checksum) if str(checksum) == tags.get(blocks.CHECKSUM) else (0, 0)

    def check(self) -> None:
        """Raises if the store was emptied, which nothing else would notice of runs that have ended."""
        if not self._store.has(self._id):
            raise LookupError("the experiment's runs were deleted")

    def copy_journal(self, *, at_once: bool = False) -> None:
        end = self._outline.bytes_read
        if not at_once and time.monotonic() - self._copied_at < COPY_EVERY_SECONDS:
            return
        self.check()
        with self._folder.journal.open("rb") as file:
            while self._copied < end:
                start = file.seek(self._copied // blocks.BLOCK * blocks.BLOCK)
                block = file.read(min(blocks.BLOCK, end - start))
                self._checksum = zlib.crc32(block[self._copied - start :], self._checksum)
                self._copied = min(start + blocks.BLOCK, end)
                marks = {blocks.COPIED: str(self._copied), blocks.CHECKSUM: str(self._checksum)}
                self._store.log(self._copy_id, tags=blocks.encode(start // blocks.BLOCK, block) | marks)
        self._copied_at = time.monotonic()

    @property
    def _finished(self) -> bool:
        return all(cell in self._outline.searches for cell in self._outline.start.cells)

    def close(self, *, level: bool) -> None:
        finished = self._finished and level
        tags = {"status": "completed" if finished else "interrupted"}
        if (summary := self._folder.report / "summary.md").exists():
            tags[names.NOTE] = summary.read_text("utf-8", "replace").partition("\n## Tables")[0][:_MOST_NOTE]
        self._store.log(self._id, tags=tags)
        self._store.set_status(self._id, "FINISHED" if finished else "KILLED")
        self._adopt_copy()  # a request that came late may have put back an older block
        self.copy_journal(at_once=True)

    def upload(self) -> None:
        """Only what has changed. Models are large, so they wait until the experiment is finished."""
        folder = self._folder
        self._upload(folder.spec, folder.spec)
        self._upload(folder.report, folder.report / "index.html")
        for model in folder.models.glob("*") if self._finished else ():
            self._upload(model, model / "origin.json")
        self._store.log(self._id, tags={names.LEVEL: database.level_mark(self._outline.bytes_read)})

    def _upload(self, path: Path, witness: Path) -> None:
        """`witness` is a file that changes whenever the path does."""
        if not witness.exists():
            return
        place = path.relative_to(self._folder.root).as_posix()
        tag, digest = names.key(f"raybench.has.{place}"), hashlib.sha256(witness.read_bytes()).hexdigest()[:16]
        if self._tags.get(tag) != digest or self._store.uploads_are_free:
            self._store.upload(self._id, path, place)
            self._store.log(self._id, tags={tag: digest})
