"""Chooses the tracking URI, and runs the one MLflow writer in a process of its own, so that training never waits.

Nothing here imports MLflow, which takes seconds.
"""

import logging
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import entry_points
from pathlib import Path
from urllib.parse import urlsplit

from raybench.errors import BadSpec
from raybench.redaction import without_secrets
from raybench.results.folder import ResultsFolder
from raybench.tracking.database import embedded_uri

COMMAND = [sys.executable, "-P", "-m", "raybench.tracking.process"]

NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true"}
DEFAULT_TIMEOUT = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
WRITER_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # a request that timed out may have been stored, and would be again
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # printing it costs a request for each run
}

FINISH_SECONDS = 120  # the longest wait for MLflow at the end of a run
STOP_SECONDS = 5  # the longest wait after Ctrl-C
EXPLAIN_AFTER_SECONDS = 15
MAX_RESTARTS = 2  # of a process that dies after it was told to finish

# The process takes these commands on its standard input.
FINISH = b"f"  # sync everything, close the runs, and exit
STOP = b"s"  # close the runs, and exit

# Each line of its standard output is this word, the number of runs left to write, or the reason why it refuses.
DOWN = "down"

EXIT_SYNCED = 0
EXIT_BEHIND = 3
EXIT_REFUSED = 4

_SERVER_SCHEMES = ("http", "https")
_DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
_STORE_PLUGINS = "mlflow.tracking_store"  # the group of entry points by which a package adds a scheme to MLflow
_URI_REMEDY = "Give a server (http://host:5000) or a database (sqlite:///mlflow.db), or leave it unset."

log = logging.getLogger(__name__)


@contextmanager
def following(folder: ResultsFolder, uri: str) -> Iterator[None]:
    """Keeps MLflow in sync with the journal during the block. MLflow can't fail the block, or hold it up for long."""
    writer = Writer(folder, uri)
    try:
        yield
    except KeyboardInterrupt:
        writer.stop()
        raise
    finally:
        if not writer.stopped and not writer.finish(FINISH_SECONDS):
            command = ["raybench", "track", str(folder.root)]
            if uri != embedded_uri(folder):
                command.append(without_secrets(uri))
            log.warning(
                "MLflow is behind the journal: %s. Nothing is lost. To sync it, repeat this command, or run: %s",
                writer.why_behind,
                shlex.join(command),
            )


class Writer:
    """Starts the writer's process, and supervises it from a thread that restarts it if it dies."""

    def __init__(self, folder: ResultsFolder, uri: str) -> None:
        self._folder = folder
        self._uri = uri
        self._log_file = folder.logs / "mlflow.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._command = b""  # the last one sent, which a restarted process is sent too
        self._command_lock = threading.Lock()
        self._command_sent = threading.Event()
        self._down = False
        self._refusal = ""
        self._runs_left = 0
        self._most_runs_left = 0
        self.synced = False
        self.ended = threading.Event()
        threading.Thread(target=self._supervise, daemon=True).start()

    @property
    def stopped(self) -> bool:
        return self._command == STOP

    @property
    def why_behind(self) -> str:
        """A clause that says why MLflow lacks part of the journal."""
        if self._refusal:
            return self._refusal.rstrip(".")
        if self._down:
            return f"it can't be written, as {self._log_file} shows"
        if self._runs_left:
            return f"it is slow, and {self._runs_left:,} runs are left"
        return "it is too slow to answer"

    def finish(self, timeout_seconds: float) -> bool:
        """Waits until MLflow is in sync with the journal, and returns whether it is."""
        try:
            self.send(FINISH)
            waited = 0
            while waited < timeout_seconds and not self.ended.wait(1):
                waited += 1
                if waited == EXPLAIN_AFTER_SECONDS:
                    log.info("Waiting for MLflow to catch up. Ctrl-C leaves the rest for later.")
                elif waited > EXPLAIN_AFTER_SECONDS and self._runs_left:
                    share = 1 - self._runs_left / self._most_runs_left
                    log.info("MLflow: %s runs to go", f"{self._runs_left:,}", extra={"share": share})
        finally:
            self.stop()
        return self.synced

    def stop(self) -> None:
        """Has the process close its runs. If the store is slow, the process goes on alone for 30 seconds at most."""
        self.send(STOP)
        self.ended.wait(STOP_SECONDS)

    def send(self, command: bytes) -> None:
        """Sends `FINISH` or `STOP` to the process, without waiting for it."""
        with self._command_lock, suppress(OSError, ValueError):  # the process has already exited
            self._command = command
            self._command_sent.set()
            if self._process and self._process.stdin:
                self._process.stdin.write(command)

    def _supervise(self) -> None:
        pause_seconds = 1
        restarts = 0
        while not self.stopped and restarts <= MAX_RESTARTS:
            try:
                status = self._run_process()
            except OSError:  # such as a full disk
                status = None
            self.synced = status == EXIT_SYNCED
            if status in (EXIT_SYNCED, EXIT_BEHIND, EXIT_REFUSED):
                break
            self._receive(DOWN)
            if self._command_sent.wait(pause_seconds):
                restarts += 1
            pause_seconds = min(2 * pause_seconds, 60)
        self.ended.set()

    def _run_process(self) -> int:
        self._log_file.parent.mkdir(exist_ok=True)
        with self._log_file.open("ab") as errors, self._command_lock:
            process = self._process = subprocess.Popen(
                [*COMMAND, str(self._folder.root)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                # The URI may hold a password, and other users can see a process's arguments.
                env=DEFAULT_TIMEOUT | os.environ | NO_TELEMETRY | WRITER_SETTINGS | {"MLFLOW_TRACKING_URI": self._uri},
                start_new_session=True,  # Ctrl-C must not end it before it has closed its runs
            )
            assert process.stdin and process.stdout
            process.stdin.write(self._command)
        with process:
            for line in process.stdout:
                self._receive(line.decode(errors="replace").strip())
            return process.wait()

    def _receive(self, message: str) -> None:
        is_training = not self._command
        if message.isdecimal():
            if self._down and is_training:
                log.info("MLflow can be written again, and is catching up.")
            self._down = False
            self._runs_left = int(message)
            self._most_runs_left = max(self._runs_left, self._most_runs_left)
            return
        was_down = self._down
        self._down = True
        self._refusal = "" if message == DOWN else message
        if is_training and not was_down:
            log.warning("MLflow is behind for now: %s. Training goes on.", self.why_behind)


def choose_uri(given: str | None, folder: ResultsFolder) -> str:
    """Returns the tracking URI to write to, and refuses one that can never work. It opens and creates nothing."""
    uri = given or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        return embedded_uri(folder)
    problem = _problem_with(uri)
    if problem is None:
        return uri
    if given:
        raise BadSpec("tracking.uri", problem)
    raise BadSpec("", f"MLFLOW_TRACKING_URI: {problem}")


def _problem_with(uri: str) -> str | None:
    """Returns why this URI can never be written, and the remedy. Returns None if it may work."""
    scheme = uri.partition(":")[0].lower()
    if scheme.startswith("databricks"):
        return f"raybench can't write to Databricks, whose experiments must be paths in a workspace. {_URI_REMEDY}"
    if scheme in _SERVER_SCHEMES:
        cause = _problem_with_server(uri)
    elif scheme.partition("+")[0] in _DATABASE_SCHEMES:
        cause = _problem_with_database(uri)
    elif entry_points(group=_STORE_PLUGINS, name=scheme):
        cause = None
    elif scheme == "file" or "://" not in uri:
        cause = "it is neither a server nor a database"
    else:
        cause = f"it knows no scheme {scheme}://"
    if cause is None:
        return None
    return f"MLflow can't write to {without_secrets(uri)}: {cause}. {_URI_REMEDY}"


def _problem_with_server(uri: str) -> str | None:
    try:
        parts = urlsplit(uri)
        _ = parts.port  # reading it checks it
    except ValueError:
        return "its host or port is not valid"
    if parts.fragment:
        return "it is a page of the UI, and the server's address ends before the #"
    return None if parts.hostname else "it names no host"


def _problem_with_database(uri: str) -> str | None:
    from sqlalchemy import make_url  # imported late, since most runs name no database
    from sqlalchemy.exc import ArgumentError

    try:
        url = make_url(uri)
        url.get_dialect().import_dbapi()
    except ImportError as error:
        return f"its driver, the Python package {error.name}, is not installed"
    except (ArgumentError, ValueError):
        return "it is no database URL that SQLAlchemy can read"
    if url.get_backend_name() != "sqlite":
        return None
    if url.host or url.database in (None, "", ":memory:"):
        return "it names no file, whose path must follow three slashes"
    return "it is a folder" if Path(str(url.database)).is_dir() else None
