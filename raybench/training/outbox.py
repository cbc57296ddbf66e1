"""A job's line to the driver."""

import time
from collections.abc import Callable

from raybench.records.rows import Evaluation
from raybench.training.jobs import Reply, Report

Send = Callable[[Report], Reply]

REPORT_EVERY_SECONDS = 2.0


class Outbox:
    """Holds news back for a moment, so that a fast trial sends few messages."""

    def __init__(self, send: Send, step: int) -> None:
        self._send = send
        self._sent_at = time.monotonic()
        self.report = Report(step=step)
        self.told_to_pause = False

    def add(self, evaluation: Evaluation) -> None:
        self.report.evaluations.append(evaluation)

    def set_in_training(self, in_training: bool) -> None:
        """A change is sent at once, so that the driver knows of it even if this process dies."""
        if in_training != self.report.in_training:
            self.report.in_training = in_training
            self.flush()

    def beat(self) -> None:
        """Even a report with no news shows that the worker doesn't hang."""
        if time.monotonic() - self._sent_at > REPORT_EVERY_SECONDS:
            self.flush()

    def flush(self, **news: object) -> Reply:
        report = self.report.model_copy(update=news)
        self.report = Report(step=self.report.step, in_training=self.report.in_training)
        reply = self._send(report)
        self._sent_at = time.monotonic()
        self.told_to_pause |= reply.pause
        return reply
