"""What a worker is asked to do, and the updates that it sends back. Passing these around needs no torch."""

import time
from collections.abc import Callable
from typing import NamedTuple

from pydantic import BaseModel, Field

from raybench.params import Params
from raybench.results.rows import Evaluation, Failure, Final, Prediction, Setup, Work
from raybench.spec.recipe import Recipe

HEARTBEAT_SECONDS = 2.0
LAST_WRITE_SECONDS = 60  # that a job which is cut short, as by Ctrl-C, waits for the checkpoint that it is writing


def checkpoint_name(key: str, step: int) -> str:
    return f"{key}-{step}.safetensors"


def weights_key(training: str) -> str:
    """Returns the key of the weights that a trial keeps at each evaluation, for its final."""
    return f"weights-{training}"


def model_name(final: str) -> str:
    return f"model-{final}.zip"


class TrialLabel(BaseModel):
    """The trial that a job is run for, as people and Ray Tune's callbacks see it."""

    id: str  # as in trials.csv
    config: Params  # its hyperparameters, with its dataset, optimizer and seed


class Job(BaseModel):
    """A segment, which trains a trial up to its next decision point, or else a final."""

    recipe: Recipe
    trial: TrialLabel | None = None  # a final has one only if it answers its trial too, as in mode `default`
    final: bool = False
    evaluate: list[int] = Field(default_factory=list)  # the steps to report scores at. A segment ends at the last
    recorded: int = 0  # how far the journal knows this training: steps up to here are rebuilt, not new
    start: int = 0  # the step of the checkpoint to go on from. If it can't be read, the training is rebuilt
    save: bool = False  # at its end: a segment's checkpoint, or a final's model
    keep_weights: list[int] = Field(default_factory=list)  # the steps at which a segment may keep them for a final
    odds_of_winning: float = 1.0  # roughly, of its trial: they decide whether keeping its weights is worth the time
    from_weights: bool = False  # a final scores the weights that its trial kept, and trains only if they are gone

    @property
    def key(self) -> str:
        """Names its checkpoints. A final's also hold its curve and its best weights, so they have their own key."""
        return self.recipe.final if self.final else self.recipe.training

    @property
    def is_trial_and_final(self) -> bool:
        return self.final and self.trial is not None

    def failure(self, traceback: str, *, step: int | None = None, in_training: bool = False) -> Failure:
        """Returns the narrowest failure that is true: other decodings, and a final's trials, may well succeed.

        A final that answers its trial, and fails in its training steps, fails that trial, which would take the same.
        """
        recipe = self.recipe
        if self.final and not (self.is_trial_and_final and in_training):
            return Failure(training=recipe.training, final=recipe.final, traceback=traceback, step=step)
        decoding = "" if in_training else recipe.decoding
        return Failure(training=recipe.training, decoding=decoding, traceback=traceback, step=step)


class JobUpdate(BaseModel):
    """What has happened in a job since its last update."""

    step: int = 0  # the steps that the training has completed
    in_training: bool = False  # a final that answers its trial is taking steps, and not loading, scoring or saving
    evaluations: list[Evaluation] = Field(default_factory=list)
    loading: bool = False  # it is about to load a model and tokenize, which is long and silent
    asks_to_save: bool = False  # a timed checkpoint is due at `step`, and the worker waits for a reply
    saved: int | None = None  # the step of a timed checkpoint that is now whole, if it could be written
    unreadable: bool = False  # the checkpoint that the job was to start from can't be read
    setup: Setup | None = None
    warnings: list[str] = Field(default_factory=list)

    last: bool = False  # the job has ended. With none of what follows, it was paused before it began
    work: Work | None = None
    final: Final | None = None
    outputs: list[Prediction] = Field(default_factory=list)
    failure: Failure | None = None
    lost: str | None = None  # why it ended, through no fault of its own that is known. It may be tried again
    crowded: bool = False  # it ran out of memory in its part of a card. Nothing that it did since has been kept
    halt: str | None = None  # why the whole run must stop


class Reply(NamedTuple):
    save: bool = False  # there is room for the checkpoint that was asked for
    pause: bool = False  # the run's time is up


SendUpdate = Callable[[JobUpdate], Reply]


class Crowded(BaseException):
    """The job has run out of memory in its part of a card. No fall-back's `except Exception` catches this."""


class UpdateBuffer:
    """Collects a job's next update, so that a fast trial sends few."""

    def __init__(self, send: SendUpdate, step: int, is_crowded: Callable[[], bool]) -> None:
        self.pending = JobUpdate(step=step)
        self.told_to_pause = False
        self._send = send
        self._is_crowded = is_crowded
        self._sent_at = time.monotonic()

    def set_in_training(self, in_training: bool) -> None:
        """Sends a change at once, so that the driver knows of it even if this process dies."""
        if in_training != self.pending.in_training:
            self.pending.in_training = in_training
            self.flush()

    def check_not_crowded(self) -> None:
        """Is called before anything leaves the worker. Smaller micro-batches would have given other results."""
        if self._is_crowded():
            raise Crowded

    def heartbeat(self) -> None:
        """Sends the pending update if the last is old. Even an empty one shows that the worker doesn't hang."""
        if time.monotonic() - self._sent_at > HEARTBEAT_SECONDS:
            self.flush()

    def flush(self, **fields: object) -> Reply:
        """Sends the pending update, with these further fields."""
        self.check_not_crowded()
        update = self.pending.model_copy(update=fields)
        self.pending = JobUpdate(step=self.pending.step, in_training=self.pending.in_training)
        reply = self._send(update)
        self._sent_at = time.monotonic()
        self.told_to_pause |= reply.pause
        return reply
