"""Ends what is left of a local Ray whose driver was killed. Its agents would go on for over a minute."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

MARK = "RAYBENCH_RAY_HOME"
ROUNDS = 3  # a second apart, for a process that was just being started


@contextmanager
def cleaned_up_after_a_kill(home: str) -> Iterator[dict[str, str]]:
    """Yields the variables that mark a process, and its children, as this Ray's."""
    command = [sys.executable, "-P", __file__, home]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as sweeper:
        try:
            yield {MARK: home, "SPT_NOENV": "1"}  # or Ray would write its processes' titles over their variables
        finally:
            sweeper.kill()


def _sweep(home: str) -> None:
    os.read(0, 1)  # returns when the driver is gone
    import psutil

    for _ in range(ROUNDS):
        time.sleep(1)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARK) == home:
                    process.kill()
    shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    _sweep(sys.argv[1])
