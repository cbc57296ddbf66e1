"""`raybench.train`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raybench.cli.training_progress import training_progress
from raybench.engine import single_training
from raybench.results.rows import Evaluation
from raybench.spec.loading import SpecSource


@dataclass(frozen=True)
class TrainedModel:
    """A model that `train` has kept. It can be given wherever a model's folder can."""

    path: Path
    best_step: int  # whose weights were kept: the best on validation, or without that split the last
    validation: dict[str, float]  # at that step. Each of the two is empty if there was no such split
    test: dict[str, float]
    curve: list[Evaluation] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    spec: SpecSource,
    out: str | Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    all_data: bool = False,
    trial: str | None = None,
    progress: bool = True,
) -> TrainedModel:
    """Trains a spec once, such as a run's best.yaml, and keeps the model in the folder `out`.

    If it is interrupted, the same call goes on from its last checkpoint. `overrides` maps dotted keys to values.
    With `all_data`, it trains on every pair but those of the corpus's own test split, and keeps the last step.
    With `trial`, an id from trials.csv, `spec` is a results folder, and that trial is repeated.
    """
    path = Path(out).expanduser().absolute()
    with training_progress(shown=progress) as (on_step, on_evaluation):
        final = single_training.train(
            spec, overrides or {}, on_step, on_evaluation, out=out, trial_id=trial, all_data=all_data
        )
    assert final.best_step is not None
    return TrainedModel(path, final.best_step, final.validation, final.test, final.curve)
