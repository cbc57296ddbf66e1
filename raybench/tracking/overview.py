"""The two runs that stand for a whole experiment. One has its spec, report and models, and its child has the journal.

The journal is kept in tags, so that a report can be made from MLflow alone. As an artifact it would be lost to anyone
who has only the database, or no key to the artifact store. Reading the trials' runs back would take minutes.
"""

import base64
import hashlib
import math
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from raybench.results.index import FolderIndex
from raybench.spec.protocol import notice
from raybench.tracking import names
from raybench.tracking.store import MlflowStore, StoredRun, now_ms

OVERVIEW_KIND = "experiment"
JOURNAL_KIND = "journal"
COPY_EVERY_SECONDS = 15
BLOCK_BYTES = 2**18  # the journal is compressed in blocks, so that only the last one changes as it grows

_COPIED = "raybench.copied"  # the number of bytes that the blocks hold
_CHECKSUM = "raybench.checksum"  # their CRC-32
_BLOCK_TAG = re.compile(r"raybench\.block\.(\d+)\.\d+")
_BYTES_PER_TAG = 3600  # in base64, that is under the 5,000 characters that every store allows
_MAX_NOTE_CHARACTERS = 4900


def encode_block(number: int, block: bytes) -> dict[str, str]:
    """Returns the tags that hold one block of a journal."""
    compressed = zlib.compress(block)
    pieces = (compressed[start : start + _BYTES_PER_TAG] for start in range(0, len(compressed), _BYTES_PER_TAG))
    return {f"raybench.block.{number:06}.{i:02}": base64.b64encode(piece).decode() for i, piece in enumerate(pieces)}


def decode_journal(tags: Mapping[str, str]) -> bytes:
    """Returns the journal that a run's tags hold, up to the first block that is missing or short."""
    compressed: dict[int, bytes] = defaultdict(bytes)
    for name in sorted(tags):
        match = _BLOCK_TAG.fullmatch(name)
        if match:
            compressed[int(match[1])] += base64.b64decode(tags[name])
    blocks: list[bytes] = []
    while len(blocks) in compressed and (not blocks or len(blocks[-1]) == BLOCK_BYTES):
        # This ignores what follows the stream, such as a tag left by a version of the block that compressed less well.
        blocks.append(zlib.decompressobj().decompress(compressed[len(blocks)], BLOCK_BYTES))
    journal = b"".join(blocks)
    return journal[: int(tags[_COPIED])] if _COPIED in tags else journal  # the rest is left from a longer journal


class Overview:
    """Writes the experiment's run and the journal's run. It finds or creates both, and marks the first as running."""

    def __init__(self, store: MlflowStore, index: FolderIndex) -> None:
        self._store = store
        self._index = index
        self._folder = index.folder
        self._copied_at = -math.inf
        tags = {"status": "running"}
        protocol = notice(index.start.spec)
        if protocol:
            tags["protocol"] = protocol.partition(":")[0].lower()
        self._run = self._find_or_create(OVERVIEW_KIND, f"{index.start.name}: report, spec and models")
        self._open_journal_run()
        if self._run.status != "RUNNING":
            store.set_status(self._run.id, "RUNNING")
        store.log(self._run.id, tags=tags)

    @property
    def run_ids(self) -> tuple[str, str]:
        return self._run.id, self._journal_run_id

    def _find_or_create(self, kind: str, name: str) -> StoredRun:
        """Returns the one run of this kind. Of duplicates, it keeps the one with the most tags."""
        found = sorted(self._store.runs({"kind": kind}), key=lambda run: -len(run.tags))
        for run in found:
            names.check_format(run.tags, "this experiment in MLflow")
        for duplicate in found[1:]:
            self._store.discard(duplicate.id)
        if found:
            return found[0]
        start_ms = now_ms()
        return StoredRun(self._store.create_run(name, {"kind": kind}, start_ms), "RUNNING", start_ms, {})

    def _open_journal_run(self) -> None:
        run = self._find_or_create(JOURNAL_KIND, names.JOURNAL_RUN)
        self._journal_run_id = run.id
        self._copied, self._checksum = self._already_copied(run.tags)
        if run.tags.get(names.PARENT_RUN) != self._run.id or run.status != "FINISHED":
            self._store.log(run.id, tags={names.PARENT_RUN: self._run.id})
            self._store.set_status(run.id, "FINISHED")

    def _already_copied(self, tags: Mapping[str, str]) -> tuple[int, int]:
        """Returns how many bytes MLflow has and their checksum, or (0, 0) if the journal doesn't start with them."""
        copied = int(tags.get(_COPIED, 0))
        checksum = 0
        with self._folder.journal.open("rb") as file:
            for start in range(0, copied, BLOCK_BYTES):
                checksum = zlib.crc32(file.read(min(BLOCK_BYTES, copied - start)), checksum)
        return (copied, checksum) if str(checksum) == tags.get(_CHECKSUM) else (0, 0)

    def copy_journal(self, *, at_once: bool = False) -> None:
        """Copies the journal's new rows, unless that was done within the last `COPY_EVERY_SECONDS`."""
        if not at_once and time.monotonic() - self._copied_at < COPY_EVERY_SECONDS:
            return
        self._store.check_exists(self._run.id)  # nothing else would notice that runs which have ended are gone
        end = self._index.bytes_read
        with self._folder.journal.open("rb") as file:
            while self._copied < end:
                number = self._copied // BLOCK_BYTES
                start = file.seek(number * BLOCK_BYTES)
                block = file.read(min(BLOCK_BYTES, end - start))
                self._checksum = zlib.crc32(block[self._copied - start :], self._checksum)
                self._copied = min(start + BLOCK_BYTES, end)
                progress = {_COPIED: str(self._copied), _CHECKSUM: str(self._checksum)}
                self._store.log(self._journal_run_id, tags=encode_block(number, block) | progress)
        self._copied_at = time.monotonic()

    @property
    def experiment_is_finished(self) -> bool:
        return all(self._index.search(cell) for cell in self._index.start.cells)

    def close(self, *, synced: bool) -> None:
        """Ends the experiment's run, with the report's answer as its description."""
        completed = self.experiment_is_finished and synced
        tags = {"status": "completed" if completed else "interrupted"}
        summary = self._folder.report / "summary.md"
        if summary.exists():
            answer = summary.read_text("utf-8", "replace").partition("\n## Tables")[0]
            tags[names.NOTE] = answer[:_MAX_NOTE_CHARACTERS]
        self._store.log(self._run.id, tags=tags)
        self._store.set_status(self._run.id, "FINISHED" if completed else "KILLED")
        self._open_journal_run()  # a request that arrived late may have put an older block back
        self.copy_journal(at_once=True)

    def upload_artifacts(self) -> None:
        """Uploads what has changed. Models are large, so they wait until the experiment is finished."""
        self._upload(self._folder.spec, self._folder.spec)
        self._upload(self._folder.report, self._folder.report / "index.html")
        if self.experiment_is_finished:
            for model in self._folder.models.glob("*"):
                self._upload(model, model / "origin.json")

    def _upload(self, path: Path, version_file: Path) -> None:
        """Uploads a file or folder if `version_file`, which changes whenever `path` does, has changed."""
        if not version_file.exists():
            return
        artifact_path = path.relative_to(self._folder.root).as_posix()
        tag = names.key(f"raybench.has.{artifact_path}")
        digest = hashlib.sha256(version_file.read_bytes()).hexdigest()[:16]
        is_new = self._run.tags.get(tag) != digest
        if is_new or self._store.uploads_are_cheap:
            self._store.upload(self._run.id, path, artifact_path)
        if is_new:
            self._store.log(self._run.id, tags={tag: digest})
