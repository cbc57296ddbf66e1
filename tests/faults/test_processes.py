"""Real signals, real deaths and a real full disk, on both executors."""

import os
import shlex
import signal
import subprocess
import sys
import textwrap
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import TINY, command, read_csv, run_in_process
from processes import RAYBENCH, alive, can_mount, descendants, mlflow_runs, named, rows, running, wait_for

import raybench
from raybench.spec import loading

SECONDS_A_STEP = 0.05
MOST_STEPS_A_CHECKPOINT = 10  # a slower machine takes fewer in `checkpoint_every`
ON_RAY = ("--set", "resources.executor=ray")
OPTIMIZER = f"""
import os, pathlib, time, torch

HERE = pathlib.Path(__file__).parent

class Watched(torch.optim.SGD):
    "Counts its steps in a file. Other files make it slow, stall it at a count, or make one rate deadly."

    def step(self):
        if len(self.param_groups[0]["params"]) == 2:  # the driver's trial of it, on two small tensors
            return super().step()
        rate = repr(self.param_groups[0]["lr"])
        with (HERE / "steps").open("a") as steps:
            steps.write(rate + "\\n")
        count = len((HERE / "steps").read_text().splitlines())
        while (HERE / f"stall {{count}}").exists():
            time.sleep(0.05)
        if (HERE / "slow").exists():
            time.sleep(float((HERE / "slow").read_text() or {SECONDS_A_STEP}))
        if (HERE / f"deadly {{rate}}").exists():
            os._exit(1)
        super().step()
"""


class Experiment:
    def __init__(self, root):
        root.mkdir()
        (root / "watched.py").write_text(OPTIMIZER)
        self.root, self.out = root, root / "out é"
        own = {"name": "watched", "class": f"{root}/watched.py:Watched", "space": {"lr": {"log": [0.01, 1]}}}
        self.spec = {"optimizers": [own], "strategies": "random", "search.budget": 2, "train.steps": 40}
        every = f"{MOST_STEPS_A_CHECKPOINT * SECONDS_A_STEP}s"
        self.spec |= {"train.evals": 2, "resources.slots": 1, "resources.checkpoint_every": every}
        (root / "spec.yaml").write_text(loading.to_yaml(loading.load(TINY, self.spec)))
        self.reference = run_in_process(root / "reference", self.spec)
        self.needed = len(self.steps())
        (root / "steps").write_text("")
        (root / "slow").touch()

    def steps(self):
        return (self.root / "steps").read_text().splitlines()

    def start(self, *more, prefix=()):
        arguments = [*prefix, *RAYBENCH, "run", self.root / "spec.yaml", "--out", self.out, *more]
        return running(*arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)

    def reach(self, steps, run):
        wait_for(lambda: len(self.steps()) >= steps or run.poll() is not None)
        assert run.poll() is None, run.stderr.read()

    def stall_at(self, steps):
        """Makes the optimizer wait within its step, once it has begun this many in all."""
        (self.root / f"stall {steps}").touch()

    def last_checkpoint(self):
        return max((int(path.stem.split("-")[1]) for path in self.out.glob("checkpoints/[!w]*.safetensors")), default=0)

    def reach_stall(self, steps, run):
        """Waits for a stall in a trial's 35th step, and for the last checkpoint that fell due before it.

        The journal then has the evaluation at step 20, since the driver records that before it allows a later one.
        """
        self.reach(steps, run)
        wait_for(lambda: self.last_checkpoint() >= 35 - MOST_STEPS_A_CHECKPOINT, 60)

    def finish(self):
        """Resumes, and gives the number of steps that were taken twice."""
        (self.root / "slow").unlink(missing_ok=True)
        run_in_process(self.out, self.spec)
        self.check()
        return len(self.steps()) - self.needed

    def check(self):
        assert (self.out / "results.csv").read_bytes() == self.reference.folder.results.read_bytes()
        assert read_csv(self.out / "trials.csv", ["seconds"]) == read_csv(self.reference.folder.trials, ["seconds"])


@pytest.fixture
def experiment(tmp_path):
    return Experiment(tmp_path / "a study")


def test_sigkill_leaves_no_process_and_costs_only_the_steps_since_the_last_checkpoint(experiment):
    experiment.stall_at(35)
    with experiment.start(*ON_RAY) as run:
        experiment.reach_stall(35, run)
        second = command("run", experiment.root / "spec.yaml", "--out", experiment.out)
        assert second.status == 2 and "another run is using" in second.err
        family = descendants(run)
        run.kill()
        wait_for(lambda: not any(map(alive, family)), 120)
    assert "RUNNING" not in {run.info.status for run in mlflow_runs(experiment.out)}
    lost = 35 - experiment.last_checkpoint()
    assert experiment.finish() == lost


def test_ctrl_c_and_sigterm_close_the_runs_and_print_the_command_that_resumes(experiment):
    def stop(run, steps, send):
        experiment.reach_stall(steps, run)
        family = descendants(run)
        send()
        assert run.wait(60) == 130
        wait_for(lambda: not any(map(alive, family)), 60)
        assert {run.info.status for run in mlflow_runs(experiment.out)} == {"FINISHED", "KILLED"}
        *_, notice, line = run.stderr.read().splitlines()
        assert notice.startswith("raybench: interrupted. To resume")
        return shlex.split(line)

    experiment.stall_at(35)
    with experiment.start(*ON_RAY) as run:
        printed = stop(run, 35, lambda: os.killpg(run.pid, signal.SIGINT))  # as a terminal sends it
    assert printed[-2:] == list(ON_RAY)
    lost = 35 - experiment.last_checkpoint()

    in_the_second_trial = lost + 40 + 35
    experiment.stall_at(in_the_second_trial)
    with running(*printed[:-2], stderr=subprocess.PIPE) as run:  # the local executor goes on from Ray's checkpoints
        assert stop(run, in_the_second_trial, run.terminate) == printed[:-2]
    lost += 35 - experiment.last_checkpoint()
    assert experiment.finish() == lost


def test_a_time_limit_stops_the_run_and_repeats_nothing(experiment):
    # The clock starts with the command. So the steps are made slow enough for the limit to fall among them.
    long = [*ON_RAY, "--time-limit", "30s", "--set", "resources.checkpoint_every=1h"]
    (experiment.root / "slow").write_text("1")
    with experiment.start(*long) as run:
        assert run.wait(240) == 130
        assert "the time limit of 30s is reached" in run.stderr.read()
    assert (experiment.out / "report/index.html").exists()
    assert experiment.finish() == 0


def test_a_worker_that_is_killed_or_hangs_is_replaced_and_a_deadly_trial_fails_alone(experiment):
    deadly = experiment.root / f"deadly {experiment.reference.trials[1].params['lr']!r}"
    deadly.touch()
    experiment.stall_at(12)
    experiment.stall_at(30)
    with experiment.start(*ON_RAY, "--set", "resources.hang_after=6s") as run:
        for steps, number in ((12, signal.SIGKILL), (30, signal.SIGSTOP)):
            experiment.reach(steps, run)
            [worker] = named(run, "RayTrainWorker")
            worker.send_signal(number)
            wait_for(lambda: not alive(worker))  # noqa: B023
        (experiment.root / "slow").unlink()
        messages = run.communicate(timeout=600)[1]
    assert run.returncode == 1, messages
    assert "A worker died" in messages and "no progress for 6s" in messages and "tried 3 times" in messages
    assert [trial.status for trial in raybench.load_results(experiment.out).trials][:2] == ["completed", "failed"]
    assert Counter(experiment.steps())[deadly.name.split()[1]] == 3
    deadly.unlink()
    experiment.finish()


def fill(disk, leaving=0):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(2**16))
    os.truncate(disk / "filler", max(0, (disk / "filler").stat().st_size - leaving))


@pytest.mark.skipif(not can_mount(), reason="needs unshare, to mount a small disk")
def test_a_full_disk_stops_the_run_clearly_wherever_it_strikes(experiment):
    (disk := experiment.root / "disk").mkdir()
    experiment.out = disk / "out"
    holding = f"mount -t tmpfs -o size=20M none {shlex.quote(str(disk))} && echo ready && exec sleep 3600"
    with running("unshare", "-rm", "sh", "-c", holding, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == "ready\n"
        inside, seen = (
            ["nsenter", "-t", holder.pid, "-U", "-m", "--preserve-credentials"],
            Path(f"/proc/{holder.pid}/root{disk}"),
        )
        experiment.stall_at(8)
        with experiment.start(prefix=inside) as run:
            experiment.reach(8, run)
            fill(seen)
            (experiment.root / "stall 8").unlink()
            messages = run.communicate(timeout=300)[1]
        assert run.returncode == 1 and "disk is full" in messages and "Traceback" not in messages, messages
        assert not rows(seen / "out", "failure")

        # With ever more room, it strikes in the journal, a checkpoint, the outputs, a model and the tables.
        (experiment.root / "slow").unlink()
        script = f"""
            import pathlib, shutil, helpers
            from faults.test_processes import fill
            from raybench.errors import is_disk_full
            disk, stops = pathlib.Path({str(disk)!r}), 0
            for room in range(0, 10**7, 2**12):
                fill(disk, leaving=room)
                try:
                    helpers.run_in_process(disk / "out", {experiment.spec!r})
                    break
                except Exception as error:
                    assert is_disk_full(error) or "disk is full" in str(error), error
                    stops += 1
            assert stops > 3
            (disk / "filler").unlink()
        """
        search_path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
        with running(
            *inside, sys.executable, "-c", textwrap.dedent(script), env=os.environ | {"PYTHONPATH": search_path}
        ) as run:
            assert run.wait(300) == 0
        with experiment.start(prefix=inside) as run:
            assert run.wait(300) == 0, run.stderr.read()
        with running(*inside, "cp", "-r", experiment.out, experiment.root / "copy") as run:
            assert run.wait() == 0
    experiment.out = experiment.root / "copy"
    experiment.check()
    assert not rows(experiment.out, "failure")
    assert sum(run.data.tags["kind"] == "trial" for run in mlflow_runs(experiment.out)) == 2
