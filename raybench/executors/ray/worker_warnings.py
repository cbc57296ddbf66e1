"""Collects a Ray worker's warnings for the driver to show. All that the worker itself prints goes only to a log."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from raybench.training.jobs import JobUpdate

# The driver gives the other loggers' warnings itself, when it checks the spec.
_LOGGERS = ("raybench.training", "raybench.fast_paths", "raybench.metrics.embeddings")


class WorkerWarnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._unsent: deque[str] = deque()

    def emit(self, record: logging.LogRecord) -> None:
        self._unsent.append(record.getMessage())

    @contextmanager
    def collecting(self) -> Iterator[None]:
        for name in _LOGGERS:
            logging.getLogger(name).addHandler(self)
        try:
            yield
        finally:
            for name in _LOGGERS:
                logging.getLogger(name).removeHandler(self)

    def move_to(self, update: JobUpdate) -> None:
        while self._unsent:
            update.warnings.append(self._unsent.popleft())
