"""The run that stands for a whole experiment. It has the spec, the report, the best models and the journal."""

import hashlib
import time
from collections.abc import Mapping
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run

from raybench.records.results import Results
from raybench.records.rows import FORMAT
from raybench.tracking import blocks, names, store

OVERVIEW, COPY = "experiment", "journal"  # the kinds of its two runs
COPY_EVERY_SECONDS = 15
_COPIED = "raybench.copied"  # bytes of the journal
_MOST_NOTE = 4900  # characters


class Overview:
    def __init__(self, client: MlflowClient, experiment: str, results: Results, existing: Mapping[str, Run]) -> None:
        self._client, self._experiment, self._results = client, experiment, results
        run = existing.get(OVERVIEW) or self._create(OVERVIEW, f"{results.start.name}: report, spec and models", {})
        self._id, self._tags = str(run.info.run_id), dict(run.data.tags)
        copy = existing.get(COPY) or self._create(COPY, "journal, for raybench report", {names.PARENT_RUN: self._id})
        self._copy_id, self._copied = str(copy.info.run_id), int(copy.data.tags.get(_COPIED, 0))
        self._copied_at = -float("inf")
        client.set_terminated(self._copy_id)
        client.update_run(self._id, status="RUNNING")
        client.set_tag(self._id, "status", "running")

    def _create(self, kind: str, name: str, tags: Mapping[str, str]) -> Run:
        own = {"kind": kind, names.JOURNAL: self._results.id, "raybench.format": str(FORMAT)}
        return self._client.create_run(self._experiment, tags={**own, **tags}, run_name=name)

    def copy_journal(self, *, now: bool = False) -> None:
        end = self._results.bytes_read
        if end == self._copied or not (now or time.monotonic() - self._copied_at > COPY_EVERY_SECONDS):
            return
        with self._results.folder.journal.open("rb") as file:
            for start in range(file.seek(self._copied // blocks.BLOCK * blocks.BLOCK), end, blocks.BLOCK):
                block = file.read(min(blocks.BLOCK, end - start))
                tags = blocks.encode(start // blocks.BLOCK, block) | {_COPIED: str(start + len(block))}
                store.log(self._client, self._copy_id, tags=tags)
        self._copied, self._copied_at = end, time.monotonic()

    def close(self) -> None:
        self.copy_journal(now=True)
        folder = self._results.folder
        finished = len(self._results.searches) == len(self._results.start.cells)
        tags = {"status": "completed" if finished else "interrupted"}
        if (summary := folder.report / "summary.md").exists():
            tags["mlflow.note.content"] = summary.read_text("utf-8").partition("\n## Tables")[0][:_MOST_NOTE]
        store.log(self._client, self._id, tags=tags)
        self._client.set_terminated(self._id, "FINISHED" if finished else "KILLED")

    def upload(self) -> None:
        """Only what has changed. Models are large, so they wait until the experiment is finished."""
        folder = self._results.folder
        self._upload(folder.spec, folder.spec)
        self._upload(folder.report, folder.report / "index.html")
        if len(self._results.searches) == len(self._results.start.cells):
            for model in folder.models.glob("*"):
                self._upload(model, model / "origin.json")

    def _upload(self, path: Path, witness: Path) -> None:
        """`witness` is a file that changes whenever the path does."""
        if not witness.exists():
            return
        place = path.relative_to(self._results.folder.root).as_posix()
        tag, digest = names.key(f"raybench.has.{place}"), hashlib.sha256(witness.read_bytes()).hexdigest()[:16]
        if self._tags.get(tag) != digest:
            if path.is_dir():
                self._client.log_artifacts(self._id, str(path), place)
            else:
                self._client.log_artifact(self._id, str(path))
            self._client.set_tag(self._id, tag, digest)
            self._tags[tag] = digest
