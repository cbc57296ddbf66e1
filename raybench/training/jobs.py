"""What a slot is asked to do, and what it reports. Passing these around needs no torch."""

from typing import NamedTuple

from pydantic import BaseModel, Field

from raybench.results.rows import Evaluation, Failure, Final, Prediction, Setup, Work
from raybench.spec.recipe import Recipe


def checkpoint_name(key: str, step: int) -> str:
    return f"{key}-{step}.safetensors"


def model_name(final: str) -> str:
    return f"model-{final}.zip"


class Job(BaseModel):
    """A segment, or else a final."""

    recipe: Recipe
    final: bool = False
    evaluate: list[int] = Field(default_factory=list)  # the steps to report scores at. A segment ends at the last
    recorded: int = 0  # how far the journal knows this training: steps up to here are rebuilt, not new
    start: int = 0  # the step of the checkpoint to go on from. If it can't be read, the training is rebuilt
    save: bool = False  # at its end: a segment's checkpoint, or a final's model

    @property
    def key(self) -> str:
        """Names its checkpoints. A final's also hold its curve and its best weights, so they are its own."""
        return self.recipe.final if self.final else self.recipe.training

    @property
    def is_trial_and_final(self) -> bool:
        """Whether it is a final that also answers its trial, as in mode `default`."""
        return self.final and bool(self.evaluate)

    def failure(self, traceback: str, *, step: int | None = None, in_training: bool = False) -> Failure:
        """It fails no more than it must: other decodings, and the trials of a final, may well succeed.

        A final that answers its trial, and fails in its training steps, fails that trial, which would take the same.
        """
        recipe = self.recipe
        if self.final and not (self.is_trial_and_final and in_training):
            return Failure(training=recipe.training, final=recipe.final, traceback=traceback, step=step)
        decoding = "" if in_training else recipe.decoding
        return Failure(training=recipe.training, decoding=decoding, traceback=traceback, step=step)


class JobUpdate(BaseModel):
    """News of a job."""

    step: int = 0  # the steps that the training has completed
    in_training: bool = False  # a final that answers its trial is taking steps, and not loading, scoring or saving
    evaluations: list[Evaluation] = Field(default_factory=list)
    preparing: bool = False  # it is about to load a model and tokenize, which is long and silent
    asks_to_save: bool = False  # a checkpoint is due at `step`, and the worker waits for a reply
    saved: bool = False  # that checkpoint is written, if it could be
    unreadable: bool = False  # the checkpoint that the job was to start from
    setup: Setup | None = None
    warnings: list[str] = Field(default_factory=list)

    last: bool = False  # with none of what follows, the job was paused before it began
    work: Work | None = None
    final: Final | None = None
    outputs: list[Prediction] = Field(default_factory=list)
    failure: Failure | None = None
    lost: str | None = None  # why, through no fault of the job's that is known. It may be tried again
    halt: str | None = None  # why the whole run must stop


class Reply(NamedTuple):
    save: bool = False  # there is room for the checkpoint that was asked for
    pause: bool = False  # the run's time is up
