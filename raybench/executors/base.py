"""What the two executors share.

An executor is a function, `run_jobs(source, context)`. It runs the source's jobs until there are none, and passes every
update back. The executor calls the source, and not the reverse, because Ray Tune's `fit` must own the main loop.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from raybench.corpora.dataset import Dataset
from raybench.executors.layout import SlotLayout
from raybench.spec.recipe import Recipe
from raybench.spec.resources import Resources
from raybench.storage.stores import FileStore
from raybench.training.jobs import Job, JobUpdate

LOADING_PATIENCE = 10  # times `resources.hang_after`, for a worker that is loading a model or tokenizing
WORKER_DIED = "A worker died, with its machine or perhaps for want of memory"  # why a job is lost, if none is known


class JobSource(Protocol):
    """The engine's `JobScheduler`, as an executor sees it."""

    def next_job(self) -> Job | None:
        """Returns None if no job can start until a running one ends, or if there is no more work."""

    def receive(self, job: Job, update: JobUpdate) -> bool:
        """Records an update, and returns whether there is room for a checkpoint that it asks to save."""

    def has_open_trial(self, training: str) -> bool:
        """Returns whether some search may still continue the training with this key."""


@dataclass(frozen=True)
class RunContext:
    """What an executor needs besides the jobs."""

    layout: SlotLayout
    resources: Resources
    datasets: Mapping[str, Dataset]  # by fingerprint
    recipes: Sequence[Recipe]  # between them, they name every file that a job reads
    optimizers: Sequence[str]  # their names in the registry
    checkpoints: FileStore
    storage: FileStore | None  # the results folder's copy in `resources.storage`
    deadline: float  # a value of `time.monotonic`, at which running jobs save their place and end
    must_pause: Callable[[], bool] = lambda: False  # whether they must do so sooner. Only Ray's slots are asked to
