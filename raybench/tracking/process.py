"""The writer's process. It keeps MLflow in sync through any outage, until the driver tells it to end or is gone."""

import gc
import io
import logging
import math
import os
import select
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from raybench.errors import BadInput
from raybench.redaction import redact
from raybench.results.folder import ResultsFolder
from raybench.results.index import FolderIndex
from raybench.tracking import database
from raybench.tracking.writer import DOWN, EXIT_BEHIND, EXIT_REFUSED, EXIT_SYNCED, FINISH, STOP

POLL_SECONDS = 2.0
MAX_RETRY_SECONDS = 15.0  # the longest pause between attempts on a store that is down

# Once it is told to end, it gives up after this many attempts, or this many seconds, without a run written.
LAST_ATTEMPTS = 3
LAST_SECONDS = 20.0

DRIVER_GONE = b""  # what standard input gives once the driver has closed it
SYNC_SECONDS = {STOP: 1.0, DRIVER_GONE: 10.0}  # after either, it syncs this much longer, and then closes its runs
EXIT_SECONDS = 30.0  # after either, it exits within this time, even if a request hangs

# The allocations between garbage collections. At Python's default, collecting takes a quarter of this process's start.
GC_THRESHOLD = 200_000

log = logging.getLogger(__name__)


class DriverListener:
    """Reads the driver's commands from standard input. It has a thread of its own, since a request can hang."""

    def __init__(self) -> None:
        self.ending = threading.Event()
        self.may_have_open_runs = False
        self.sync_deadline = math.inf  # on the monotonic clock
        threading.Thread(target=self._listen, args=(os.getppid(),), daemon=True).start()

    def _listen(self, driver_pid: int) -> None:
        command = None
        while command not in SYNC_SECONDS:
            if select.select([0], [], [], 1)[0]:
                command = os.read(0, 1)
            elif os.getppid() != driver_pid:  # a process that the driver forked keeps the pipe open
                command = DRIVER_GONE
            if command == FINISH:
                self.ending.set()
        self.sync_deadline = time.monotonic() + SYNC_SECONDS[command]
        self.ending.set()
        if self.may_have_open_runs or command == DRIVER_GONE:
            time.sleep(EXIT_SECONDS)
        os._exit(EXIT_BEHIND)


def follow(folder: ResultsFolder, uri: str, driver: DriverListener) -> int:
    """Syncs MLflow with the journal until the driver ends it, and returns the exit status."""
    # These import MLflow, which takes seconds, and the driver may stop this process meanwhile.
    from raybench.tracking.embedded import is_damage
    from raybench.tracking.mirror import Mirror

    is_embedded = uri == database.embedded_uri(folder)
    index = FolderIndex(folder)
    mirror = None
    damaged = False
    failures = failures_since_ending = 0
    wrote_at = reported_at = time.monotonic()

    def keep_going() -> bool:
        nonlocal reported_at
        if mirror and mirror.runs_written and time.monotonic() - reported_at > 1:
            reported_at = time.monotonic()
            _tell_driver(mirror.runs_left)
        return time.monotonic() < driver.sync_deadline

    while True:
        ending = driver.ending.is_set()
        if not ending:
            wrote_at = time.monotonic()
        try:
            if mirror is None:
                driver.may_have_open_runs = not is_embedded or folder.mlflow.exists()
                mirror = Mirror(index, uri, damaged=damaged)
                driver.may_have_open_runs = True
            mirror.sync(keep_going)
            if ending:
                mirror.close(upload=math.isinf(driver.sync_deadline))
                return EXIT_BEHIND if mirror.runs_left else EXIT_SYNCED
            _tell_driver(mirror.runs_left)
            failures = 0
        except BadInput as error:
            _tell_driver(error)
            return EXIT_REFUSED
        except Exception as error:
            if not failures:
                log.exception("MLflow can't be written")
            _tell_driver(DOWN)
            if mirror and mirror.runs_written:
                failures = failures_since_ending = 0
                wrote_at = time.monotonic()
            mirror = None
            damaged = is_embedded and is_damage(error)
            failures += 1
            if ending:
                failures_since_ending += 1
                if failures_since_ending >= LAST_ATTEMPTS or time.monotonic() - wrote_at > LAST_SECONDS:
                    return EXIT_BEHIND
        if ending:
            time.sleep(POLL_SECONDS / 4)
        else:
            driver.ending.wait(min(POLL_SECONDS * max(1, failures), MAX_RETRY_SECONDS))


def _tell_driver(message: object) -> None:
    with suppress(OSError):  # the driver is gone
        os.write(1, f"{message}\n".encode(errors="replace"))


class _RedactedStderr(io.TextIOBase):
    """Writes to standard error without the URI's secrets, which libraries quote. A full disk raises no error."""

    def __init__(self, uri: str) -> None:
        self._uri = uri

    def write(self, text: str) -> int:
        with suppress(OSError):
            os.write(2, redact(text, self._uri).encode(errors="replace"))
        return len(text)


def main() -> NoReturn:
    # This is the priority of Ray's workers, which would otherwise wait for MLflow's imports.
    os.nice(int(os.environ.get("RAY_worker_niceness", "15")))  # noqa: SIM112
    gc.set_threshold(GC_THRESHOLD)
    folder = ResultsFolder(sys.argv[1])
    uri = os.environ["MLFLOW_TRACKING_URI"]
    driver = DriverListener()
    sys.stdout = sys.stderr = _RedactedStderr(uri)
    logging.basicConfig(format="%(asctime)s %(message)s")
    with database.writer_lock(folder, uri):  # the writer of a killed run may still be closing its runs
        status = follow(folder, uri, driver)
    os._exit(status)  # every write has ended, and the driver shouldn't wait for MLflow's modules to be unloaded


if __name__ == "__main__":
    main()
