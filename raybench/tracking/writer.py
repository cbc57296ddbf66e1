"""Runs the one MLflow writer in a process of its own, so that no slot ever waits for MLflow."""

import logging
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from raybench.errors import BadSpec
from raybench.redaction import without_secrets
from raybench.results.folder import ResultsFolder
from raybench.tracking.database import embedded_uri
from raybench.tracking.uris import problem_with

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true"}
TIMEOUT = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}  # unless the user has set another
_WRITING = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # a request that timed out may have been stored, and would be again
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",  # a connection that is kept would outlive a deleted file
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # that costs a request for each run
}

PATIENCE_SECONDS = 120  # at the end of a run
HASTE_SECONDS = 5  # after Ctrl-C
SILENCE_SECONDS = 15  # before a wait is explained
RESTARTS = 2  # of a writer that dies, once the run has ended

FINISH, STOP = b"f", b"s"  # orders, on its standard input
DOWN = "down"  # each line of its standard output is this, the number of runs left, or the message of a refusal
LEVEL, BEHIND, REFUSED = 0, 3, 4  # its exit statuses

log = logging.getLogger(__name__)


def choose_uri(given: str | None, folder: ResultsFolder) -> str:
    """Returns the tracking URI to write to, and refuses one that can never work. It opens and creates nothing."""
    uri = given or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        return embedded_uri(folder)
    problem = problem_with(uri)
    if problem is None:
        return uri
    if given:
        raise BadSpec("tracking.uri", problem)
    raise BadSpec("", f"MLFLOW_TRACKING_URI: {problem}")


@contextmanager
def following(folder: ResultsFolder, uri: str) -> Iterator[None]:
    """MLflow follows the journal during the block. Nothing that it does can fail the block, or hold it up for long."""
    writer = Writer(folder, uri)
    try:
        yield
    except KeyboardInterrupt:
        writer.stop()
        raise
    finally:
        if not writer.stopped and not writer.finish(PATIENCE_SECONDS):
            where = "" if uri == embedded_uri(folder) else f" {shlex.quote(without_secrets(uri))}"
            later = f"The same command goes on with it, and so does: raybench track {shlex.quote(str(folder.root))}"
            log.warning("MLflow is behind the journal: %s. Nothing is lost. %s%s", writer.cause, later, where)


class Writer:
    """Keeps the process going, from a thread."""

    def __init__(self, folder: ResultsFolder, uri: str) -> None:
        self._folder, self._uri, self._log = folder, uri, folder.logs / "mlflow.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._order, self._ordering = b"", threading.Lock()
        self._ordered, self._done = threading.Event(), threading.Event()
        self._down, self._refusal, self._level = False, "", False
        self._behind = self._most_behind = 0
        threading.Thread(target=self._supervise, daemon=True).start()

    @property
    def stopped(self) -> bool:
        return self._order == STOP

    @property
    def cause(self) -> str:
        """Why it isn't level."""
        slow = f"it is slow, and {self._behind:,} runs are left" if self._behind else "it is too slow to answer"
        return self._refusal.rstrip(".") or (f"it can't be written, as {self._log} shows" if self._down else slow)

    def finish(self, patience: float) -> bool:
        """Waits until MLflow is level, and says whether it is."""
        try:
            self._give(FINISH)
            waited = 0
            while waited < patience and not self._done.wait(1):
                waited += 1
                if waited == SILENCE_SECONDS:
                    log.info("Waiting for MLflow to catch up. Ctrl-C leaves the rest for later.")
                elif waited > SILENCE_SECONDS and self._behind:
                    share = 1 - self._behind / self._most_behind
                    log.info("MLflow: %s runs to go", f"{self._behind:,}", extra={"share": share})
        finally:
            self.stop()
        return self._level

    def stop(self) -> None:
        """It closes its runs. If the store is too slow for that, it goes on alone for half a minute at most."""
        self._give(STOP)
        self._done.wait(HASTE_SECONDS)

    def _give(self, order: bytes) -> None:
        with self._ordering, suppress(OSError, ValueError):  # it has ended
            self._order = order
            self._ordered.set()
            if self._process and self._process.stdin:
                self._process.stdin.write(order)

    def _supervise(self) -> None:
        pause, restarts = 1, 0
        while not self.stopped and restarts <= RESTARTS:
            try:
                status = self._run()
            except OSError:  # such as a full disk
                status = None
            self._level = status == LEVEL
            if status in (LEVEL, BEHIND, REFUSED):
                break
            self._hear(DOWN)
            restarts += self._ordered.wait(pause)
            pause = min(2 * pause, 60)
        self._done.set()

    def _run(self) -> int:
        self._log.parent.mkdir(exist_ok=True)
        with self._log.open("ab") as errors, self._ordering:
            process = self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "raybench.tracking.process", str(self._folder.root)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                # The URI is no argument, since it may hold a password.
                env=TIMEOUT | os.environ | QUIET | _WRITING | {"MLFLOW_TRACKING_URI": self._uri},
                start_new_session=True,  # Ctrl-C must not reach it before it has closed its runs
            )
            assert process.stdin and process.stdout
            process.stdin.write(self._order)
        with process:
            for line in process.stdout:
                self._hear(line.decode(errors="replace").strip())
            return process.wait()

    def _hear(self, news: str) -> None:
        if news.isdecimal():
            if self._down and not self._order:
                log.info("MLflow can be written again, and catches up.")
            self._down, self._behind, self._most_behind = False, int(news), max(int(news), self._most_behind)
            return
        self._refusal = "" if news == DOWN else news
        was_down, self._down = self._down, True
        if not (was_down or self._order):
            log.warning("MLflow is behind for now: %s. Training goes on.", self.cause)
