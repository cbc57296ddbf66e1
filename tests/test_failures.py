"""Optimizers and metrics that raise, exit or hang, and what the user is told. None of these needs Ray."""

import shutil
import threading
from pathlib import Path

import pytest
from helpers import TINY, command, run_in_process

import raybench
from raybench.engine.opening import open_journal
from raybench.engine.plan import make_plan, prepare
from raybench.engine.scheduler import JobScheduler
from raybench.errors import RaybenchError, reason_in
from raybench.executors.layout import SlotLayout
from raybench.executors.ray.logs import StartupMonitor
from raybench.results.folder import ResultsFolder
from raybench.spec import loading, yaml
from raybench.training.jobs import JobUpdate

OPTIMIZER = """import sys, time, torch
{on_import}
class Mine(torch.optim.SGD):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)
        {on_creation}
    def step(self):
        group = self.param_groups[0]
        group["count"] = count = group.get("count", 0) + 1
        is_real = len(group["params"]) > 2
        {on_step}
        super().step()
"""
LINES = {"on_import": 2, "on_creation": 6, "on_step": 11}
SPIN = "while True: time.sleep(0.01)"


def own_optimizer(folder, **code):
    (folder / "mine.py").write_text(OPTIMIZER.format(**(dict.fromkeys(LINES, "pass") | code)))
    return {"name": "mine", "class": f"{folder / 'mine.py'}:Mine", "space": {"lr": {"log": [0.01, 1]}}}


def spec_file(folder, optimizer, **keys):
    (folder / "spec.yaml").write_text(yaml.dump(TINY | {"optimizers": [optimizer]} | keys))
    return folder / "spec.yaml"


@pytest.mark.parametrize("when", LINES)
@pytest.mark.parametrize(("code", "expected"), [(SPIN, "no progress for 1s"), ("sys.exit(0)", "SystemExit(0)")])
def test_an_optimizer_that_hangs_or_exits_at_once_is_refused_with_its_line(when, code, expected, tmp_path):
    spec = spec_file(tmp_path, own_optimizer(tmp_path, **{when: code}), resources={"hang_after": "1s"})
    outcome = command("run", spec, "--out", tmp_path / "out")
    assert outcome.status == 2 and expected in outcome.err and f"at mine.py, line {LINES[when]}" in outcome.err
    assert "raybench-optimizer-check" not in [thread.name for thread in threading.enumerate()]


def test_a_slow_check_is_announced_and_then_passes(tmp_path, monkeypatch):
    monkeypatch.setattr("raybench.user_code.watchdog.WARN_AFTER_SECONDS", 0)
    outcome = command("run", spec_file(tmp_path, own_optimizer(tmp_path, on_import="time.sleep(0.2)")), "--dry-run")
    assert outcome.status == 0 and "gives up after 30min" in outcome.err


def test_train_waits_for_someone_at_a_breakpoint(tmp_path):
    optimizer = own_optimizer(tmp_path, on_import="time.sleep(0.1)", on_creation="time.sleep(0.05)")
    assert command("train", spec_file(tmp_path, optimizer, resources={"hang_after": "0.001s"})).status == 0


def test_train_fails_if_the_optimizer_exits_later(tmp_path):
    optimizer = own_optimizer(tmp_path, on_step="if is_real and count == 3: sys.exit(0)")
    outcome = command("train", spec_file(tmp_path, optimizer))
    assert outcome.status == 1 and "SystemExit(0), at mine.py, line 11" in outcome.err


@pytest.mark.parametrize(
    ("code", "reason"),
    [("sys.exit(0)", "SystemExit: 0"), ("raise OSError('no luck\\nat all')", "OSError: no luck")],
)
@pytest.mark.parametrize("mode", ["default", "basic"])
def test_a_trial_fails_once_with_its_name_its_steps_and_its_reason(mode, code, reason, tmp_path, caplog):
    optimizer = own_optimizer(tmp_path, on_step=f"if is_real and count == 6: {code}")
    spec = {"optimizers": ["sgd", optimizer], "modes": mode, "strategies": "random"}
    results = run_in_process(tmp_path / "out", spec | {"train.evals": 3, "search.budget": 1})
    [failure] = results.failures
    trial = next(trial for trial in results.trials if trial.status == "failed")
    assert (failure.step, failure.final) == (5, "")
    assert (trial.optimizer, trial.steps, trial.reason) == ("mine", 5, reason)
    assert caplog.text.count(f"Trial {trial.id} failed after 5 steps: {reason}.") == 1


def test_a_joint_search_names_the_optimizer_that_failed(tmp_path, caplog):
    optimizer = own_optimizer(tmp_path, on_step="if is_real: raise OSError('no luck')")
    run_in_process(tmp_path / "out", {"optimizers": ["sgd", optimizer], "strategies": "grid", "search.joint": True})
    assert "(optimizer mine) failed after 0 steps: OSError: no luck" in caplog.text


def test_a_metric_that_exits_is_refused(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "length_gap", tmp_path / "length_gap")
    with (folder / "length_gap.py").open("a") as file:
        file.write("\nraise SystemExit(0)\n")
    outcome = command("run", spec_file(tmp_path, "sgd", metrics=[str(folder)]), "--out", tmp_path / "out")
    assert outcome.status == 2 and "length_gap can't be computed: it raised SystemExit(0)" in outcome.err


def test_a_metric_that_exits_in_a_final_leaves_its_trial_standing(tmp_path, monkeypatch):
    def leave(*arguments):
        raise SystemExit(0)

    monkeypatch.setattr("raybench.training.model_and_data.generate", leave)
    results = run_in_process(tmp_path, {"modes": "default"})
    assert [trial.status for trial in results.trials] == ["completed"]
    assert {(bool(failure.final), reason_in(failure.traceback)) for failure in results.failures} == {
        (True, "SystemExit: 0")
    }


@pytest.mark.parametrize(("in_training", "finals"), [(True, [True] * 3), (False, [True] * 3 + [False] * 3)])
def test_a_lost_final_is_tried_as_a_trial_only_if_its_training_may_be_sound(in_training, finals, tmp_path, caplog):
    plan = make_plan(prepare(loading.load(TINY, {"modes": "default", "train.evals": 1})))
    tried = []
    with (folder := ResultsFolder(tmp_path)).claimed():
        journal = open_journal(plan, SlotLayout("cpu", 1, 1, 1), folder)
        scheduler = JobScheduler(plan, journal, lambda scheduler: None)
        scheduler.next_job()  # the untrained baseline, which stays out
        while job := scheduler.next_job():
            tried.append(job.final)
            scheduler.receive(job, JobUpdate(step=4, in_training=in_training))
            scheduler.receive(job, JobUpdate(last=True, lost="A worker died"))
    [trial] = journal.trials
    assert tried == finals and (trial.status, trial.steps) == ("failed", 4)
    assert f"Trial {trial.id} was interrupted after 4 steps: A worker died" in caplog.text


@pytest.mark.parametrize("fate", ["diverged", "failed"])
def test_a_study_without_any_winner_is_an_error(fate, tmp_path, monkeypatch):
    optimizer = {"name": "sgd", "fixed": {"lr": 1e9}}
    if fate == "failed":
        optimizer = own_optimizer(tmp_path, on_step="if is_real: raise OSError('no luck')")
    results = run_in_process(tmp_path / "out", {"optimizers": [optimizer], "modes": "default"})
    monkeypatch.setattr("raybench.engine.run.run", lambda *arguments, **options: results)
    outcome = command("run", "quickstart")
    assert outcome.status == 1 and "nothing could be trained" in outcome.err and f"1 {fate}" in outcome.err
    with pytest.raises(RaybenchError, match="nothing could be trained"):
        raybench.run("quickstart")
    assert [trial.status for trial in raybench.load_results(tmp_path / "out").trials] == [fate]


def test_one_crash_at_startup_stops_only_a_run_that_never_had_a_slot():
    crash = "Some workers of the worker process(7) have not registered within the timeout. The process is dead, ..."
    output = ["bash: python: not found", crash]
    fresh, running = StartupMonitor(), StartupMonitor()
    fresh.read(output)
    assert "bash: python: not found" in fresh.problem()
    running.note_ready(1, 2)
    for _ in range(5):
        assert running.problem() is None
        running.read(output)
    assert "die as they start" in running.problem()
