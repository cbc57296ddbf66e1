"""Keeps a card's sharing from costing a trial, where raybench chose how many share it."""

import re
from collections import Counter

from raybench.executors.base import WORKER_DIED, JobSource
from raybench.training.jobs import Job, JobUpdate

_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|MemoryError|ALLOC_FAILED", re.IGNORECASE)


class CrowdingWatch:
    """Passes jobs and updates on, until a job ends for want of memory. The run must then go on with fewer to a card.

    The source hears of that job as if it had been paused, so it is issued again, and counts no failure and no attempt.
    """

    def __init__(self, source: JobSource) -> None:
        self._is_crowded = False
        self._source = source
        self._losses: Counter[str] = Counter()  # by the job's key, since its progress was last saved

    def is_crowded(self) -> bool:
        return self._is_crowded

    def start_again(self) -> None:
        """Is called when fewer trials share a card. The losses stay counted, or each start would cost an attempt."""
        self._is_crowded = False

    def next_job(self) -> Job | None:
        return None if self._is_crowded else self._source.next_job()

    def has_open_trial(self, training: str) -> bool:
        return self._source.has_open_trial(training)

    def receive(self, job: Job, update: JobUpdate) -> bool:
        if update.saved or update.work:
            self._losses.pop(job.key, None)
        has_died = update.lost == WORKER_DIED  # a hang or a faulted device is the trial's own
        if has_died:
            self._losses[job.key] += 1
        cause = update.failure.traceback if update.failure else update.lost or ""
        # A host that is out of memory kills a worker and gives no reason. Once, that may be a node that was lost.
        if update.crowded or _OUT_OF_MEMORY.search(cause) or (has_died and self._losses[job.key] > 1):
            self._is_crowded = True
            update = JobUpdate(last=True)
        return self._source.receive(job, update)
