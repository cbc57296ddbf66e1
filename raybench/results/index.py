"""Indexes the journal's rows for look-up."""

import os
import uuid
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, Self

from raybench.errors import BadInput
from raybench.results import journal
from raybench.results.folder import ResultsFolder, read_origin
from raybench.results.rows import (
    FORMAT,
    Cell,
    Evaluation,
    Failure,
    Final,
    Header,
    Prediction,
    Round,
    Row,
    SearchRecord,
    Setup,
    Start,
    TrialRecord,
    Underway,
    Work,
)

SAMPLES = 5


class JournalIndex:
    """An index of an experiment's rows, wherever they were read from. The run may still be going."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.id = ""
        self.first_format = FORMAT  # of the release that began the journal
        self.starts: list[Start] = []
        self.rounds: list[Round] = []  # of the races, since the last start. `start.cells` includes their entrants
        self.finals: dict[str, Final] = {}
        self.work: list[Work] = []
        self.setups: list[Setup] = []
        self.failed: dict[str, Failure] = {}  # by what they fail, since the last start
        self.begun: set[Cell] = set()  # the searches that have had a job
        self.underway: dict[str, Underway] = {}  # by training: its latest job since the last start
        self.leaders: dict[str, float] = {}  # by dataset: the best objective of a full-length trial
        self._evaluations: dict[str, dict[tuple[str, int], Evaluation]] = defaultdict(dict)
        self._trials: dict[Cell, dict[int, TrialRecord]] = defaultdict(dict)
        self._searches: dict[Cell, SearchRecord] = {}
        for row in rows:
            self._index(row)

    def _index(self, row: Row) -> None:
        match row:
            case Header():
                self.id = row.id
                self.first_format = row.format
            case Start():
                self.starts.append(row)
                self.first_format = min(self.first_format, row.format)
                self.rounds = []
                self.underway.clear()
                self._forget_failures()
                if len(self.starts) == 1:  # trials come before it only if an earlier start's line was deleted
                    for trials in self._trials.values():
                        for trial in trials.values():
                            self._update_leader(trial)
            case Round() if self.starts:
                self.rounds.append(row)
                cells = [*self.start.cells, *(entrant.cell for entrant in row.entrants)]
                self.starts[-1] = self.start.model_copy(update={"cells": list(dict.fromkeys(cells))})
            case Underway():
                self.underway[row.training] = row
                self.begun.add(row.cell)
            case Evaluation():
                self._evaluations[row.training].setdefault((row.decoding, row.step), row)
            case Final():
                self.finals[row.key] = row
                for evaluation in row.curve:
                    if evaluation.step:
                        self._index(evaluation)
            case TrialRecord():
                self._trials[row.cell][row.number] = row
                self.begun.add(row.cell)
                if self.starts:
                    self._update_leader(row)
            case SearchRecord():
                self._searches[row.cell] = row
            case Work():
                self.work.append(row)
            case Setup():
                self.setups.append(row)
            case Failure():
                self.failed[row.final or row.training + row.decoding] = row

    def _update_leader(self, trial: TrialRecord) -> None:
        if trial.status == "completed" and trial.objective is not None:
            leader = self.leaders.get(trial.cell.dataset, trial.objective)
            self.leaders[trial.cell.dataset] = min(leader, trial.objective, key=self.loss_to_minimize)

    def _forget_failures(self) -> None:
        """Drops the searches with a failed trial: a new start retries those, and may then decide otherwise."""
        self.failed.clear()
        for cell, trials in self._trials.items():
            if any(trial.status == "failed" for trial in trials.values()):
                trials.clear()
                self._searches.pop(cell, None)

    def absorb(self, other: "JournalIndex") -> None:
        """Adds another experiment's findings. Where both have a search, the one that went further is kept."""
        self.starts += other.starts
        self.rounds += other.rounds
        self.work += other.work
        self.setups += other.setups
        self.finals = other.finals | self.finals
        for training, evaluations in other._evaluations.items():
            self._evaluations[training] = evaluations | self._evaluations[training]
        for cell in other.start.cells:
            if cell not in self._searches and (
                other.search(cell) or len(other._trials[cell]) > len(self._trials[cell])
            ):
                self._trials[cell] = other._trials[cell]
                search = other.search(cell)
                if search:
                    self._searches[cell] = search

    @property
    def start(self) -> Start:
        """The row of the latest start."""
        return self.starts[-1]

    @property
    def has_findings(self) -> bool:
        return bool(self._evaluations or self.finals)

    @property
    def searches(self) -> list[SearchRecord]:
        """The finished searches and untrained baselines, in the plan's order."""
        return [self._searches[cell] for cell in self.start.cells if cell in self._searches]

    @property
    def trials(self) -> list[TrialRecord]:
        """The finished trials, in the plan's order."""
        return [trial for cell in self.start.cells for trial in self.trials_of(cell)]

    @property
    def earlier_trials(self) -> list[TrialRecord]:
        return []

    @property
    def failures(self) -> list[Failure]:
        """The failures since the last start."""
        return list(self.failed.values())

    def search(self, cell: Cell) -> SearchRecord | None:
        return self._searches.get(cell)

    def trial(self, cell: Cell, number: int) -> TrialRecord | None:
        return self._trials[cell].get(number)

    def trials_of(self, cell: Cell) -> list[TrialRecord]:
        return [trial for _, trial in sorted(self._trials[cell].items())]

    def has_failed(self, training: str, decoding: str) -> bool:
        """Returns whether the training, or this decoding of it, has failed since the last start."""
        return training in self.failed or training + decoding in self.failed

    def final_of(self, search: SearchRecord) -> Final | None:
        return self.finals.get(search.final or "")

    def evaluations(self, training: str) -> list[Evaluation]:
        """Returns a training's evaluations under every decoding, sorted by step."""
        return sorted(self._evaluations.get(training, {}).values(), key=lambda evaluation: evaluation.step)

    def evaluation(self, training: str, decoding: str, step: int) -> Evaluation:
        return self._evaluations[training][decoding, step]

    def samples(self, final: str) -> list[Prediction]:
        """Returns the first few test predictions of a final, if they are available."""
        return []

    def curve(self, trial: TrialRecord) -> list[Evaluation]:
        """Returns the evaluations that belong to a trial, sorted by step."""
        return [e for e in self.evaluations(trial.training) if e.is_on_curve(trial.decoding, trial.steps)]

    def saved_model(self, dataset: str) -> str | None:
        """Returns the key of the final whose model is in `models/`, if that is known."""
        return None

    def loss_to_minimize(self, objective: float) -> float:
        """Returns the objective, signed so that lower is better."""
        return -objective if self.start.maximize else objective

    def objective_of(self, loss: float) -> float:
        """Undoes `loss_to_minimize`."""
        return -loss if self.start.maximize else loss


class FolderIndex(JournalIndex):
    """The index of a results folder's journal."""

    def __init__(self, folder: ResultsFolder) -> None:
        super().__init__()
        self.folder = folder
        self.search_offsets: dict[Cell, int] = {}  # where each search's last row starts in the journal, in bytes
        self._reader = journal.JournalReader(folder.journal)

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Reads a results folder. Raises `BadInput` if it is none, or if its journal has no start."""
        results = cls(ResultsFolder(path))
        if not results.folder.journal.is_file():
            raise BadInput(f"{path} is not a results folder: it has no journal.jsonl. Give the --out of a run.")
        results.refresh()
        if not results.starts and results.has_findings:
            raise BadInput(
                f"{results.folder.journal} has lost its `start` line, which holds the plan. The results are still "
                "there: repeat the run's command, which writes that line anew and trains nothing again."
            )
        if not results.starts:
            raise BadInput(f"{path} has no results yet. Run the experiment first.")
        return results

    def __repr__(self) -> str:
        return f"<Results in {self.folder.root}: {len(self.searches)} searches, {len(self.trials)} trials>"

    def stored_spec(self) -> dict[str, Any] | Path:
        """Returns the spec of the last start, or the path of spec.yaml if the journal has lost that line."""
        if self.starts:
            return self.start.spec
        if not self.folder.spec.is_file():
            raise BadInput(
                f"{self.folder.journal} has lost its `start` line, and spec.yaml is gone too. "
                f"Put the spec that this experiment ran with at {self.folder.spec}, or give --out a new folder."
            )
        return self.folder.spec

    def refresh(self) -> list[Row]:
        """Takes in the rows that were added to the journal, and returns them."""
        rows = []
        offset = self.bytes_read
        for row in self._reader.read():
            self._index(row)
            rows.append(row)
            if isinstance(row, SearchRecord):
                self.search_offsets[row.cell] = offset
            offset = self.bytes_read
        return rows

    @property
    def bytes_read(self) -> int:
        return self._reader.offset

    def saved_model(self, dataset: str) -> str | None:
        return read_origin(self.folder.models / Path(dataset).name).get("final")

    def samples(self, final: str) -> list[Prediction]:
        try:
            with (self.folder.outputs / Path(f"{final}.jsonl").name).open("rb") as file:
                return list(map(Prediction.model_validate_json, islice(file, SAMPLES)))
        except (OSError, ValueError):  # a folder is often copied without its outputs, which are large
            return []


class Journal(FolderIndex):
    """An index that also appends rows. Only the process that has claimed the folder may have one."""

    def __init__(self, folder: ResultsFolder) -> None:
        super().__init__(folder)
        self.refresh()
        os.truncate(folder.journal, self.bytes_read)  # drops a row that a kill tore
        if not self.id:
            self.add(Header(id=uuid.uuid4().hex))

    def add(self, *rows: Row) -> None:
        """Writes the rows to the disk, and then indexes them."""
        if rows:
            journal.append(self.folder.journal, *rows)
            self.refresh()
