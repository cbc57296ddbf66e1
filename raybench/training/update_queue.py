"""A job's line to the driver."""

import time
from collections.abc import Callable

from raybench.results.rows import Evaluation
from raybench.training.jobs import JobUpdate, Reply

SendUpdate = Callable[[JobUpdate], Reply]

REPORT_EVERY_SECONDS = 2.0


class UpdateQueue:
    """Holds news back for a moment, so that a fast trial sends few messages."""

    def __init__(self, send: SendUpdate, step: int) -> None:
        self._send = send
        self._sent_at = time.monotonic()
        self.update = JobUpdate(step=step)
        self.told_to_pause = False

    def add(self, evaluation: Evaluation) -> None:
        self.update.evaluations.append(evaluation)

    def set_in_training(self, in_training: bool) -> None:
        """A change is sent at once, so that the driver knows of it even if this process dies."""
        if in_training != self.update.in_training:
            self.update.in_training = in_training
            self.flush()

    def beat(self) -> None:
        """Even a report with no news shows that the worker doesn't hang."""
        if time.monotonic() - self._sent_at > REPORT_EVERY_SECONDS:
            self.flush()

    def flush(self, **news: object) -> Reply:
        update = self.update.model_copy(update=news)
        self.update = JobUpdate(step=self.update.step, in_training=self.update.in_training)
        reply = self._send(update)
        self._sent_at = time.monotonic()
        self.told_to_pause |= reply.pause
        return reply
