"""`raybench.load_results`, and what it returns: the public part of a results folder's records."""

from pathlib import Path
from typing import Any

from raybench.errors import BadInput
from raybench.report.summary import summary
from raybench.results import index
from raybench.results.rows import Evaluation, Failure, Final, SearchRecord, TrialRecord


class Results:
    """A results folder, as it was when it was opened. It prints as its answer and its scores."""

    def __init__(self, path: str | Path) -> None:
        self._records = index.FolderIndex.read(path)

    @property
    def path(self) -> Path:
        return self._records.folder.root

    @property
    def searches(self) -> list[SearchRecord]:
        """The finished searches and untrained baselines, in the plan's order."""
        return self._records.searches

    @property
    def trials(self) -> list[TrialRecord]:
        """The finished trials, in the plan's order."""
        return self._records.trials

    @property
    def failures(self) -> list[Failure]:
        """What has raised since the run was last started."""
        return self._records.failures

    def final_of(self, search: SearchRecord) -> Final | None:
        """The winner's training with every metric, and its test scores."""
        return self._records.final_of(search)

    def curve(self, trial: TrialRecord) -> list[Evaluation]:
        return self._records.curve(trial)

    def best_model(self, dataset: str | None = None) -> Path:
        """The folder of the model that is best on validation. Of several datasets, one must be named."""
        datasets = list(self._records.start.grids)
        if dataset is None and len(datasets) == 1:
            dataset = datasets[0]
        if dataset not in datasets:
            raise BadInput(f"give best_model one of the datasets of {self.path}: {', '.join(datasets)}.")
        if not (model := self._records.folder.models / dataset).is_dir():
            raise BadInput(f"{self.path} has no model for {dataset}. Run the experiment to its end.")
        return model

    def __repr__(self) -> str:
        return repr(self._records)

    def __str__(self) -> str:
        return summary(self._records)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))


def load_results(path: str | Path) -> Results:
    """Opens a results folder, of a run in progress too."""
    return Results(path)
