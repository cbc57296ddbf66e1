"""What a slot is asked to do, and what it reports. Passing these around needs no torch."""

from pathlib import Path

from pydantic import BaseModel, Field

from raybench.records.rows import Evaluation, Failure, Final, Output, Work
from raybench.spec.recipe import Recipe


class Job(BaseModel):
    """A segment, or else a final."""

    recipe: Recipe
    final: bool = False
    evaluate: list[int] = Field(default_factory=list)  # the steps to report scores at. A segment ends at the last
    recorded: int = 0  # how far the journal knows this training: steps up to here are rebuilt, not new
    start: int = 0
    resume: Path | None = None  # the checkpoint at `start`. If it can't be read, the training is rebuilt
    save: Path | None = None  # for a segment's checkpoint, or a final's model


class Report(BaseModel):
    """News of a job. Its last report has `work` or `failure`."""

    step: int = 0
    evaluations: list[Evaluation] = Field(default_factory=list)
    final: Final | None = None
    outputs: list[Output] = Field(default_factory=list)
    work: Work | None = None
    failure: Failure | None = None

    @property
    def last(self) -> bool:
        return self.work is not None or self.failure is not None
