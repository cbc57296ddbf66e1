"""What becomes of a job that raised, or whose worker was lost."""

import logging
from collections import Counter

from raybench.errors import RaybenchError
from raybench.records.results import Journal
from raybench.records.rows import Failure
from raybench.redaction import redact
from raybench.training.jobs import Job, Report

ATTEMPTS = 3  # at getting from one checkpoint to the next
HOPELESS = 3  # if this many trainings fail alike before any succeeds, the fault is not in their configurations

log = logging.getLogger(__name__)


class Mishaps:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._losses: Counter[str] = Counter()  # in a row, by the job's key
        self._any_succeeded = any(work.trained or work.final for work in journal.work)

    def note(self, job: Job, report: Report) -> None:
        """A job that is lost needs no more than this: the journal lacks its result, so it is asked for again."""
        if report.work or report.saved:
            self._losses.pop(job.key, None)
        if report.work:
            self._any_succeeded |= bool(report.work.trained or report.work.final)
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
        self._journal.add(failure.model_copy(update={"traceback": redact(failure.traceback)}))

    def stop_if_hopeless(self) -> None:
        if self._any_succeeded or len(failures := self._journal.failures.values()) < HOPELESS:
            return
        kinds = {failure.training: _last_line(failure.traceback).partition(":")[0] for failure in failures}
        if max(Counter(kinds.values()).values()) >= HOPELESS:
            last = list(failures)[-1].traceback
            raise RaybenchError(f"the first {len(kinds)} trainings all failed. The last:\n{last}")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].removesuffix(".")
