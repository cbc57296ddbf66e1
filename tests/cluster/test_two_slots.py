"""One real run on two slots of a real Ray, with Tune's callbacks and MLflow, in a process of its own."""

import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from collections import Counter, defaultdict
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import joblib
import pytest
from helpers import TINY, command, read_csv
from processes import RAYBENCH, mlflow_runs, running, wait_for

import raybench
from raybench.results.index import FolderIndex
from raybench.spec import loading

pytestmark = pytest.mark.skipif(joblib.cpu_count() < 2, reason="needs two cores")

SPEC = {
    "optimizers": [{"name": "sgd", "space": {"lr": {"log": [1e-1, 1e4]}}}, "adam"],
    "modes": ["default", "full"],
    "strategies": ["asha", "successive_halving", "tpe"],
    "train.steps": 9,
    "search.budget": 2.5,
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


SCRIPT = """
import json, pathlib, raybench
from ray import tune
from ray.tune.logger import CSVLoggerCallback, TBXLoggerCallback
from raybench.executors.ray import tuner

class Recorder(tune.Callback):
    events = []
    def add(self, kind, trial, result={}):
        self.events.append([kind, trial.trial_id, trial.config, result.copy()])
    def on_trial_start(self, iteration, trials, trial, **info):
        self.add("start", trial)
    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.add("result", trial, result)
    def on_trial_complete(self, iteration, trials, trial, **info):
        self.add("complete", trial)

tuner.TRIALS_PER_TUNER = 6
callbacks = [Recorder(), CSVLoggerCallback(), TBXLoggerCallback()]
raybench.run("spec.yaml", "out", overrides={"resources.slots": 2}, callbacks=callbacks)
pathlib.Path("events.json").write_text(json.dumps(Recorder.events))
"""


@pytest.fixture(scope="module")
def two_slots(tmp_path_factory):
    root = tmp_path_factory.mktemp("two-slots")
    (root / "mine.py").write_text("def length(outputs, references): return list(map(len, outputs))")
    metrics = ["bleu", {"name": "length", "class": f"{root}/mine.py:length", "maximize": True}]
    (root / "spec.yaml").write_text(loading.to_yaml(loading.load(TINY, SPEC | {"metrics": metrics})))
    (root / "home").mkdir()
    bare = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "MLFLOW_", "GLOO_", "XDG_", "PYTEST_"))}
    bare.pop("CI", None)  # MLflow is quiet by itself under CI and pytest, which would prove nothing
    finished = subprocess.run(
        [*watched(root / "trace"), sys.executable, "-c", SCRIPT],
        cwd=root,
        env=bare | {"HOME": str(root / "home"), "RAY_worker_niceness": "0"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert finished.returncode == 0, finished.stderr
    events = json.loads((root / "events.json").read_text())
    return SimpleNamespace(root=root, out=root / "out", stdout=finished.stdout, stderr=finished.stderr, events=events)


def test_a_local_run_connects_to_nothing_but_loopback(two_slots):
    if not (two_slots.root / "trace").exists():
        pytest.skip("needs strace")
    found = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (two_slots.root / "trace").read_text())
    addresses = {getattr(address, "ipv4_mapped", None) or address for address in map(ipaddress.ip_address, found)}
    assert addresses and {address for address in addresses if not address.is_loopback} == set()


def test_a_run_is_quiet_and_leaves_nothing_outside_its_folder(two_slots):
    expected = r".*(budget|can't spell)| *\d+% "
    assert two_slots.stdout == ""
    assert all(re.match(expected, line) for line in two_slots.stderr.splitlines()), two_slots.stderr
    home = two_slots.root / "home"
    caches = {".cache", ".cache/raybench", ".cache/matplotlib", ".config", ".config/matplotlib"}
    assert {path.relative_to(home).as_posix() for path in [*home.glob("*"), *home.glob("*/*")]} <= caches
    assert {path.name for path in two_slots.root.iterdir()} <= {
        "home",
        "out",
        "spec.yaml",
        "trace",
        "events.json",
        "mine.py",
    }
    assert {work.slot for work in FolderIndex.read(two_slots.out).work} == {0, 1}


def test_the_local_executor_gives_the_same_results(two_slots, tmp_path, monkeypatch):
    monkeypatch.setattr("raybench.tracking.writer.following", lambda *_: nullcontext())
    monkeypatch.setattr("raybench.report.writing.write_report", lambda *_, **__: None)
    local = raybench.run(two_slots.root / "spec.yaml", tmp_path, overrides={"resources.executor": "local"}).path
    assert read_csv(local / "trials.csv", ["seconds"]) == read_csv(two_slots.out / "trials.csv", ["seconds"])
    for name in ("results.csv", "models/synthetic-en-de/model.safetensors"):
        assert (local / name).read_bytes() == (two_slots.out / name).read_bytes()


def test_tunes_configs_hold_the_hyperparameters_and_its_results_the_journals_scores(two_slots):
    results = FolderIndex.read(two_slots.out)
    recorded = {}
    for trial in results.trials:
        for evaluation in results.curve(trial):
            key = json.dumps({"dataset": "synthetic-en-de", "optimizer": trial.optimizer, "seed": 1} | trial.params)
            recorded[key, evaluation.step] = evaluation.scores.get("loss")
    reported = {
        (json.dumps(config), result["step"]): None if result["diverged"] else result["loss"]
        for kind, _, config, result in two_slots.events
        if kind == "result"
    }
    assert reported == recorded and None in reported.values()


def test_a_paused_trial_goes_on_as_the_same_tune_trial_and_every_trial_ends(two_slots):
    by_trial = defaultdict(list)
    for kind, trial_id, _, result in two_slots.events:
        by_trial[trial_id].append((kind, result.get("training_iteration")))
    for events in by_trial.values():
        iterations = [number for kind, number in events if kind == "result"]
        assert iterations == list(range(1, len(iterations) + 1))
        assert (events[0][0], events[-1][0]) == ("start", "complete")
    assert any(events.count(("start", None)) > 1 for events in by_trial.values())


def test_tunes_loggers_write_into_the_results_folder_and_a_full_tuner_hands_over(two_slots):
    logs = list(two_slots.out.glob("tune/*/synthetic-en-de_*/progress.csv"))
    assert len(logs) == len({trial_id for _, trial_id, _, _ in two_slots.events})
    assert all({"loss", "train_loss", "step"} <= read_csv(log)[0].keys() for log in logs)
    assert all(any(b"ray/tune/step" in file.read_bytes() for file in log.parent.glob("events.*")) for log in logs)
    assert {log.parent.parent.name for log in logs} == {"run-1", "run-2"}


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
    trusted = f"--set=metrics.2.class={two_slots.root}/mine.py:length"
    alone = json.loads(command("train", two_slots.out, "--trial", trial["trial"], trusted, "--json").out)
    assert (alone["steps"], alone["validation"]["loss"]) == (int(trial["steps"]), float(trial["objective"]))


def test_the_ui_serves_the_runs_on_loopback(two_slots):
    with running(*RAYBENCH, "ui", two_slots.out, stdout=subprocess.PIPE) as server:
        url = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]

        def answer():
            with suppress(OSError):
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                return json.load(direct.open(f"{url}/api/2.0/mlflow/experiments/get-by-name?experiment_name=tiny"))

        assert wait_for(answer, 90)["experiment"]["name"] == "tiny"
