"""Kills one experiment's driver or worker again and again, and compares the end with an undisturbed run.

python benchmarks/kills.py [--random 20] [--in-writes 6] [--seed 1]
"""

import argparse
import csv
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from raybench.results.index import FolderIndex
from raybench.search.registry import STRATEGIES
from raybench.spec import loading
from raybench.tracking.database import embedded_uri

SPEC = {
    "name": "kills",
    "data": {
        "name": "synthetic-en-de",
        "limit": {"train": 200, "validation": 20, "test": 20},
        "validation_sample": "by_seed",
    },
    "model": {"family": "lstm", "units": 32, "layers": 1, "encoder": "uni", "vocabulary": "words"},
    "optimizers": [{"name": "sgd", "space": {"lr": {"log": [0.01, 1000]}}}, "adam"],
    "modes": ["default", "full"],
    "strategies": list(STRATEGIES),
    "seeds": [1, 2],
    "train": {"steps": 18, "batch_size": 8, "evals": 9},
    "search": {"budget": 4},
    "generate": {"max_new_tokens": 8},
    "metrics": ["bleu"],
    "resources": {"device": "cpu", "slots": 2, "checkpoint_every": "0.1s"},
}
# Python ignores SIGXFSZ. Heeded, it lets a limit on file sizes kill the driver half-way through a row.
DRIVER = "import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); from raybench.cli import console; console()"
OUTLIVE_SECONDS = 60


class Run:
    """One results folder, and whichever driver is at work on it."""

    def __init__(self, spec: Path, out: Path) -> None:
        self.spec, self.out, self.journal = spec, out, out / "journal.jsonl"
        self.longest_survival = 0.0
        self.start()

    def start(self) -> None:
        command = [sys.executable, "-c", DRIVER, "run", str(self.spec), "--out", str(self.out)]
        with self.out.with_suffix(".log").open("a") as log:
            self.driver = psutil.Popen(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
        self._jobs_at_start = self.count("work")

    def count(self, kind: str) -> int:
        return self.journal.read_bytes().count(f'"kind":"{kind}"'.encode()) if self.journal.exists() else 0

    def wait_until(self, condition: Callable[[], object], every: float = 0.02) -> None:
        while not condition():
            if self.driver.poll() is not None:
                sys.exit(f"The run ended too soon:\n{self.out.with_suffix('.log').read_text()}")
            time.sleep(every)

    def wait_for_jobs(self, count: int = 0) -> None:
        self.wait_until(lambda: self.count("work") > max(count, self._jobs_at_start))

    def workers(self) -> list[psutil.Process]:
        found = []
        for child in self.driver.children(recursive=True):
            with suppress(psutil.Error):
                found += [child] if "RayTrainWorker" in " ".join(child.cmdline()) else []
        return found

    def kill_worker(self, dice: random.Random) -> None:
        self.wait_until(self.workers)
        dice.choice(self.workers()).kill()

    def kill_driver(self, how: Callable[[], object] | None = None) -> None:
        family = self.driver.children(recursive=True)
        (how or self.driver.kill)()
        self.driver.wait()
        died = time.monotonic()
        while any(map(_alive, family)):
            if time.monotonic() - died > OUTLIVE_SECONDS:
                sys.exit(f"These outlived the driver: {[member.cmdline() for member in filter(_alive, family)]}")
            time.sleep(0.1)
        self.longest_survival = max(self.longest_survival, time.monotonic() - died)

    def kill_in_a_row(self) -> None:
        """The kernel writes up to the limit, and kills the driver when it tries to write the rest."""

        def limit() -> None:
            self.driver.suspend()
            time.sleep(0.1)
            self.driver.rlimit(resource.RLIMIT_CORE, (0, 0))
            self.driver.rlimit(resource.RLIMIT_FSIZE, (self.journal.stat().st_size + 40,) * 2)
            self.driver.resume()

        self.kill_driver(limit)
        assert self.driver.returncode == -signal.SIGXFSZ and not self.journal.read_bytes().endswith(b"\n")

    def freeze_in_a_checkpoint(self) -> list[psutil.Process]:
        """Stops all workers at a moment when one has begun a checkpoint and not ended it, and returns them."""
        while True:
            self.wait_until(self.workers)
            workers, before = self.workers(), set(self.out.glob("checkpoints/*.safetensors.partial"))

            def begun() -> set[Path]:
                return set(self.out.glob("checkpoints/*.safetensors.partial")) - before  # noqa: B023

            self.wait_until(begun, every=0)
            with suppress(psutil.NoSuchProcess):
                for worker in workers:
                    worker.suspend()
            time.sleep(0.2)
            if begun():
                return workers
            for worker in filter(_alive, workers):
                worker.resume()

    def finish(self) -> None:
        if self.driver.wait():
            sys.exit(self.out.with_suffix(".log").read_text())


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def disturb(run: Run, kind: str, dice: random.Random) -> None:
    time.sleep(dice.uniform(0, 0.2))
    if kind == "worker":
        run.kill_worker(dice)
    elif kind == "worker, in a checkpoint":
        for worker in run.freeze_in_a_checkpoint():
            worker.kill()
    elif kind == "driver, in a checkpoint":
        run.freeze_in_a_checkpoint()
        run.kill_driver()
    elif kind == "driver, in a journal row":
        run.kill_in_a_row()
    else:
        run.kill_driver()
    if kind == "driver, and again as it starts":
        run.start()
        time.sleep(dice.uniform(1, 15))
        run.kill_driver()
    if kind.startswith("driver"):
        run.start()


def without_times(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return [row | {"seconds": ""} for row in csv.DictReader(file)]


def trials_in_mlflow(out: Path) -> Counter[str]:
    query = (
        "import sys, mlflow; mlflow.set_tracking_uri(sys.argv[1]);"
        "runs = mlflow.search_runs(search_all_experiments=True, filter_string=\"tags.kind = 'trial'\");"
        "print(*runs['tags.trial'], sep='\\n')"
    )
    command = ["env", "MLFLOW_DISABLE_TELEMETRY=true", sys.executable, "-c", query]
    uri = embedded_uri(FolderIndex.read(out).folder)
    return Counter(subprocess.run([*command, uri], capture_output=True, text=True, check=True).stdout.splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", type=int, default=20, help="kills at random moments")
    parser.add_argument("--in-writes", type=int, default=6, help="kills in the middle of a write")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    dice = random.Random(options.seed)

    with tempfile.TemporaryDirectory() as scratch:
        (spec := Path(scratch) / "spec.yaml").write_text(loading.to_yaml(loading.load(SPEC)))
        (calm := Run(spec, Path(scratch) / "calm")).finish()

        kinds = dice.choices(["worker", "driver", "driver, and again as it starts"], [5, 4, 1], k=options.random)
        in_writes = ["driver, in a journal row", "worker, in a checkpoint", "driver, in a checkpoint"]
        kinds += (in_writes * options.in_writes)[: options.in_writes]
        dice.shuffle(kinds)
        moments = sorted(dice.sample(range(int(0.8 * calm.count("work"))), len(kinds)))
        run = Run(spec, Path(scratch) / "disturbed")
        try:
            for moment, kind in zip(moments, kinds, strict=True):
                run.wait_for_jobs(moment)
                print(f"after {run.count('work')} of {calm.count('work')} jobs: {kind}", flush=True)
                disturb(run, kind, dice)
            run.finish()
        finally:
            with suppress(psutil.NoSuchProcess):
                run.driver.kill()

        trials = without_times(calm.out / "trials.csv")
        checks = {
            "results.csv is equal": (run.out / "results.csv").read_bytes() == (calm.out / "results.csv").read_bytes(),
            f"trials.csv is equal, with {len(trials)} trials": without_times(run.out / "trials.csv") == trials,
            "MLflow holds each trial once": trials_in_mlflow(run.out) == Counter(row["trial"] for row in trials),
        }
    for check, holds in checks.items():
        print(f"{check}: {'yes' if holds else 'NO'}")
    print(f"No process outlived its driver by more than {run.longest_survival:.0f} s")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
