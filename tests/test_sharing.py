"""`resources.slots_per_gpu: auto`, on simulated cards. test_gpu.py has what needs a real one."""

import os
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers import CPU, TINY, command, read_csv, run_in_process
from own_optimizer import write_signum
from simulated_card import CpuAsCard

import raybench
from raybench.corpora.dataset import by_fingerprint
from raybench.engine import machine as machines
from raybench.engine import sharing
from raybench.engine.crowding import CrowdingWatch
from raybench.engine.executor import Executor
from raybench.engine.largest_trials import extremes
from raybench.engine.plan import make_plan, prepare
from raybench.errors import BadInput, BadSpec
from raybench.executors.base import WORKER_DIED
from raybench.executors.layout import Machine, Node
from raybench.executors.ray import broker, card_task
from raybench.results.folder import ResultsFolder
from raybench.results.rows import Failure
from raybench.spec import loading
from raybench.spec.resources import Resources
from raybench.storage.inputs import Inputs
from raybench.training.accelerators.card import Card
from raybench.training.jobs import JobUpdate, Reply
from raybench.training.trainer import Trainer
from raybench.training.trial_load import TrialLoad, measure
from raybench.training.worker import Worker

GB = 10**9
ONE_CARD = Node(16, gpus=1, memory=128 * GB, gpu_memory=80 * GB)
IDLE_CARD = TrialLoad(busy=0.05, card_bytes=2 * GB, available_bytes=80 * GB, host_bytes=2 * GB)
WIDE = {"resources.device": "auto", "strategies": "random", "search.budget": 12, "search.parallel": 12}
LONG = {"train.steps": 1000}


def plan_of(overrides):
    return make_plan(prepare(loading.load(TINY, overrides)), weights=False)


def steps_a_second(trials, busy):
    """A card that serves one trial at a time. Each step takes a second alone, of which the card has `busy`."""
    ready, card_is_free = [0.0] * trials, 0.0
    for _ in range(1000):
        first = ready.index(min(ready))
        card_is_free = max(card_is_free, ready[first]) + busy
        ready[first] = card_is_free + 1 - busy
    return 1000 / max(ready)


@pytest.mark.parametrize("busy", [0.13, 0.2, 0.3, 0.45, 0.5, 0.8, 0.9, 1])
def test_trials_are_added_while_a_simulated_card_gains(busy):
    trials = sharing.limit_of(IDLE_CARD._replace(busy=busy), 128 * GB).trials
    speed = partial(steps_a_second, busy=busy)
    assert trials == 1 or speed(trials) > 1.12 * speed(trials - 1)
    assert speed(trials + 1) < 1.125 * speed(trials)


@pytest.mark.parametrize(
    ("load", "trials", "reason"),
    [
        ({"card_bytes": 20 * GB}, 3, "the card has memory"),
        ({"card_bytes": 20 * GB, "available_bytes": 40 * GB}, 1, "the card has memory"),
        ({"card_bytes": 80 * GB}, 1, "the card has memory"),
        ({"host_bytes": 40 * GB}, 2, "the host has memory"),
    ],
)
def test_memory_bounds_them(load, trials, reason):
    limit = sharing.limit_of(IDLE_CARD._replace(**load), 128 * GB)
    assert limit.trials == trials and reason in limit.reason


@pytest.mark.parametrize(
    ("overrides", "node", "trials", "reason"),
    [
        ({}, {}, 8, "the most"),
        ({}, {"cpus": 4}, 3, "cores"),
        ({"resources.threads": 4}, {}, 3, "cores"),
        ({}, {"memory": 5 * GB}, 3, "memory"),
        ({}, {"gpus": 4, "cpus": 64}, 3, "at once"),
        ({"strategies": "asha", "search.parallel": 2}, {}, 2, "at once"),
        ({"train.steps": 9}, {}, 1, "too short"),
        ({"resources.slots_per_gpu": 2}, {}, None, None),
        ({"resources.slots": 1}, {}, None, None),
        ({"resources.executor": "local"}, {}, None, None),
        ({"resources.workers": 2}, {"gpus": 2}, None, None),
        ({}, {"gpus": 0}, None, None),
    ],
)
def test_the_host_and_the_spec_bound_them_before_any_measuring(overrides, node, trials, reason, tmp_path):
    plan, folder = plan_of(WIDE | LONG | overrides), ResultsFolder(tmp_path)
    machine = Machine("it", [ONE_CARD._replace(**node)])
    limit = sharing.limit_before_measuring(plan, plan.searches, machine, machines.fit(plan, machine, folder), folder)
    assert limit is None if trials is None else limit.trials == trials and reason in limit.reason
    if limit:
        layout = sharing.layout_with(trials, plan, machine)
        assert layout.slots == trials * machine.gpus <= layout.room(machine.nodes)


def test_slots_that_are_asked_for_share_the_cards_and_workers_never_do():
    machine = Machine("it", [ONE_CARD._replace(gpus=2)])
    layouts = [machines.smallest_layout(Resources(slots=slots), machine) for slots in (1, 2, 3, 8)]
    assert [layout.slots_per_gpu for layout in layouts] == [1, 1, 2, 4]
    for asked in ({"slots": 2, "workers": 2}, {"slots": 3, "slots_per_gpu": 1}):
        with pytest.raises(BadSpec, match=r"resources.slots: .* at most"):
            machines.smallest_layout(Resources(**asked), machine)
    with pytest.raises(BadInput, match=r"resources.slots_per_gpu: use auto, or a whole number"):
        loading.load({"resources": {"slots_per_gpu": 0.5}})


def test_the_largest_trial_is_measured_in_a_process_of_its_own(tmp_path):
    space = {"model.units": {"choice": [16, 24, 8]}, "train.batch_size": {"int": [2, 20]}}
    optimizers = [write_signum(tmp_path), "adam", "sgd"]
    plan = plan_of({"optimizers": optimizers, "modes": "full", "search.space": space})
    [(usual, largest)] = trials = extremes(plan)
    assert (usual.model.units, usual.train.batch_size) == (12, 8)
    assert (largest.model.units, largest.train.batch_size, largest.optimizer) == (24, 20, "adam")

    def task(get_inputs):
        return os.getpid(), measure(trials, "cpu", Resources(), CpuAsCard(), get_inputs)

    process, load = card_task.run_here(task, by_fingerprint(plan.datasets.values()), [usual, largest], 300)
    assert process != os.getpid() and 0 < load.busy <= 1
    assert load.host_bytes > 10**8 and load.available_bytes == 80 * GB > load.card_bytes > 10**8


def test_a_full_batch_is_measured_by_a_large_one():
    [(_, largest)] = extremes(plan_of({"optimizers": ["gd", "adam"]}))
    assert (largest.optimizer, largest.train.batch_size) == ("adam", 2048)


@pytest.fixture
def simulated(monkeypatch):
    """A machine with one card, whose slots are this process's CPU. It lists the slots to a card of each start."""
    starts = []

    def run_on_layout(executor, source, context, *_):
        starts.append(context.layout.slots_per_gpu)
        failures = []
        step = Trainer._update

        def runs_out_of_memory(trainer):
            if context.layout.slots_per_gpu > 1 and trainer.step == 5:  # and goes on, in smaller micro-batches
                failures.append(trainer.step)
                trainer._micro_batch_limit.tokens = 20
            step(trainer)

        inputs = Inputs(context.datasets)
        worker = Worker(CPU, inputs, context.checkpoints, 600, is_crowded=lambda: bool(failures))
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "_update", runs_out_of_memory)
            while job := source.next_job():
                worker.run(job, lambda update: Reply(save=source.receive(job, update)))

    monkeypatch.setattr(Executor, "_run_on_layout", run_on_layout)
    monkeypatch.setattr(machines, "this_machine", lambda resources: Machine("this machine", [ONE_CARD]))
    monkeypatch.setattr(sharing, "FEWEST_STEPS", 0)
    monkeypatch.setattr("raybench.tracking.writer.following", lambda *_: nullcontext())
    monkeypatch.setattr("raybench.report.writing.write_report", lambda *_, **__: None)
    return starts


def test_trials_that_run_out_of_memory_go_on_with_fewer_and_give_the_same_results(
    simulated, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(sharing, "_measure", lambda *_: IDLE_CARD._replace(busy=0.25))
    spec = {"resources.device": "auto", "strategies": "successive_halving", "model.dropout": 0.3, "metrics": []}
    spec |= {"search.budget": 5, "train.evals": 3}
    with caplog.at_level("INFO", "raybench"):
        shared = raybench.run(TINY, tmp_path / "shared", overrides=spec)
    assert simulated == [4, 2, 1] and not shared.failures
    assert "Taking 4 trials to a card" in caplog.text and "busy 25% of the time" in caplog.text
    assert caplog.text.count("A trial seems to lack memory on a shared card") == 2

    alone = run_in_process(tmp_path / "alone", spec).folder
    assert read_csv(shared.path / "trials.csv", ["seconds"]) == read_csv(alone.trials, ["seconds"])
    assert (shared.path / "results.csv").read_bytes() == alone.results.read_bytes()


def test_a_trial_that_cannot_be_measured_gets_a_whole_card(simulated, tmp_path, monkeypatch, caplog):
    def in_this_process(task, datasets, recipes, seconds):
        return task(partial(Inputs, datasets))

    monkeypatch.setattr(card_task, "run_here", in_this_process)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1 / 0)
    raybench.run(TINY, tmp_path, overrides=WIDE | {"search.budget": 2})
    assert simulated == [1] and caplog.text.count("A trial could not be measured: division by zero") == 1


def test_a_card_that_admits_one_process_is_not_shared(monkeypatch):
    monkeypatch.setattr(card_task, "run_here", lambda task, *_: task(None))
    monkeypatch.setattr(Card, "is_exclusive", lambda card: True)
    chosen = sharing.choose(plan_of(WIDE), Machine("it", [ONE_CARD]), sharing.Limit(8, ""), on_cluster=False)
    assert chosen == (1, "its compute mode admits only one process")


def test_measuring_leaves_most_of_a_time_limit_to_training(monkeypatch):
    allowed = []
    monkeypatch.setattr(sharing, "_measure", lambda plan, on_cluster, seconds: allowed.append(seconds) or IDLE_CARD)
    choose = partial(sharing.choose, plan_of(WIDE), Machine("it", [ONE_CARD]), sharing.Limit(8, ""), on_cluster=False)
    assert [choose(deadline=time.monotonic() + left).trials for left in (1000, -1)] == [8, 1]
    assert len(allowed) == 1 and allowed[0] <= 250


def test_the_dry_run_says_what_may_be_chosen(simulated, tmp_path):
    (tmp_path / "spec.yaml").write_text(loading.to_yaml(loading.load(TINY, WIDE)))
    printed = command("run", tmp_path / "spec.yaml", "--dry-run", "--out", tmp_path / "out").out
    assert "up to 8 slots × 1 GPU × 2 threads, 8 slots to a card" in printed and "measures a trial first" in printed


DIED = JobUpdate(last=True, lost=WORKER_DIED)


def failed(text):
    return JobUpdate(last=True, failure=Failure(training="", traceback=text))


@pytest.mark.parametrize(
    ("updates", "is_crowded"),
    [
        ([failed("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED")], True),
        ([JobUpdate(last=True, lost="torch.AcceleratorError: CUDA error: out of memory")], True),
        ([DIED, DIED], True),
        ([DIED, JobUpdate(saved=5), DIED], False),
        ([JobUpdate(last=True, lost="torch.AcceleratorError: CUDA error: device-side assert triggered")] * 2, False),
        ([failed("ZeroDivisionError")], False),
    ],
)
def test_memory_that_runs_out_outside_torch_fails_no_trial(updates, is_crowded):
    class Source(list):
        def receive(self, job, update):
            self.append(update)

    watch = CrowdingWatch(heard := Source())
    for update in updates:
        watch.start_again()
        watch.receive(SimpleNamespace(key="a training"), update)
    assert watch.is_crowded() == is_crowded
    assert heard[-1] == (JobUpdate(last=True) if is_crowded else updates[-1])


def test_a_job_goes_to_the_card_that_runs_the_fewest():
    idle = [broker._WorkerGroup(0, None, card, 0, is_ready=True) for card in "ab"]
    groups = [*idle, replace(idle[0], running="a job"), broker._WorkerGroup(0, None, "not yet ready", 0)]
    assert [broker.is_on_least_busy_card(group, groups) for group in idle] == [False, True]
    idle[1].running = "another"
    assert broker.is_on_least_busy_card(idle[0], groups)
