"""Kills what is left of a local Ray whose driver was killed. Its agents would otherwise run on for over a minute."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

MARK = "RAYBENCH_RAY_HOME"
ROUNDS = 3  # a second apart, to catch a process that was still starting


@contextmanager
def cleaned_up_after_a_kill(home: str) -> Iterator[dict[str, str]]:
    """Keeps a process waiting that cleans up if this one dies within the block.

    Yields the environment variables that mark a process, and its children, as part of this Ray.
    """
    command = [sys.executable, "-P", __file__, home]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as sweeper:
        try:
            yield {MARK: home, "SPT_NOENV": "1"}  # or Ray would write its processes' titles over their environment
        finally:
            sweeper.kill()


def _sweep(home: str) -> None:
    """Waits for the driver to die, then kills the marked processes and deletes Ray's folder."""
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
