"""Indexes the journal's rows for look-up."""

import json
import os
import uuid
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, Self

from raybench.errors import BadInput
from raybench.results import definitions, journal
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
        self.leaders: dict[str, float] = {}  # by dataset and model: the best objective of a full-length trial
        self.definitions: dict[Cell, str] = {}  # of every search that was ever planned: the latest
        self.planned: set[Cell] = set()  # `start.cells`, for look-up
        self.finals_before_growth: set[str] = set()  # the keys of those that were recorded when the plan last changed
        self._evaluations: dict[str, dict[tuple[str, int], Evaluation]] = defaultdict(dict)
        self._trials: dict[Cell, dict[int, TrialRecord]] = defaultdict(dict)
        self._searches: dict[Cell, SearchRecord] = {}
        self._set_aside: dict[Cell, dict[str, TrialRecord]] = defaultdict(dict)  # by id: those of earlier definitions
        self._searches_set_aside: list[SearchRecord] = []  # those of earlier definitions
        self._entrants: set[Cell] = set()
        self._plan: object = None
        for row in rows:
            self._index(row)

    def add(self, *rows: Row) -> None:
        """Indexes the rows without writing them anywhere, as a dry run needs."""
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
                self._entrants.clear()
                self.underway.clear()
                self.failed.clear()
                self.leaders.clear()
                self.planned.clear()
                searches = definitions.of_searches(row)
                self._notice_growth(row, searches)
                self._plan_searches(searches)
            case Round() if self.starts:
                self.rounds.append(row)
                self._entrants.update(entrant.cell for entrant in row.entrants)
                cells = [*self.start.cells, *(entrant.cell for entrant in row.entrants)]
                self.starts[-1] = self.start.model_copy(update={"cells": list(dict.fromkeys(cells))})
                self._plan_searches(definitions.of_entrants(row))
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
            key = trial.cell.dataset_and_model
            leader = self.leaders.get(key, trial.objective)
            self.leaders[key] = min(leader, trial.objective, key=self.loss_to_minimize)

    def _notice_growth(self, start: Start, searches: dict[Cell, str]) -> None:
        plan = searches, set(start.metrics), start.seed_limits
        if self._plan not in (None, plan):
            self.finals_before_growth = set(self.finals)
        self._plan = plan

    def _plan_searches(self, searches: dict[Cell, str]) -> None:
        """Takes these searches into the plan, and drops the records of those that may now decide otherwise.

        Those are the searches whose definition has changed, and those with a failed trial, which a new start retries.
        They stay in `begun`, so that a run takes them up at once.
        """
        for cell, definition in searches.items():
            trials = self._trials[cell]
            is_redefined = self.definitions.get(cell, definition) != definition
            if is_redefined and trials:
                self._set_aside[cell] |= _as_earlier(self.trials_of(cell))
            if is_redefined and cell in self._searches:
                self._searches_set_aside.append(self._searches[cell])
            if is_redefined or any(trial.status == "failed" for trial in trials.values()):
                trials.clear()
                self._searches.pop(cell, None)
            for trial in trials.values():
                self._update_leader(trial)
        self.definitions |= searches
        self.planned.update(searches)

    def absorb(self, other: "JournalIndex") -> None:
        """Adds another experiment's findings. Where both have a search, the one that went further is kept."""
        self.starts += other.starts
        self.rounds += other.rounds
        self.work += other.work
        self.setups += other.setups
        self.finals = other.finals | self.finals
        self.planned |= other.planned
        self._entrants |= other._entrants
        for trial in other.earlier_trials:
            self._set_aside[trial.cell][trial.id] = trial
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
    def earlier_searches(self) -> list[SearchRecord]:
        """The searches and race trainings of earlier plans whose finals the present one doesn't have.

        One is left out if it has the same winner again, since a new metric gives that winner another final.
        """

        def winner_of(search: SearchRecord) -> tuple[Cell, str]:
            return search.cell, json.dumps(search.params, sort_keys=True)

        present = [search for search in self.searches if self.final_of(search)]
        finals = {search.final for search in present}
        winners = set(map(winner_of, present))
        unplanned = [search for cell, search in self._searches.items() if cell not in self.planned]
        earlier = {winner_of(each): each for each in [*self._searches_set_aside, *unplanned] if self.final_of(each)}
        return [search for winner, search in earlier.items() if winner not in winners and search.final not in finals]

    def plans_metric(self, cell: Cell, metric: str) -> bool:
        """Returns whether the spec of the search's own experiment has this metric."""
        return cell in self.planned and metric in self.start.metrics

    @property
    def trials(self) -> list[TrialRecord]:
        """The finished trials, in the plan's order."""
        return [trial for cell in self.start.cells for trial in self.trials_of(cell)]

    @property
    def earlier_trials(self) -> list[TrialRecord]:
        """The trials of earlier plans that the present one doesn't have, with the stage `earlier`.

        One is left out if its search has the same training again, and has taken it at least as far.
        """
        found: list[TrialRecord] = []
        for cell in self.recorded_cells:
            present = self.trials_of(cell) if cell in self.planned else []
            reached: dict[tuple[str, str], int] = defaultdict(lambda: -1)
            for trial in sorted(present, key=lambda trial: trial.steps):
                reached[trial.training, trial.decoding] = trial.steps
            furthest: dict[tuple[str, str], TrialRecord] = {}
            for trial in self.replaced_trials(cell):
                if trial.steps > reached[trial.training, trial.decoding]:
                    reached[trial.training, trial.decoding] = trial.steps
                    furthest[trial.training, trial.decoding] = trial
            found += furthest.values()
        return found

    @property
    def recorded_cells(self) -> list[Cell]:
        """Every search that this plan or an earlier one has had."""
        return list(dict.fromkeys([*self.start.cells, *self.definitions, *self._set_aside]))

    def replaced_trials(self, cell: Cell) -> list[TrialRecord]:
        """Returns a search's trials of earlier plans, apart from those that it has again under the same number."""
        set_aside = self._set_aside.get(cell, {})
        if cell not in self.planned:
            return list((set_aside | _as_earlier(self.trials_of(cell))).values())
        return [trial for trial in set_aside.values() if not _is_same(trial, self.trial(cell, trial.number))]

    def stage_of(self, cell: Cell) -> str:
        """Returns `search` for a whole search, `race` for a race's training, or `earlier` if the plan lacks it."""
        if cell not in self.planned:
            return "earlier"
        return "race" if cell in self._entrants else "search"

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


def _as_earlier(trials: Iterable[TrialRecord]) -> dict[str, TrialRecord]:
    """Returns copies with the stage `earlier`, by id. A failed trial has no result to keep."""
    copies = [trial.model_copy(update={"stage": "earlier"}) for trial in trials if trial.status != "failed"]
    return {trial.id: trial for trial in copies}


def _is_same(trial: TrialRecord, other: TrialRecord | None) -> bool:
    return other is not None and all(
        getattr(trial, key) == getattr(other, key) for key in ("training", "decoding", "steps")
    )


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
