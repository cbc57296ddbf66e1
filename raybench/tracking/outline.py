"""Where each row of a growing journal is. The rows stay on the disk, so a long experiment costs little memory."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar

from raybench.results import journal
from raybench.results.folder import ResultsFolder
from raybench.results.rows import Cell, Evaluation, Final, Header, Row, SearchRecord, Start, TrialRecord, Underway

R = TypeVar("R", TrialRecord, SearchRecord, Final)


class Outline:
    """Its numbers are offsets in the journal."""

    start: Start

    def __init__(self, folder: ResultsFolder) -> None:
        self.folder, self.id = folder, ""
        self.trials: dict[Cell, dict[int, int]] = defaultdict(dict)  # by number
        self.searches: dict[Cell, int] = {}
        self.finals: dict[str, int] = {}
        self.underway: dict[str, Underway] = {}  # by training, until its trial ends
        self._evaluations: dict[str, list[int]] = defaultdict(list)  # by training: rows of its own, and finals
        self._failed: set[Cell] = set()
        self._reader = journal.JournalReader(folder.journal)

    @property
    def bytes_read(self) -> int:
        return self._reader.offset

    def read(self) -> Iterator[Row]:
        """Takes in the rows that were added."""
        offset = self.bytes_read
        for row in self._reader.read():
            self._note(row, offset)
            offset = self.bytes_read
            yield row

    def _note(self, row: Row, offset: int) -> None:
        match row:
            case Header():
                self.id = row.id
            case Start():
                self.start = row
                self.underway.clear()
                while self._failed:  # they are tried again, and may then decide otherwise
                    self.trials.pop(cell := self._failed.pop())
                    self.searches.pop(cell, None)
            case Underway():
                self.underway[row.training] = row
            case Evaluation():
                self._evaluations[row.training].append(offset)
            case Final():
                self.finals[row.key] = offset
                for training in {evaluation.training for evaluation in row.curve}:
                    self._evaluations[training].append(offset)
            case TrialRecord():
                self.trials[row.cell][row.number] = offset
                if row.status == "failed":
                    self._failed.add(row.cell)
                if (job := self.underway.get(row.training)) and (job.cell, job.number) == (row.cell, row.number):
                    del self.underway[row.training]
            case SearchRecord():
                self.searches[row.cell] = offset

    def row(self, kind: type[R], offset: int) -> R:
        [row] = self._rows([offset])
        assert isinstance(row, kind)
        return row

    def curve(self, trial: TrialRecord | Underway) -> list[Evaluation]:
        """As far as the trial has come. Others may have taken its training further."""
        end = trial.steps if isinstance(trial, TrialRecord) else trial.until
        by_step: dict[int, Evaluation] = {}
        for row in self._rows(self._evaluations.get(trial.training, [])):
            assert isinstance(row, Final | Evaluation)
            for e in row.curve if isinstance(row, Final) else [row]:
                if e.is_on_curve(trial.decoding, end):
                    by_step.setdefault(e.step, e)
        return [by_step[step] for step in sorted(by_step)]

    def _rows(self, offsets: list[int]) -> Iterator[Row]:
        with self.folder.journal.open("rb") as file:
            for offset in offsets:
                file.seek(offset)
                yield journal.parse(file.readline(), 0, self.folder.journal)
