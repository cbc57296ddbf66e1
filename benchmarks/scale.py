"""What grows with the number of trials? One search of tiny trials, on one slot, at each size.

python benchmarks/scale.py [--trials 1000 10000] [--strategy random] [--executor ray]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from raybench.engine.plan import make_plan, prepare
from raybench.engine.scheduler import JobScheduler
from raybench.report.text import table
from raybench.results.index import FolderIndex, Journal
from raybench.spec import loading

SPEC = {
    "name": "scale",
    "data": {
        "name": "synthetic-en-de",
        "limit": {"train": 20, "validation": 2, "test": 2},
        "validation_sample": "by_seed",
    },
    "model": {"family": "lstm", "units": 4, "layers": 1, "encoder": "uni", "attention": "none", "vocabulary": "words"},
    "optimizers": ["sgd"],
    "train": {"steps": 1, "batch_size": 1, "evals": 1},
    "metrics": ["loss"],
    "resources": {"device": "cpu", "slots": 1},
}


def command(spec: Path, out: Path) -> tuple[float, float]:
    """The seconds that `raybench run` takes, and the driver's peak resident megabytes."""
    started, peak = time.monotonic(), [0.0]
    driver = subprocess.Popen([sys.executable, "-m", "raybench", "run", spec, "--out", out], stdout=subprocess.DEVNULL)

    def watch() -> None:  # wait4 would give the largest of the driver and its children
        with suppress(OSError, IndexError):
            while True:
                peak[0] = int(Path(f"/proc/{driver.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
                time.sleep(0.1)

    threading.Thread(target=watch, daemon=True).start()
    if driver.wait():
        sys.exit(driver.returncode)
    return time.monotonic() - started, peak[0]


def measure(trials: int, strategy: str, executor: str, scratch: Path) -> dict[str, float]:
    experiment = loading.load(SPEC, {"search.budget": trials, "strategies": strategy, "resources.executor": executor})
    spec = scratch / "spec.yaml"
    out = scratch / str(trials)
    spec.write_text(loading.to_yaml(experiment))
    _, memory = command(spec, out)
    results = FolderIndex.read(out)
    jobs, count = results.work, len(results.trials)
    idle = jobs[-1].ended - jobs[0].started - sum(job.ended - job.started for job in jobs)

    resuming, _ = command(spec, out)
    plan, replays = make_plan(prepare(experiment)), []
    for _ in range(3):
        started = time.perf_counter()
        assert JobScheduler(plan, Journal(results.folder), lambda scheduler: None).next_job() is None
        replays.append(time.perf_counter() - started)
    return {
        "trials": count,
        "overhead, ms a trial": 1000 * idle / count,
        "resuming, the whole command, ms a trial": 1000 * resuming / count,
        "of which replaying the journal": 1000 * min(replays) / count,
        "driver's peak memory, MB": memory,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, nargs=2, default=[1000, 10_000])
    parser.add_argument("--strategy", default="random")
    parser.add_argument("--executor", default="ray", choices=["ray", "local"])
    options = parser.parse_args()
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (measure(trials, options.strategy, options.executor, Path(scratch)) for trials in options.trials)
    rows = [[name, f"{small[name]:,.2f}", f"{large[name]:,.2f}", f"{large[name] / small[name]:.2f}"] for name in small]
    print(table(["", "small", "large", "ratio"], rows, left=1))


if __name__ == "__main__":
    main()
