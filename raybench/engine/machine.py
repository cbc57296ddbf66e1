"""Fits the spec's `resources` to the machine or cluster that is there."""

import logging
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import joblib

from raybench.engine import memory_checks
from raybench.engine.cost import disk_needed
from raybench.engine.plan import Plan
from raybench.errors import INSTALL_TPU, BadSpec, TimeUp
from raybench.executors.layout import Machine, Node, SlotLayout
from raybench.results.folder import ResultsFolder
from raybench.spec.model_list import blamed_on_entry
from raybench.spec.resources import Device, Resources
from raybench.training.footprint import Footprint, machine_memory

WORKER_BYTES = 15 * 10**8  # the libraries, the activations and the slot's share of Ray
MOST_THREADS = 16  # beside an accelerator
CHECK_EVERY_SECONDS = 2  # for machines that have joined
REMIND_EVERY_SECONDS = 120

log = logging.getLogger(__name__)


def this_machine(resources: Resources) -> Machine:
    """Returns this machine, with those of its accelerators that `resources.device` allows."""

    def count(kind: Device) -> int:
        if resources.device not in (kind, "auto") or (kind == "tpu" and not find_spec("torch_xla")):
            return 0
        from raybench.training import accelerators  # torch takes seconds to import

        return accelerators.count(kind)

    # Unlike os.cpu_count, joblib minds affinity and container limits.
    node = Node(joblib.cpu_count(), count("cuda"), count("tpu"), machine_memory())
    if node.gpus:
        from raybench.training.accelerators.cuda import Cuda

        node = node._replace(gpu_memory=Cuda.largest_memory())
    return Machine("this machine", [node])


def checked_local_machine(resources: Resources) -> Machine:
    """Returns this machine, and refuses resources that it lacks."""
    machine = this_machine(resources)
    smallest_layout(resources, machine)
    return machine


def wait_until_known(resources: Resources, current: Callable[[], Machine], deadline: float = math.inf) -> Machine:
    """Waits for an accelerator while nodes of unknown size are still to join, since the device is chosen only once.

    It raises `TimeUp` if it is still waiting at `deadline`, which is a value of `time.monotonic`.
    """
    remedy = "To train on CPUs at once, set resources.device=cpu"
    reminded_at = -math.inf
    while True:
        machine = current()
        if not machine.open_ended or machine.gpus or machine.tpus or resources.device == "cpu":
            return machine
        if time.monotonic() >= deadline:
            raise TimeUp(f"the time limit is reached while waiting for machines to join: {machine}. {remedy}.")
        if time.monotonic() - reminded_at > REMIND_EVERY_SECONDS:
            reminded_at = time.monotonic()
            log.info("Waiting for machines: %s, and those yet to join may have accelerators. %s.", machine, remedy)
        time.sleep(CHECK_EVERY_SECONDS)


def device_for(resources: Resources, machine: Machine) -> Device:
    """Resolves `auto`, and refuses a device that the machine can't have."""
    if resources.device == "auto":
        if machine.tpus:
            return "tpu"
        return "cuda" if machine.gpus else "cpu"
    if resources.device == "cuda" and not (machine.gpus or machine.open_ended):
        raise BadSpec("resources.device", f"{machine.label} has no GPU that torch can use. Use auto or cpu.")
    if resources.device == "tpu" and not (machine.tpus or machine.open_ended):
        remedy = "Use auto or cpu." if find_spec("torch_xla") else INSTALL_TPU
        raise BadSpec("resources.device", f"{machine.label} has no TPU that torch-xla can use. {remedy}")
    return resources.device


def smallest_layout(resources: Resources, machine: Machine) -> SlotLayout:
    """Returns the layout with the fewest slots that the spec allows. Refuses what the machine can never have."""
    device = device_for(resources, machine)
    slots = 1 if resources.slots == "auto" else resources.slots
    layout = SlotLayout(device, slots, resources.workers, resources.threads or 1, _slots_per_gpu(resources, machine))
    if resources.threads is None and device != "cpu":
        layout = replace(layout, threads=_share_of_cpus(layout, machine))
    if device == "cpu":
        resources.check_for_cpu()
    if device == "tpu" and layout.workers not in (1, 2, 4, 8):
        raise BadSpec("resources.workers", f"a trial takes 1, 2, 4 or 8 chips of one TPU host, not {layout.workers}.")
    if resources.executor == "local" and layout.slots * layout.processes > 1:
        key = "slots" if layout.slots > 1 else "workers"
        raise BadSpec("resources.executor", f"local is one process. Use auto or ray, or set resources.{key} to 1.")

    most = layout.room(machine.nodes)
    if most < slots and not machine.open_ended:
        problem = f"{layout} would need {layout.needs}, and {machine} at most."
        if most:
            raise BadSpec("resources.slots", f"{problem} Ask for at most {most}.")
        key = "workers" if layout.workers > 1 else "threads"
        raise BadSpec(f"resources.{key}", f"{problem} Ask for fewer, or add machines.")
    return layout


def _slots_per_gpu(resources: Resources, machine: Machine) -> int:
    """`auto` is 1 until a trial is measured, unless the spec asks for more slots than there are cards."""
    if resources.slots_per_gpu != "auto":
        return resources.slots_per_gpu
    if resources.slots == "auto" or resources.workers > 1 or machine.open_ended or not machine.gpus:
        return 1
    return math.ceil(resources.slots / machine.gpus)


def _share_of_cpus(layout: SlotLayout, machine: Machine) -> int:
    """The accelerator waits while the host tokenizes and scores, so each process gets its share of the host's cores."""
    shares = [node.cpus // layout.by_devices(node) for node in machine.nodes if layout.by_devices(node)]
    return max(1, min(MOST_THREADS, min(shares, default=1)))


def check_memory(resources: Resources, machine: Machine, footprint: Footprint) -> None:
    """Refuses a model that the fewest slots which the spec allows can't hold."""
    memory_checks.check(footprint, smallest_layout(resources, machine), machine)


def slots_for(resources: Resources, machine: Machine, footprints: list[Footprint], useful: float) -> int:
    """Returns the number of slots. `auto` takes what the processors and the memory allow, and `useful` at most."""
    layout = smallest_layout(resources, machine)
    for footprint in footprints:
        memory_checks.check(footprint, layout, machine)
    if resources.slots != "auto" or resources.executor == "local":
        return layout.slots
    bytes_each = WORKER_BYTES + max(footprint.on_host(on_cpu=layout.device == "cpu") for footprint in footprints)
    return max(1, min(layout.room(machine.nodes, bytes_each), math.ceil(useful)))


def with_resources(plan: Plan, **settled: object) -> Plan:
    """Returns the plan as if its spec stated these keys of `resources`."""
    resources = plan.spec.resources.model_copy(update=settled)
    return replace(plan, spec=plan.spec.model_copy(update={"resources": resources}))


def slots_for_plan(plan: Plan, machine: Machine) -> int:
    full_trainings = sum(search.problem.budget / search.problem.full for search in plan.searches if search.strategy)
    return slots_for(plan.spec.resources, machine, plan.footprints, useful=full_trainings)


def fit(plan: Plan, machine: Machine, folder: ResultsFolder) -> SlotLayout:
    """Returns the layout that the plan gets on this machine, and refuses a disk that is too small for it."""
    for index, (name, own_plan) in enumerate(plan.of_models.items()):  # so that a refusal says which model it is
        with blamed_on_entry(index, name):
            slots_for_plan(own_plan, machine)
    layout = replace(smallest_layout(plan.spec.resources, machine), slots=slots_for_plan(plan, machine))
    if plan.spec.resources.storage:
        needed = sum(plan.model_bytes.values())
    else:
        already_there = sum(path.stat().st_size for path in folder.checkpoints.glob("*.safetensors"))
        needed = disk_needed(plan, layout.slots).essential - already_there
    _check_disk(folder.root, needed)
    return layout


def _check_disk(folder: Path, needed: int) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise BadSpec(
            "resources.disk",
            f"checkpoints and models need {needed / 1e9:.3g} GB, and {existing} has {free / 1e9:.3g} GB free. "
            "Lower this cap, which costs some training again, or give --out another disk.",
        )
