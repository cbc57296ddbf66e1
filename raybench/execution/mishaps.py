"""What becomes of a job that raised, or whose worker was lost."""

import logging
from collections import Counter

from raybench.errors import RaybenchError
from raybench.records.results import Journal
from raybench.records.rows import Failure
from raybench.redaction import redact
from raybench.training.jobs import Job, Report

ATTEMPTS = 3  # at getting from one checkpoint to the next
HOPELESS = 3  # if this many trainings fail alike, and none is sound, the fault is not in their configurations

log = logging.getLogger(__name__)


class Mishaps:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._losses: Counter[str] = Counter()  # in a row, by the job's key
        # The trainings that have done a job, and failed no later one.
        self._sound = {work.training for work in journal.work if work.trained or work.final_steps}

    def forgive(self, job: Job) -> None:
        """It has got further, for good."""
        self._losses.pop(job.key, None)

    def note(self, job: Job, report: Report) -> None:
        """A job that is lost needs no more than this: the journal lacks its result, so it is asked for again."""
        if report.work:
            self.forgive(job)
            if report.work.trained or report.work.final_steps:
                self._sound.add(report.work.training)
        elif report.failure:
            self._fail(report.failure)
        elif report.lost:
            self._losses[job.key] += 1
            if self._losses[job.key] < ATTEMPTS:
                log.warning("%s. Its trial goes on from its last checkpoint.", redact(_last_line(report.lost)))
            else:
                del self._losses[job.key]
                self._fail(job.failure(f"It was tried {ATTEMPTS} times. The last time:\n{report.lost}\n"))

    def _fail(self, failure: Failure) -> None:
        if not failure.final:
            self._sound.discard(failure.training)
        self._journal.add(failure.model_copy(update={"traceback": redact(failure.traceback)}))

    def stop_if_hopeless(self) -> None:
        if self._sound or len(failures := self._journal.failures) < HOPELESS:
            return
        kinds = {failure.training: _last_line(failure.traceback).partition(":")[0] for failure in failures}
        if max(Counter(kinds.values()).values()) >= HOPELESS:
            last = list(failures)[-1].traceback
            remedy = "If the remedy changes the spec, give --out a new folder"
            raise RaybenchError(f"the first {len(kinds)} trainings all failed. {remedy}. The last:\n{last}")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].removesuffix(".")
