"""`raybench doctor` on this machine. tests/cluster/ has it on several nodes."""

import re
from collections import Counter

import pytest
import torch
from graph_recorder import HostOperations, Recorder
from helpers import TINY, command, model_and_recipe, run_in_process
from own_optimizer import write_signum

from raybench.engine.doctor import diagnosis, gains, node_checks, timing
from raybench.engine.doctor.workload import workload
from raybench.engine.plan import make_plan, prepare
from raybench.spec import loading
from raybench.spec.resources import Resources
from raybench.storage.stores import Directory
from raybench.training.accelerators import Accelerator
from raybench.training.accelerators.replaying import Replaying
from raybench.training.graphs import REPLAY
from raybench.training.packing import PACKING


@pytest.fixture(autouse=True)
def alone_and_brief(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr(timing, "ENOUGH_SECONDS", 0.001)
    monkeypatch.setattr(gains, "ENOUGH_SECONDS", 0)
    monkeypatch.setattr(gains, "STAND_IN", TINY)
    monkeypatch.chdir(tmp_path)


def failed(out):
    """Each failure's subject, with its text and its remedy."""
    return dict(re.findall(r"FAILED +(\w+) +(.*\n.*)", out))


def test_a_healthy_machine_passes_and_nothing_is_left_behind(tmp_path):
    status, out, _ = command("doctor", "--set=resources.device=cpu", f"--set=resources.storage={tmp_path / 'store'}")
    assert status == 0 and "All checks passed." in out and "Estimate" not in out
    assert all(word in out for word in ("Python 3.", "torch 2.", "read and written", "the loss went from"))
    assert re.search(r"on +the fused LSTM: training \d+\.\d times as fast, decoding", out)
    assert re.search("off +replaying the step as a CUDA graph: it is for a GPU", out)
    assert [path.name for path in tmp_path.rglob("*")] == ["store"]


def test_each_failure_has_its_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RAYBENCH_CACHE", str(tmp_path / "file/cache"))
    settings = ["device=cpu", "slots=5000", f"storage={tmp_path / 'file/store'}"]
    status, out, err = command("doctor", *(f"--set=resources.{setting}" for setting in settings))
    failures = failed(out)
    assert status == 1 and "3 checks failed" in err
    assert "5000 CPUs" in failures["resources"] and "Ask for at most" in failures["resources"]
    assert "right to write" in failures["storage"] and "Set RAYBENCH_CACHE" in failures["cache"]


def test_a_device_that_does_not_learn_fails(monkeypatch):
    monkeypatch.setattr(Accelerator, "optimizer_step", lambda *_: None)
    status, out, _ = command("doctor", "--set=resources.device=cpu")
    assert status == 1 and "computes wrongly" in failed(out)["CPU"]


def test_a_gain_is_the_work_without_a_path_over_that_with_it_and_a_broken_path_says_why(monkeypatch):
    def operations(work):
        with HostOperations() as host:
            work()
        return host.counts["operations"]

    monkeypatch.setattr(gains, "_seconds", operations)
    recorder = Recorder()
    overrides = {"model.dropout": 0}

    def paths():
        found = gains.measure(*model_and_recipe(overrides, Replaying(torch.device("cpu"), recorder)))
        return {path.name: path for path in found.paths}

    working = paths()
    assert working[REPLAY].why_off is None and working[REPLAY].gains["training"] > 3
    assert working[PACKING].why_off == "this model takes one example in each row"
    recorder.capture = lambda work: lambda: None
    assert "failed its self-check" in paths()[REPLAY].why_off


def test_a_node_is_told_what_it_lacks(tmp_path):
    findings = node_checks.check_node("cuda", 99, Resources(), (Directory(tmp_path), "the driver's file"))
    remedies = {finding.subject: finding.remedy for finding in findings}
    assert "Mount it on every node" in remedies["storage"] and "nvidia-smi" in remedies["devices"]


def test_the_work_counted_is_that_of_a_real_run(tmp_path):
    """With this budget the work doesn't depend on the scores."""
    overrides = {"modes": ["default", "basic"], "strategies": ["random", "tpe"], "seeds": [1, 2], "train.evals": 3}
    overrides |= {"search.budget": 2, "optimizers": [{"name": "adam", "space": {"lr": {"log": [1e-3, 1e-2]}}}]}
    plan, results = make_plan(prepare(loading.load(TINY, overrides))), run_in_process(tmp_path / "out", overrides)

    def kinds(shared):
        return sum((Counter({unit.kind: n}) for unit, n in workload(plan, shared=shared).items()), Counter())

    counted, finals = kinds(shared=True), results.finals.values()
    untuned = 2 * 9  # their finals are their trials
    assert counted["step"] == sum(work.trained + work.rebuilt for work in results.work) + untuned
    assert counted["metrics"] == sum(len(final.curve) for final in finals) and counted["test"] == len(finals)
    assert kinds(shared=False)["step"] == 2 * 9 * (1 + 2 * 2) > counted["step"]


def test_the_estimate_is_the_work_times_its_seconds_over_the_slots(tmp_path, monkeypatch):
    measure = timing._seconds_each
    monkeypatch.setattr(timing, "_seconds_each", lambda *arguments: measure(*arguments) * 0 + 100)
    overrides = {"optimizers": ["adam", "gd"], "modes": ["default"], "seeds": [1], "resources.slots": 1}
    *_, estimate = diagnosis.examine(TINY, overrides)
    steps, pairs = 9 + 9 * 120 / 8, 12 * (2 * (9 + 1) + 2)  # gd reads all at each step. The baseline is scored twice
    assert estimate.seconds(estimate.work) == 100 * (steps + pairs)

    overrides |= {"optimizers": [write_signum(tmp_path / "code")], "modes": ["basic"], "search.budget": 1}
    (tmp_path / "spec.yaml").write_text(loading.to_yaml(loading.load(TINY, overrides | {"strategies": ["random"]})))
    status, out, _ = command("doctor", "spec.yaml")  # its learning rate has no default
    hours = 100 * (9 + 12 * (9 + 9 + 1 + 2)) / 3600
    assert status == 0 and f"About {hours:.1f} h on 1 slot" in out and "It assumes that" in out
    assert "Fast paths of the LSTM, in batches of 8" in out and "stand-in" not in out
    assert not (tmp_path / "results").exists() and "the race" not in out


def test_the_estimate_says_that_it_counts_only_the_first_round_of_a_race(tmp_path):
    overrides = {"optimizers": ["adam", "sgd"], "modes": ["default"], "seeds": "auto", "resources.slots": 1}
    (tmp_path / "spec.yaml").write_text(loading.to_yaml(loading.load(TINY, overrides | {"search.min_seeds": 4})))
    status, out, _ = command("doctor", "spec.yaml")
    assert status == 0 and "the race ends after its first 4 seeds" in out
