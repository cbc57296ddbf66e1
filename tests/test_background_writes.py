"""Checkpoints are written while the job goes on, and nothing is lost or changed by that."""

import errno
import os
import threading

import pytest
import torch
from helpers import run_in_process

from raybench.errors import RaybenchError
from raybench.training import background_write, checkpoints
from raybench.training.checkpoints import Snapshot
from raybench.training.trainer import Trainer

ONE_TRAINING = {"modes": "default", "train.evals": 1, "metrics": [], "resources.checkpoint_every": "0.000001s"}


@pytest.fixture
def held_writes(monkeypatch):
    """Holds each write until the job has taken a further step or evaluation, or waits for it. Lists what came first."""
    released, events = threading.Event(), []
    write, start, wait = (
        Snapshot.write,
        background_write.BackgroundWrite.__init__,
        background_write.BackgroundWrite.wait,
    )

    def release(event):
        if not released.is_set():
            events.append(event)
        released.set()

    def after(method, event):
        return lambda *arguments: (method(*arguments), release(event))[0]

    def hold(*arguments, **options):
        released.clear()
        start(*arguments, **options)

    released.set()
    monkeypatch.setattr(Snapshot, "write", lambda *arguments: (released.wait(60), write(*arguments)))
    monkeypatch.setattr(background_write.BackgroundWrite, "__init__", hold)
    monkeypatch.setattr(background_write.BackgroundWrite, "wait", lambda *both: (release("wait"), wait(*both)))
    monkeypatch.setattr(Trainer, "_update", after(Trainer._update, "step"))
    monkeypatch.setattr(Trainer, "evaluate", after(Trainer.evaluate, "evaluation"))
    return events


def saved_states(out):
    """Runs one training, and reads each timed checkpoint at the moment when the driver hears of it."""
    states = {}

    def hear(job, update):
        if update.saved:
            state = checkpoints.load(out / f"checkpoints/{job.key}-{update.saved}.safetensors")
            states[update.saved] = state["step"], state["weights"], state["optimizer"]["state"]

    run_in_process(out, ONE_TRAINING, hear=hear)
    return states


def test_a_file_written_during_the_next_step_equals_one_written_at_once(held_writes, tmp_path, monkeypatch):
    in_background = saved_states(tmp_path / "roomy")
    assert held_writes == ["step"] * 8 + ["evaluation"]
    held_writes.clear()
    monkeypatch.setattr(background_write, "SPARE_MEMORY_SHARE", 0)
    at_once = saved_states(tmp_path / "short of memory")
    assert held_writes == ["wait"] * 9 and list(at_once) == list(range(1, 10))
    torch.testing.assert_close(in_background, at_once, rtol=0, atol=0)


def test_a_segment_writes_during_its_steps_and_evaluation_and_ends_only_with_all_its_files(held_writes, tmp_path):
    def watch(job):
        names = {path.name for path in tmp_path.glob("checkpoints/*")}
        assert {f"weights-{job.key}-{step}.safetensors" for step in job.keep_weights} <= names
        assert job.final or not job.save or f"{job.key}-{job.evaluate[-1]}.safetensors" in names

    run_in_process(tmp_path, {"strategies": "successive_halving", "metrics": []}, watch=watch)
    assert set(held_writes) == {"step", "evaluation", "wait"}


def test_ctrl_c_waits_for_the_write(held_writes, tmp_path, monkeypatch):
    update = Trainer._update

    def interrupted(trainer):
        if trainer.step == 4:
            raise KeyboardInterrupt
        update(trainer)

    monkeypatch.setattr(Trainer, "_update", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_in_process(tmp_path, ONE_TRAINING)
    [path] = tmp_path.glob("checkpoints/*-4.safetensors")
    assert checkpoints.load(path)["step"] == 4


@pytest.mark.parametrize("spec", [ONE_TRAINING, {"strategies": "successive_halving"}])
def test_a_full_disk_in_the_background_stops_the_run(spec, tmp_path, monkeypatch):
    write = Snapshot.write

    def full(snapshot, path):
        if tmp_path in path.parents:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(snapshot, path)

    monkeypatch.setattr(Snapshot, "write", full)
    with pytest.raises(RaybenchError, match="a disk is full on"):
        run_in_process(tmp_path, spec)
