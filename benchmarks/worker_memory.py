"""Does a worker's memory grow from trial to trial? One search of 100 short trials on one slot.

python benchmarks/worker_memory.py t5-small data.path=samsum/
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from raybench.report.text import table
from raybench.results.index import FolderIndex

SETTINGS = [
    *("optimizers=adam", "modes=basic", "strategies=random", "search.budget=100", "resources.slots=1"),
    *("train.steps=1", "train.evals=1", "train.batch_size=2", "metrics=loss", "search.objective=loss"),
    *("data.limit.validation=2", "data.limit.test=2"),
]


def largest_child(driver: psutil.Process) -> float:
    """In resident gigabytes."""
    with suppress(psutil.Error):
        return max((child.memory_info().rss for child in driver.children(recursive=True)), default=0) / 1e9
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec")
    parser.add_argument("settings", nargs="*", help="as for --set")
    options = parser.parse_args()
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as scratch:
        out, samples = Path(scratch) / "out", []
        settings = [f"--set={setting}" for setting in SETTINGS + options.settings]
        command = [sys.executable, "-m", "raybench", "run", options.spec, "--out", out, *settings]
        driver = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while driver.poll() is None:
            samples.append((time.time(), largest_child(driver)))
            time.sleep(0.1)
        if driver.returncode:
            sys.exit(driver.returncode)
        jobs = [job for job in FolderIndex.read(out).work if job.trained][:100]
    rows = []
    for at in range(0, len(jobs), 20):
        started, ended = jobs[at].started, jobs[at : at + 20][-1].ended
        rows.append(
            [f"{at + 1} to {at + 20}", f"{max(size for when, size in samples if started <= when <= ended):.2f}"]
        )
    print(table(["trials", "the worker's peak, GB"], rows, left=1))


if __name__ == "__main__":
    main()
