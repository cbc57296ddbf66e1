"""Real runs, in processes of their own, on real Ray and MLflow."""

import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import joblib
import pytest
from helpers import TINY, command, read_csv
from processes import RAYBENCH, mlflow_runs, running, wait_for

import raybench
from raybench.optimizers.registry import OPTIMIZERS
from raybench.results.index import FolderIndex
from raybench.search.registry import STRATEGIES
from raybench.spec import loading

pytestmark = pytest.mark.skipif(joblib.cpu_count() < 2, reason="needs two cores")

SPEC = {
    "optimizers": [{"name": "sgd", "space": {"lr": {"log": [1e-1, 1e4]}}}, "adam"],
    "modes": ["default", "full"],
    "strategies": list(STRATEGIES),
    "train.steps": 9,
}

# Brings up loopback in a new network namespace, then runs the rest of the command line.
LOOPBACK_UP = (
    "import fcntl, os, socket, struct, sys;"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41));"
    "os.execvp(sys.argv[1], sys.argv[1:])"
)


def watched(trace):
    """A prefix that records every address used. Where it can, it also cuts the run off from any network."""
    if not shutil.which("strace"):
        return []
    prefix = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,sendto,sendmsg,sendmmsg",
        "-s0",
        "-o",
        trace,
    ]
    if shutil.which("unshare") and subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode == 0:
        return ["unshare", "-rn", sys.executable, "-c", LOOPBACK_UP, *prefix]
    return prefix


@pytest.fixture(scope="module")
def two_slots(tmp_path_factory):
    root = tmp_path_factory.mktemp("two-slots")
    (root / "spec.yaml").write_text(loading.to_yaml(loading.load(TINY, SPEC)))
    (root / "home").mkdir()
    bare = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "MLFLOW_", "GLOO_", "XDG_", "PYTEST_"))}
    bare.pop("CI", None)  # MLflow is quiet by itself under CI and pytest, which would prove nothing
    finished = subprocess.run(
        [
            *watched(root / "trace"),
            *RAYBENCH,
            "run",
            "spec.yaml",
            "--out",
            "out",
            "--set",
            "resources.slots=2",
        ],
        cwd=root,
        env=bare | {"HOME": str(root / "home")},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert finished.returncode == 0, finished.stderr
    return SimpleNamespace(root=root, out=root / "out", stdout=finished.stdout, stderr=finished.stderr)


def test_a_local_run_connects_to_nothing_but_loopback(two_slots):
    if not (two_slots.root / "trace").exists():
        pytest.skip("needs strace")
    found = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (two_slots.root / "trace").read_text())
    addresses = {getattr(address, "ipv4_mapped", None) or address for address in map(ipaddress.ip_address, found)}
    assert addresses and {address for address in addresses if not address.is_loopback} == set()


def test_a_run_is_quiet_and_leaves_nothing_outside_its_folder(two_slots):
    assert two_slots.stdout.startswith("Use ")
    assert all(
        re.match(r"Warning: .*budget|Training on 2 slots| *\d+% ", line) for line in two_slots.stderr.splitlines()
    ), two_slots.stderr
    home = two_slots.root / "home"
    caches = {".cache", ".cache/raybench", ".cache/matplotlib", ".config", ".config/matplotlib"}
    assert {path.relative_to(home).as_posix() for path in [*home.glob("*"), *home.glob("*/*")]} <= caches
    assert {path.name for path in two_slots.root.iterdir()} <= {"home", "out", "spec.yaml", "trace"}
    assert {work.slot for work in FolderIndex.read(two_slots.out).work} == {0, 1}


def test_no_search_overspends(two_slots):
    trials = read_csv(two_slots.out / "trials.csv")
    for result in read_csv(two_slots.out / "results.csv"):
        own = [t for t in trials if all(t[key] == result[key] for key in ("optimizer", "mode", "strategy", "seed"))]
        assert sum(int(trial["steps"]) for trial in own) == int(result["steps_charged"]) <= 3 * 9


def test_mlflow_has_each_run_once_and_none_left_running(two_slots):
    results, runs = FolderIndex.read(two_slots.out), mlflow_runs(two_slots.out)
    assert "RUNNING" not in {run.info.status for run in runs}
    assert Counter(run.data.tags["kind"] for run in runs) == {
        **{"trial": len(results.trials), "search": len(results.searches), "experiment": 1, "journal": 1},
        "final": sum(bool(search.final) for search in results.searches),
    }


@pytest.mark.parametrize("status", ["completed", "pruned"])
def test_a_trial_under_ray_equals_raybench_train(two_slots, status):
    trial = [row for row in read_csv(two_slots.out / "trials.csv") if row["status"] == status][-1]
    alone = json.loads(command("train", two_slots.out, "--trial", trial["trial"], "--json").out)
    assert (alone["steps"], alone["validation"]["loss"]) == (int(trial["steps"]), float(trial["objective"]))


def test_the_ui_serves_the_runs_on_loopback(two_slots):
    with running(*RAYBENCH, "ui", two_slots.out, stdout=subprocess.PIPE) as server:
        url = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]

        def answer():
            with suppress(OSError):
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                return json.load(direct.open(f"{url}/api/2.0/mlflow/experiments/get-by-name?experiment_name=tiny"))

        assert wait_for(answer, 90)["experiment"]["name"] == "tiny"


# Writes how many of Tune's trials are still in memory when it adds its twentieth.
COUNT_TRIALS = """
import gc, pathlib, weakref
from raybench.executors.ray.tuner import _Forgetful
add, trials = _Forgetful.on_trial_add, []
def counted(self, controller, trial):
    add(self, controller, trial)
    trials.append(weakref.ref(trial))
    if len(trials) == 20:
        gc.collect()
        pathlib.Path("alive").write_text(str(sum(each() is not None for each in trials)))
_Forgetful.on_trial_add = counted
"""

# A third run, whose optimizer has a breakpoint. Then one in the script itself.
BREAKPOINTS = """
import pdb, torch
class Halting(torch.optim.SGD):
    def step(self):
        breakpoint()
        super().step()
halting = {"name": "halting", "class": Halting}
raybench.run(spec, "halting", overrides={"optimizers": [halting], "modes": "default", "resources.slots": 1})
pdb.set_trace = pathlib.Path("stopped").touch
breakpoint()
"""


@pytest.fixture(scope="module")
def through_the_api(tmp_path_factory):
    root = tmp_path_factory.mktemp("api")
    spec = {"optimizers": list(OPTIMIZERS), "strategies": "asha", "search.budget": 1, "data.limit.train": 24}
    spec |= {"resources.slots": 1, "train.steps": 3}
    script = f"import raybench; raybench.run(raybench.Experiment(**{TINY}), 'out', overrides={spec})"
    [example] = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/spec.md").read_text("utf-8"), re.S
    )
    script += f"\nimport ray; assert not ray.is_initialized()\n{example}"
    with running(sys.executable, "-c", COUNT_TRIALS + script + BREAKPOINTS, cwd=root) as process:
        assert process.wait(500) == 0
    return root


def test_one_run_has_every_optimizer_through_the_python_api(through_the_api):
    results = raybench.load_results(through_the_api / "out")
    assert [search.cell.optimizer for search in results.searches[1:]] == list(OPTIMIZERS)
    assert all(results.final_of(search).hyperparameters == search.params for search in results.searches[1:])


def test_the_manuals_example_runs_second_in_the_same_process(through_the_api):
    searches = raybench.load_results(through_the_api / "results/mine").searches
    assert [search.cell.optimizer for search in searches] == ["untrained", "sgd", "adam"]


def test_the_driver_forgets_tunes_ended_trials(through_the_api):
    assert int((through_the_api / "alive").read_text()) <= 5


def test_a_run_passes_over_a_breakpoint_and_the_script_still_stops_at_its_own(through_the_api):
    results = raybench.load_results(through_the_api / "halting")
    assert not results.failures and results.final_of(results.searches[-1]).test
    assert (through_the_api / "stopped").exists()
