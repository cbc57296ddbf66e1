"""The writer's process. It follows the journal through any outage, until the driver tells it to end, or is gone."""

import io
import logging
import math
import os
import select
import sys
import threading
import time
from contextlib import suppress

from raybench.errors import BadInput
from raybench.redaction import redact
from raybench.results.folder import ResultsFolder
from raybench.tracking import database
from raybench.tracking.outline import Outline
from raybench.tracking.writer import BEHIND, DOWN, FINISH, LEVEL, REFUSED, STOP

EVERY_SECONDS = 2
LONGEST_PAUSE_SECONDS = 15  # between attempts on a store that is down
# Once it is told to end, it gives up after this many attempts, or seconds, without a run written.
LAST_ATTEMPTS, LAST_SECONDS = 3, 20
CATCH_UP_SECONDS = {STOP: 1, b"": 10}  # before it closes its runs, if the driver is interrupted, or gone
LIFE_SECONDS = 30  # it exits this long after either, even if a request hangs

log = logging.getLogger(__name__)


class Orders:
    """Listens on standard input, in a thread, since a request can hang."""

    def __init__(self) -> None:
        self.ending = threading.Event()
        self.begun = False  # until then, there is no run to close
        self.close_at = math.inf
        threading.Thread(target=self._listen, args=(os.getppid(),), daemon=True).start()

    def _listen(self, driver: int) -> None:
        order = None
        while order not in CATCH_UP_SECONDS:
            if select.select([0], [], [], 1)[0]:
                order = os.read(0, 1)
            elif os.getppid() != driver:  # something that it forked keeps the pipe open
                order = b""
            if order == FINISH:
                self.ending.set()
        self.close_at = time.monotonic() + CATCH_UP_SECONDS[order]
        self.ending.set()
        time.sleep(LIFE_SECONDS if self.begun or order != STOP else 0)
        os._exit(BEHIND)


def follow(folder: ResultsFolder, uri: str, orders: Orders) -> int:
    from raybench.tracking.mirror import Mirror  # slow, and an order may come meanwhile

    outline, mirror = Outline(folder), None
    failures = last_failures = 0
    wrote_at = said_at = time.monotonic()

    def go_on() -> bool:
        nonlocal said_at
        if mirror and mirror.written and time.monotonic() - said_at > 1:
            said_at = time.monotonic()
            _say(mirror.behind)
        return time.monotonic() < orders.close_at

    while True:
        if not (last := orders.ending.is_set()):
            wrote_at = time.monotonic()
        try:
            orders.begun = uri != database.embedded_uri(folder) or folder.mlflow.exists()
            mirror = mirror or Mirror(outline, uri)
            orders.begun = True
            mirror.catch_up(go_on)
            if last:
                mirror.close(uploading=math.isinf(orders.close_at))
                return BEHIND if mirror.behind else LEVEL
            _say(mirror.behind)
            failures = 0
        except BadInput as error:
            _say(error)
            return REFUSED
        except Exception:
            if not failures:
                log.exception("MLflow can't be written")
            _say(DOWN)
            if mirror and mirror.written:
                failures, last_failures, wrote_at = 0, 0, time.monotonic()
            mirror, failures, last_failures = None, failures + 1, last_failures + last
            if last and (last_failures >= LAST_ATTEMPTS or time.monotonic() - wrote_at > LAST_SECONDS):
                return BEHIND
        if last:
            time.sleep(0.5)
        else:
            orders.ending.wait(min(EVERY_SECONDS * max(1, failures), LONGEST_PAUSE_SECONDS))


def _say(news: object) -> None:
    with suppress(OSError):  # the driver is gone
        os.write(1, f"{news}\n".encode(errors="replace"))


class _Log(io.TextIOBase):
    """Libraries quote the URI in their errors. And a full disk must not stop the writer."""

    def __init__(self, uri: str) -> None:
        self._uri = uri

    def write(self, text: str) -> int:
        with suppress(OSError):
            os.write(2, redact(text, self._uri).encode(errors="replace"))
        return len(text)


def main() -> int:
    # The priority of Ray's workers, which would otherwise wait for MLflow's imports.
    os.nice(int(os.environ.get("RAY_worker_niceness", "15")))  # noqa: SIM112
    folder, uri, orders = ResultsFolder(sys.argv[1]), os.environ["MLFLOW_TRACKING_URI"], Orders()
    sys.stdout = sys.stderr = _Log(uri)
    logging.basicConfig(format="%(asctime)s %(message)s")
    with database.lock(folder, uri):  # the writer of a killed run may still be closing its runs
        return follow(folder, uri, orders)


if __name__ == "__main__":
    sys.exit(main())
