"""Whole runs in the caller's own process, through the public API."""

import re
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from helpers import TINY, command, read_csv, run_in_process
from test_failures import own_optimizer, spec_file

import raybench
from raybench.optimizers.registry import OPTIMIZERS
from raybench.training.trainer import Trainer

LOCAL = {"resources.executor": "local"}


@pytest.fixture(autouse=True)
def without_views(monkeypatch):
    """MLflow and the figures are slow, and have tests of their own."""
    monkeypatch.setattr("raybench.tracking.writer.following", lambda *_: nullcontext())
    monkeypatch.setattr("raybench.report.writing.write_report", lambda *_, **__: None)


def test_one_run_has_every_optimizer_and_leaves_torch_as_it_was(tmp_path):
    spec = {"optimizers": list(OPTIMIZERS), "search.budget": 1, "data.limit.train": 24, "train.steps": 2}
    torch.set_num_threads(2)
    random_state = torch.get_rng_state()
    results = raybench.run(raybench.Experiment(**TINY), tmp_path, overrides=spec | LOCAL | {"metrics": []})
    assert [search.cell.optimizer for search in results.searches[1:]] == list(OPTIMIZERS)
    assert all(results.final_of(search).hyperparameters == search.params for search in results.searches[1:])
    assert torch.get_num_threads() == 2 and torch.equal(torch.get_rng_state(), random_state)
    assert signal.getsignal(signal.SIGUSR2) == signal.SIG_DFL


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    page = (Path(__file__).parents[1] / "docs/python.md").read_text("utf-8")
    [example] = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(example, {})
    searches = raybench.load_results("results/mine").searches
    assert [search.cell.optimizer for search in searches] == ["untrained", "sgd", "adam"]


def test_a_breakpoint_stops_a_search_for_longer_than_a_hang_and_no_ray_is_imported(tmp_path):
    optimizer = own_optimizer(tmp_path, on_step="if is_real and count == 2: breakpoint()")
    spec = spec_file(tmp_path, optimizer, resources={"slots": 1, "hang_after": "2s"})
    typed = "import time; time.sleep(2.5)\np ('asked', count, 'ray' in sys.modules)\nq\n"
    arguments = [sys.executable, "-m", "raybench", "run", spec, "--out", tmp_path / "out"]
    ended = subprocess.run(arguments, input=typed, capture_output=True, text=True)
    assert "('asked', 2, False)" in ended.stdout, ended.stderr
    assert ended.returncode == 130 and "To resume" in ended.stderr and "Traceback" not in ended.stderr
    assert "no progress" not in ended.stderr and not raybench.load_results(tmp_path / "out").failures


def test_an_optimizer_that_hangs_later_is_named_and_tried_three_times_in_all(tmp_path):
    optimizer = own_optimizer(tmp_path, on_step="if is_real and count == 6: time.sleep(3600)")
    spec = spec_file(tmp_path, optimizer, modes="default", resources={"slots": 1, "hang_after": "1s"})
    outcome = command("run", spec, "--out", tmp_path / "out")
    [trial] = raybench.load_results(tmp_path / "out").trials
    assert (outcome.status, trial.status, trial.steps) == (1, "failed", 5)
    assert "no progress for 1s" in trial.reason and "at mine.py, line 11" in trial.reason
    assert outcome.err.count(f"Trial {trial.id} was interrupted after 5 steps") == 2


def test_a_time_limit_pauses_within_a_trial_and_nothing_is_trained_twice(tmp_path, monkeypatch):
    spec = {"strategies": "random", "search.budget": 2, "train.evals": 1}
    whole = run_in_process(tmp_path / "whole", spec)
    steps, clock = [], [0.0]

    def an_hour_a_step(trainer, until, on_step, train=Trainer.train):
        train(trainer, until, lambda step: (steps.append(step), clock.append(clock[-1] + 3600), on_step(step)))

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train", an_hour_a_step)
        patch.setattr("time.monotonic", lambda: clock[-1])
        limits = {"resources.time_limit": "12.5h", "resources.hang_after": "9d", "resources.checkpoint_every": "9d"}
        with pytest.raises(raybench.TimeUp):
            raybench.run(TINY, tmp_path / "out", overrides=spec | LOCAL | limits)
        assert len(steps) == 13
        raybench.run(TINY, tmp_path / "out", overrides=spec | LOCAL | limits | {"resources.time_limit": None})
    assert len(steps) == 2 * 9
    assert read_csv(tmp_path / "out/trials.csv", ["seconds"]) == read_csv(whole.folder.trials, ["seconds"])


def test_the_engines_error_is_not_taken_for_a_trials_failure(tmp_path):
    optimizer = own_optimizer(tmp_path, on_step="if is_real: raise OSError('no luck')")
    with pytest.raises(raybench.RaybenchError, match="the first 3 trainings all failed"):
        raybench.run(TINY, tmp_path / "out", overrides=LOCAL | {"optimizers": [optimizer]})
    assert len(raybench.load_results(tmp_path / "out").failures) == 3


def test_a_faulted_device_stops_the_run_and_fails_no_trial(tmp_path, monkeypatch):
    monkeypatch.setattr("raybench.training.accelerators.Accelerator.may_be_faulted", lambda *_: True)
    optimizer = own_optimizer(tmp_path, on_step="if is_real: raise ValueError('illegal memory access')")
    with pytest.raises(raybench.RaybenchError, match=r"illegal memory access.*resources.executor=ray"):
        raybench.run(TINY, tmp_path / "out", overrides=LOCAL | {"optimizers": [optimizer]})
    assert not raybench.load_results(tmp_path / "out").failures


@pytest.mark.parametrize(
    ("overrides", "callbacks", "message"),
    [
        ({"resources.slots": 2}, [], "set resources.slots to 1"),
        ({"resources.workers": 2}, [], "set resources.workers to 1"),
        ({}, [object()], "callbacks are Ray Tune's"),
    ],
)
def test_what_needs_ray_is_refused(overrides, callbacks, message, tmp_path):
    with pytest.raises(raybench.BadInput, match=message):
        raybench.run(TINY, tmp_path / "out", overrides=LOCAL | overrides, callbacks=callbacks)
    assert not (tmp_path / "out").exists()
