"""`raybench.load_results` and `raybench.Results`: the public view of a results folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from raybench.errors import BadInput
from raybench.report.answer import Answer, answer_for
from raybench.report.evidence import Evidence
from raybench.report.summary import summary
from raybench.report.verdicts import scopes
from raybench.results import index
from raybench.results.rows import Evaluation, Failure, Final, SearchRecord, TrialRecord

if TYPE_CHECKING:
    import pandas as pd


class Results:
    """A results folder, as it was when it was opened. Printing it shows the answer and the scores."""

    def __init__(self, path: str | Path) -> None:
        self._records = index.FolderIndex.read(path)

    @property
    def path(self) -> Path:
        """The results folder."""
        return self._records.folder.root

    @property
    def answer(self) -> Answer | None:
        """What to use, with which settings, and whether that is decided. It is None until a search has a model."""
        evidence = Evidence(self._records)
        *_, widest_scope = scopes(evidence)
        return answer_for(evidence, widest_scope)

    @property
    def answers(self) -> dict[str, Answer | None]:
        """The answer on each dataset."""
        evidence = Evidence(self._records)
        return {dataset: answer_for(evidence, dataset) for dataset in evidence.datasets}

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
        """The jobs that have failed since the run was last started."""
        return self._records.failures

    def table(self, name: str) -> "pd.DataFrame":
        """Returns `results`, `trials`, `curves` or `verdicts`. All but the last have a column per hyperparameter."""
        from raybench.report.frames import data_frame  # pandas is slow to import

        return data_frame(self._records, name)

    def final_of(self, search: SearchRecord) -> Final | None:
        """Returns the search's winner as scored with every metric and on the test split, or None if it has none."""
        return self._records.final_of(search)

    def curve(self, trial: TrialRecord) -> list[Evaluation]:
        """Returns the trial's evaluations on the validation split, in the order of their steps."""
        return self._records.curve(trial)

    def best_model(self, dataset: str | None = None) -> Path:
        """Returns the folder of the model that is best on validation. If there are several datasets, name one."""
        datasets = list(self._records.start.grids)
        if dataset is None and len(datasets) == 1:
            dataset = datasets[0]
        if dataset not in datasets:
            raise BadInput(f"give best_model one of the datasets of {self.path}: {', '.join(datasets)}.")
        model = self._records.folder.models / dataset
        if not model.is_dir():
            raise BadInput(f"{self.path} has no model for {dataset}. Run the experiment to its end.")
        return model

    def __repr__(self) -> str:
        return repr(self._records)

    def __str__(self) -> str:
        return summary(self._records)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Makes a notebook show the answer and the scores."""
        printer.text(str(self))


def load_results(path: str | Path) -> Results:
    """Opens a results folder. Its run may still be in progress."""
    return Results(path)
