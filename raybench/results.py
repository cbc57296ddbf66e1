"""`raybench.load_results`, and what it returns."""

from pathlib import Path
from typing import Any

from raybench.errors import BadInput
from raybench.records import results
from raybench.report.summary import summary


class Results(results.Results):
    """A results folder. It prints as its answer and its scores."""

    @property
    def path(self) -> Path:
        return self.folder.root

    def best_model(self, dataset: str | None = None) -> Path:
        """The folder of the model that is best on validation. Of several datasets, one must be named."""
        datasets = list(self.start.grids)
        if dataset is None and len(datasets) == 1:
            dataset = datasets[0]
        if dataset not in datasets:
            raise BadInput(f"give best_model one of the datasets of {self.path}: {', '.join(datasets)}.")
        if not (model := self.folder.models / dataset).is_dir():
            raise BadInput(f"{self.path} has no model for {dataset}. Run the experiment to its end.")
        return model

    def __str__(self) -> str:
        return summary(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))


def load_results(path: str | Path) -> Results:
    """Opens a results folder, of a run in progress too."""
    return Results.read(path)
