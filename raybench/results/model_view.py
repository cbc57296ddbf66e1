"""One model's part of an experiment that compares several, as if it had been an experiment of its own."""

from typing import TypeVar

from raybench.results.index import JournalIndex
from raybench.results.rows import Cell, Entrant, Prediction, SearchRecord, TrialRecord

RowT = TypeVar("RowT", Entrant, SearchRecord, TrialRecord)


class ModelView(JournalIndex):
    """A snapshot whose cells name no model. So all that is written for one model can read it unchanged."""

    def __init__(self, whole: JournalIndex, model: str) -> None:
        super().__init__()
        self._whole = whole
        self.model = model
        self.id = whole.id
        self.first_format = whole.first_format
        self.starts = [start.for_model(model) for start in whole.starts if model in start.models]
        self.finals = whole.finals
        self.setups = whole.setups
        self._evaluations = whole._evaluations
        for round_ in whole.rounds:
            entrants = [_unnamed(entrant) for entrant in round_.entrants if entrant.cell.model == model]
            if entrants:
                self.rounds.append(round_.model_copy(update={"entrants": entrants}))
                self._entrants.update(entrant.cell for entrant in entrants)
        for cell in whole.recorded_cells:
            if cell.model == model:
                self._copy_search(cell)

    def _copy_search(self, cell: Cell) -> None:
        whole = self._whole
        own = cell._replace(model="")
        if cell in whole.planned:
            self.planned.add(own)
        self._trials[own] = {trial.number: _unnamed(trial) for trial in whole.trials_of(cell)}
        self._set_aside[own] = {trial.id: trial for trial in map(_unnamed, whole.replaced_trials(cell))}
        search = whole.search(cell)
        if search:
            self._searches[own] = _unnamed(search)

    def plans_metric(self, cell: Cell, metric: str) -> bool:
        return self._whole.plans_metric(cell._replace(model=self.model), metric)

    def samples(self, final: str) -> list[Prediction]:
        return self._whole.samples(final)


def _unnamed(row: RowT) -> RowT:
    return row.model_copy(update={"cell": row.cell._replace(model="")})
