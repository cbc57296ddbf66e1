"""Keeps Ray's messages off the terminal, and reads in them whether its worker processes can start."""

import io
import logging
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from raybench.executors.ray import private
from raybench.redaction import redact

MOST_FAILED_STARTS = 5  # in a row, before the run stops

# A raylet says these a minute after it has launched the process.
_UNREGISTERED = "have not registered within the timeout"
_CRASHED = "The process is dead"
_QUOTED_LINES = 12

log = logging.getLogger("ray.raybench")


class StartupMonitor:
    """Notices worker processes that Ray can't start. Ray itself only logs that, and tries again for ever."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=_QUOTED_LINES)
        self._failures = 0  # since a slot last became ready
        self._has_crashed = False
        self._ready = 0
        self._was_ever_ready = False

    def read(self, lines: list[str]) -> None:
        """Takes a raylet's output, which includes all that a worker prints before it has a log of its own."""
        for line in lines:
            if _UNREGISTERED in line:
                self._failures += 1
                self._has_crashed |= _CRASHED in line
            elif line.strip() and line not in self._lines:
                self._lines.append(line)

    def note_ready(self, ready: int, wanted: int) -> None:
        """Takes the number of slots that are ready, and the number that are asked for."""
        if ready > self._ready or ready >= wanted:
            self._failures = 0
        self._ready = ready
        self._was_ever_ready |= ready > 0

    def problem(self) -> str | None:
        """Returns why the run must stop, if it must. Once a slot has been ready, a single crash may be an accident."""
        if self._failures < MOST_FAILED_STARTS and (self._was_ever_ready or not self._has_crashed):
            return None
        fate = "die" if self._has_crashed else "hang"
        printed = "".join(f"\n  {line}" for line in list(self._lines))
        evidence = f"They printed:{printed}" if printed else "They printed nothing."
        return f"Ray's worker processes {fate} as they start. Mend that, and the same command resumes it. {evidence}"


class RayLog(logging.StreamHandler[Any]):
    """Receives all that Ray says. It waits in memory until `write_to` names a file."""

    def __init__(self, secret_uris: tuple[str | None, ...]) -> None:
        super().__init__(io.StringIO())
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self.startup = StartupMonitor()
        self._secret_uris = secret_uris

    def write_to(self, path: Path) -> None:
        if not isinstance(self.stream, io.StringIO):  # the slots are starting again
            return
        earlier = self.stream.getvalue()
        self.stream = path.open("a", encoding="utf-8")
        self.stream.write(earlier)

    def add_output(self, process: str, lines: list[str]) -> None:
        log.info("(%s) %s", process, "\n".join(lines))
        if process == "raylet":
            self.startup.read(lines)

    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record), *self._secret_uris)

    def handleError(self, record: logging.LogRecord) -> None:
        """Ignores a full disk, which is reported once by whatever else meets it."""


@contextmanager
def captured(*secret_uris: str | None) -> Iterator[RayLog]:
    """Captures Ray's logging, Python's warnings and what the workers print, without these URIs' passwords."""
    import ray.tune  # noqa: F401 (it gives its loggers handlers when it is imported)

    handler = RayLog(secret_uris)
    loggers = [logging.getLogger(name) for name in ("ray", "ray.tune", "ray.train", "ray.data")]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    log.setLevel(logging.INFO)
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)  # it misses log files that were never asked for
    for logger in loggers:
        logger.handlers = [handler]
        logger.propagate = False
    try:
        with warnings.catch_warnings(), private.worker_output_to(handler.add_output):
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield handler
    finally:
        for logger, (handlers, propagate) in zip(loggers, before, strict=True):
            logger.handlers = handlers
            logger.propagate = propagate
        with suppress(OSError):
            handler.stream.close()
