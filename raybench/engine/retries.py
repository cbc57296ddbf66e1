"""What becomes of a job that raised, or whose worker was lost."""

import logging
from collections import Counter

from raybench.errors import RaybenchError, reason_in
from raybench.redaction import redact
from raybench.results.index import FolderIndex, Journal
from raybench.results.rows import Failure
from raybench.training.jobs import Job, JobUpdate

ATTEMPTS = 3  # at getting from one checkpoint to the next
MOST_EARLY_FAILURES = 3  # if this many trainings fail alike, and none works, the fault is not in their configurations

log = logging.getLogger(__name__)


class RetryPolicy:
    """A job that raises fails at once. One whose worker is lost is tried again, and fails at its third loss."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._losses: Counter[str] = Counter()  # in a row, by the job's key
        self._latest: dict[str, JobUpdate] = {}  # of each running job, by its key
        # The keys of the trainings that have finished a job, and failed no later one.
        self._working = {work.training for work in journal.work if work.trained or work.final_steps}

    def reset(self, job: Job) -> None:
        """Resets the job's count of attempts, since its progress is saved."""
        self._losses.pop(job.key, None)

    def observe(self, job: Job, update: JobUpdate, description: str) -> None:
        """Records and logs a failure. A lost job needs no more: the journal lacks its result, so it is issued again."""
        if not update.last:
            self._latest[job.key] = update
            return
        latest = self._latest.pop(job.key, JobUpdate(step=job.start))
        if update.work:
            self.reset(job)
            if update.work.trained or update.work.final_steps:
                self._working.add(update.work.training)
        elif update.failure:
            self._fail(update.failure, description)
        elif update.lost:
            self._count_loss(job, latest, update.lost, max(latest.step, update.step), description)

    def _count_loss(self, job: Job, latest: JobUpdate, cause: str, step: int, description: str) -> None:
        self._losses[job.key] += 1
        if self._losses[job.key] < ATTEMPTS:
            log.warning(
                "%s was interrupted after %s: %s. It goes on from its last checkpoint, in attempt %d of %d.",
                description,
                _steps(step),
                redact(reason_in(cause)),
                self._losses[job.key] + 1,
                ATTEMPTS,
            )
            return
        self.reset(job)
        text = f"It was tried {ATTEMPTS} times. The last time:\n{cause}\n"
        self._fail(job.failure(text, step=step, in_training=latest.in_training), description)

    def _fail(self, failure: Failure, description: str) -> None:
        if not failure.final:
            self._working.discard(failure.training)
        self._journal.add(failure.model_copy(update={"traceback": redact(failure.traceback)}))
        reason = redact(reason_in(failure.traceback))
        what = "failed in its final" if failure.final else "failed"
        log.warning("%s %s after %s: %s.", description, what, _steps(failure.step or 0), reason)

    def stop_if_all_fail(self) -> None:
        """Raises if the first trainings have all failed with one kind of exception."""
        if self._working:
            return
        failures = self._journal.failures
        kinds = {failure.training: reason_in(failure.traceback).partition(":")[0] for failure in failures}
        if max(Counter(kinds.values()).values(), default=0) >= MOST_EARLY_FAILURES:
            raise RaybenchError(
                f"the first {len(kinds)} trainings all failed. If the remedy changes the spec, give --out a new "
                f"folder. The last:\n{failures[-1].traceback}"
            )


def check_has_winner(results: FolderIndex) -> None:
    """Raises RaybenchError for a finished experiment in which no search has a winner."""
    if any(search.winner is not None for search in results.searches):
        return
    statuses = Counter(trial.status for trial in results.trials)
    counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    message = f"nothing could be trained: no search in {results.folder.root} has a winner. Its trials: {counts}."
    if statuses["diverged"]:
        message += " Try lower learning rates, with another --out."
    if results.failures:
        first = results.failures[0].traceback.rstrip()
        message += f" The same command tries the failed ones again. The first failure:\n{first}"
    raise RaybenchError(message)


def _steps(count: int) -> str:
    return "1 step" if count == 1 else f"{count} steps"
