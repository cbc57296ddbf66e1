"""How many slots of which kind a machine or a cluster is given."""

import time

import pytest

from raybench.engine.machine import slots_for, smallest_layout, wait_until_known
from raybench.errors import BadInput, BadSpec, TimeUp
from raybench.executors.layout import Machine, Node
from raybench.executors.ray.nodes import _allowed
from raybench.spec import loading
from raybench.spec.resources import Resources
from raybench.training.footprint import Footprint, ModelSize

HEAD, V4, FOUR_GPUS = Node(0, memory=64e9), Node(240, tpus=4, memory=400e9), Node(32, gpus=4, memory=200e9)


@pytest.mark.parametrize(
    ("nodes", "asked", "slots", "request_of_each"),
    [
        ([HEAD, V4, V4], {}, 8, {"CPU": 16, "TPU": 1}),
        ([HEAD, V4, V4], {"workers": 4}, 2, {"CPU": 16, "TPU": 4}),
        ([HEAD, FOUR_GPUS], {}, 4, {"CPU": 8, "GPU": 1}),
        ([HEAD, FOUR_GPUS], {"slots_per_gpu": 3}, 12, {"CPU": 2, "GPU": 0.3333}),
        ([FOUR_GPUS] * 3, {"workers": 6}, 2, {"CPU": 8, "GPU": 1}),
        ([Node(3), Node(3)], {"threads": 2}, 2, {"CPU": 2}),
        ([Node(8, memory=5e9)], {}, 3, {"CPU": 1}),
    ],
)
def test_slots_fill_the_nodes(nodes, asked, slots, request_of_each):
    machine, resources = Machine("it", nodes), Resources(**asked)
    assert slots_for(resources, machine, [Footprint(ModelSize(250, 250))], useful=100) == slots
    assert smallest_layout(resources, machine).request == request_of_each


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"slots": 9}, r"9 slots .* need 144 CPUs and 9 TPU chips, and it has 480 CPUs and 8 TPU chips .* at most 8"),
        ({"workers": 8}, r"resources.workers: .* need 1 CPU and 8 TPU chips"),  # a trial's chips are on one host
        ({"workers": 3}, "1, 2, 4 or 8 chips"),
        ({"device": "cuda"}, "it has no GPU"),
        ({"device": "cpu", "precision": "bf16"}, "needs an accelerator"),
    ],
)
def test_what_can_never_be_had_is_refused_with_the_numbers(asked, message):
    with pytest.raises(BadSpec, match=message):
        smallest_layout(Resources(**asked), Machine("it", [HEAD, V4, V4]))


def test_an_autoscalers_limits_count_with_the_nodes_that_are_there():
    kinds = {
        "head": {"resources": {"CPU": 0}},
        "cpu": {"resources": {"CPU": 8}, "max_workers": 5},
        "tpu": {"resources": {"CPU": 240, "TPU": 4}, "max_workers": 2},
    }
    nodes, open_ended = _allowed({"max_workers": 3, "head_node_type": "head", "available_node_types": kinds}, [V4])
    assert [node[:3] for node in nodes] == [V4[:3], V4[:3], (8, 0, 0)] and not open_ended
    assert _allowed({}, [V4]) == ([V4], False)


def test_ones_own_machines_are_waited_for_until_all_have_joined():
    kinds = {"any": {"resources": {}, "max_workers": 2}}
    config = {"max_workers": 2, "head_node_type": "any", "available_node_types": kinds}
    assert [_allowed(config, [FOUR_GPUS] * joined)[1] for joined in range(3)] == [True, True, False]
    assert smallest_layout(Resources(device="cuda", slots=8), Machine("it", [HEAD], open_ended=True)).slots == 8


def test_a_head_without_a_card_does_not_choose_cpus_for_the_machines_to_come(monkeypatch):
    monkeypatch.setattr("raybench.engine.machine.CHECK_EVERY_SECONDS", 0)
    alone, joined = Machine("it", [Node(16)], True), Machine("it", [Node(16), FOUR_GPUS], True)
    complete = Machine("it", [Node(16), Node(16)])
    assert wait_until_known(Resources(), iter([alone, alone, joined]).__next__) == joined
    assert wait_until_known(Resources(), iter([alone, complete]).__next__) == complete
    assert wait_until_known(Resources(device="cpu"), iter([alone]).__next__) == alone


def test_the_wait_for_machines_ends_at_the_time_limit():
    alone, joined = Machine("it", [Node(16)], True), Machine("it", [Node(16), FOUR_GPUS], True)
    with pytest.raises(TimeUp, match=r"waiting for machines to join: it has 16 CPUs.*resources.device=cpu"):
        wait_until_known(Resources(), iter([alone]).__next__, deadline=time.monotonic())
    assert wait_until_known(Resources(), iter([joined]).__next__, deadline=time.monotonic()) == joined


def test_times_and_storage_in_the_spec(monkeypatch):
    monkeypatch.setenv("RAYBENCH_STORAGE", "gs://bucket/runs")
    spec = loading.load({"resources": {"time_limit": "1.5h", "checkpoint_every": "90 s"}})
    assert (spec.resources.time_limit, spec.resources.checkpoint_every) == (5400, 90)
    assert loading.load(loading.to_document(spec)) == spec
    assert loading.load({}).resources.storage == "gs://bucket/runs"
    for key, value, message in [("time_limit", 6, "with its unit"), ("storage", "http://host", "give gs://")]:
        with pytest.raises(BadInput, match=rf"^resources.{key}: .*{message}"):
            loading.load({"resources": {key: value}})
