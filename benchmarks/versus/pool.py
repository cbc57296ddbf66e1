"""What Ray costs: whole runs of raybench on a small LSTM, always on CPUs, and Ray's own way of running trials."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from raybench.results.index import FolderIndex
from raybench.spec import loading
from versus import work
from versus.turns import Turns
from versus.work import Setting

IDLE, TRIALS, START = "idle seconds a trial", "trials an hour", "seconds to the first step"
SPEC = {"optimizers": "adam", "modes": "basic", "seeds": 1, "train.steps": 60, "train.evals": 3, "metrics": "loss"}
ONE_SLOT = {"resources.device": "cpu", "resources.slots": 1, "resources.executor": "ray"}


def run(overrides: dict[str, Any]) -> FolderIndex:
    with tempfile.TemporaryDirectory() as folder:
        spec = loading.load("quickstart", SPEC | ONE_SLOT | overrides)
        path = Path(folder) / "spec.yaml"
        path.write_text(loading.to_yaml(spec))
        subprocess.run([sys.executable, "-m", "raybench", "run", path, "--out", Path(folder) / "out"], check=True)
        return FolderIndex.read(Path(folder) / "out")


def _thirds(values: list[float]) -> list[list[float]]:
    size = len(values) // work.ROUNDS
    return [values[at * size : (at + 1) * size] for at in range(work.ROUNDS)]


def idle(turns: Turns, setting: Setting) -> None:
    """Each trial waits for the last one's result. All but training and evaluating is idle, with MLflow's writer on."""
    turns.begin()
    results = run({"strategies": "tpe", "search.budget": 25})
    gaps = []
    for earlier, job in itertools.pairwise(job for job in results.work if job.trained):
        busy = sum(e.train_seconds + e.eval_seconds for e in results.evaluations(job.training))
        gaps.append(job.ended - earlier.ended - busy)
    turns.figures[IDLE] = list(map(statistics.fmean, _thirds(gaps)))


def _trials_an_hour(turns: Turns, slots: int) -> None:
    """From the time when every slot has done a trial."""
    turns.begin()
    overrides = {"strategies": "random", "search.budget": 42 * slots, "search.parallel": 4, "resources.slots": slots}
    jobs = [job for job in run(overrides).work if job.trained]
    warm = max(min(job.ended for job in jobs if job.slot == slot) for slot in range(slots))
    ends = sorted(job.ended for job in jobs if job.ended >= warm)
    waits = [later - earlier for earlier, later in itertools.pairwise(ends)]
    turns.figures[TRIALS] = [3600 / statistics.fmean(part) for part in _thirds(waits)]


def one_slot(turns: Turns, setting: Setting) -> None:
    _trials_an_hour(turns, 1)


def two_slots(turns: Turns, setting: Setting) -> None:
    _trials_an_hour(turns, 2)


def start_on_ray(turns: Turns, setting: Setting) -> None:
    _start(turns, "ray")


def start_locally(turns: Turns, setting: Setting) -> None:
    _start(turns, "local")


def _start(turns: Turns, executor: str) -> None:
    """To the end of a trial of one step, which follows the scoring of the untrained model."""
    for _ in range(work.ROUNDS):
        turns.begin()
        started = time.time()
        one_step = {"strategies": "random", "search.budget": 1, "train.steps": 1, "train.evals": 1}
        results = run(one_step | {"resources.executor": executor})
        turns.figures[START].append(next(job.ended for job in results.work if job.trained) - started)


def _plain_ray(mode: str) -> list[float]:
    """The times at which its trainings took their step."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "versus.plain_ray", mode, folder], check=True)
        return sorted(float(path.name) for path in Path(folder, "steps").iterdir())


def nested_idle(turns: Turns, setting: Setting) -> None:
    turns.begin()
    turns.figures[IDLE] = [later - earlier for earlier, later in itertools.pairwise(_plain_ray("nested"))]


def bare_start(turns: Turns, setting: Setting) -> None:
    for _ in range(work.ROUNDS):
        turns.begin()
        started = time.time()
        turns.figures[START].append(_plain_ray("bare")[0] - started)
