"""Ray's messages go to a file of the results folder."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ray._private import worker

from raybench.patching import replaced
from raybench.redaction import redact

log = logging.getLogger("ray.raybench")


@contextmanager
def logging_aside(*uris: str | None) -> Iterator[Callable[[Path], None]]:
    """Keeps Ray's messages and warnings, and what its workers print, off the terminal, and the secrets of `uris` out.

    It yields a function that names their file. Until that is called, they wait in memory.
    """
    import ray.train  # these two give their loggers handlers when they are imported
    import ray.tune  # noqa: F401

    handler = _LogFile(uris)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    loggers = [logging.getLogger(name) for name in ("ray", "ray.tune", "ray.train", "ray.data")]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    log.setLevel(logging.INFO)
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)  # it misses log files that were never asked for
    for logger in loggers:
        logger.handlers, logger.propagate = [handler], False
    try:
        with warnings.catch_warnings(), replaced(worker, "print_to_stdstream", _log_output):
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield handler.open
    finally:
        for logger, (handlers, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
        with suppress(OSError):
            handler.stream.close()


class _LogFile(logging.StreamHandler[Any]):
    def __init__(self, uris: tuple[str | None, ...]) -> None:
        super().__init__(io.StringIO())
        self._uris = uris

    def open(self, path: Path) -> None:
        early, self.stream = self.stream.getvalue(), path.open("a", encoding="utf-8")
        self.stream.write(early)

    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record), *self._uris)

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by whatever else meets it."""


def _log_output(output: dict[str, Any], ignore_prefix: bool) -> None:
    log.info("(%s) %s", output.get("pid"), "\n".join(output["lines"]))
