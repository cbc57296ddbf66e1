"""What becomes of a job that raised, or whose worker was lost."""

import logging
from collections import Counter

from raybench.errors import RaybenchError, reason_in
from raybench.redaction import redact
from raybench.results.index import FolderIndex, Journal
from raybench.results.rows import Failure
from raybench.training.jobs import Job, JobUpdate

ATTEMPTS = 3  # at getting from one checkpoint to the next
HOPELESS = 3  # if this many trainings fail alike, and none is sound, the fault is not in their configurations

log = logging.getLogger(__name__)


class RetryPolicy:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._losses: Counter[str] = Counter()  # in a row, by the job's key
        self._latest: dict[str, JobUpdate] = {}  # by the job's key: the last that was heard of one that is out
        # The trainings that have done a job, and failed no later one.
        self._sound = {work.training for work in journal.work if work.trained or work.final_steps}

    def forgive(self, job: Job) -> None:
        """It has got further, for good."""
        self._losses.pop(job.key, None)

    def note(self, job: Job, update: JobUpdate, label: str) -> None:
        """Records and logs a failure. `label` names the job for the user, at the start of a sentence.

        A job that is lost needs no more than this: the journal lacks its result, so it is asked for again.
        """
        if not update.last:
            self._latest[job.key] = update
            return
        latest = self._latest.pop(job.key, JobUpdate(step=job.start))
        step = max(latest.step, update.step)
        if update.work:
            self.forgive(job)
            if update.work.trained or update.work.final_steps:
                self._sound.add(update.work.training)
        elif update.failure:
            self._fail(update.failure, label)
        elif update.lost:
            self._losses[job.key] += 1
            if self._losses[job.key] < ATTEMPTS:
                log.warning(
                    "%s was interrupted after %s: %s. It goes on from its last checkpoint, in attempt %d of %d.",
                    label,
                    _steps(step),
                    redact(reason_in(update.lost)),
                    self._losses[job.key] + 1,
                    ATTEMPTS,
                )
            else:
                del self._losses[job.key]
                text = f"It was tried {ATTEMPTS} times. The last time:\n{update.lost}\n"
                self._fail(job.failure(text, step=step, in_training=latest.in_training), label)

    def _fail(self, failure: Failure, label: str) -> None:
        if not failure.final:
            self._sound.discard(failure.training)
        self._journal.add(failure.model_copy(update={"traceback": redact(failure.traceback)}))
        reason = redact(reason_in(failure.traceback))
        what = "failed in its final" if failure.final else "failed"
        log.warning("%s %s after %s: %s.", label, what, _steps(failure.step or 0), reason)

    def stop_if_hopeless(self) -> None:
        if self._sound or len(failures := self._journal.failures) < HOPELESS:
            return
        kinds = {failure.training: reason_in(failure.traceback).partition(":")[0] for failure in failures}
        if max(Counter(kinds.values()).values()) >= HOPELESS:
            last = list(failures)[-1].traceback
            remedy = "If the remedy changes the spec, give --out a new folder"
            raise RaybenchError(f"the first {len(kinds)} trainings all failed. {remedy}. The last:\n{last}")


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
