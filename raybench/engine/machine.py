"""Fits the spec's `resources` to the machine or cluster that is there."""

import itertools
import logging
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import joblib
import psutil

from raybench.errors import INSTALL_TPU, BadSpec, TimeUp
from raybench.executors.layout import Machine, Node, SlotLayout
from raybench.spec.resources import Device, Resources

WORKER_BYTES = 15 * 10**8  # the libraries, the activations and the slot's share of Ray
MOST_THREADS = 16  # beside an accelerator
COPIES_OF_WEIGHTS = 6  # the weights, their gradients, two moments, the initial ones and the best
LOOK_EVERY_SECONDS, REMIND_EVERY_LOOKS = 2, 60

log = logging.getLogger(__name__)


def this_machine(resources: Resources) -> Machine:
    def count(kind: Device) -> int:
        if resources.device not in (kind, "auto") or (kind == "tpu" and not find_spec("torch_xla")):
            return 0
        from raybench.training import accelerators

        return accelerators.count(kind)

    # Unlike os.cpu_count, joblib minds affinity and container limits.
    node = Node(joblib.cpu_count(), count("cuda"), count("tpu"), psutil.virtual_memory().total)
    return Machine("this machine", [node])


def once_known(resources: Resources, look: Callable[[], Machine], deadline: float = math.inf) -> Machine:
    """The kind of slot is chosen once. So while nodes of unknown size are to come, it waits for an accelerator.

    It raises `TimeUp` if it is still waiting at `deadline`, which is a value of `time.monotonic`.
    """
    looks = itertools.count()
    while (machine := look()).open_ended and not (machine.gpus or machine.tpus or resources.device == "cpu"):
        remedy = "To train on CPUs at once, set resources.device=cpu"
        if time.monotonic() >= deadline:
            raise TimeUp(f"the time limit is reached while waiting for machines to join: {machine}. {remedy}.")
        if not next(looks) % REMIND_EVERY_LOOKS:
            log.info("Waiting for machines: %s, and those yet to join may have accelerators. %s.", machine, remedy)
        time.sleep(LOOK_EVERY_SECONDS)
    return machine


def device_for(resources: Resources, machine: Machine) -> Device:
    if resources.device == "auto":
        return "tpu" if machine.tpus else "cuda" if machine.gpus else "cpu"
    if resources.device == "cuda" and not (machine.gpus or machine.open_ended):
        raise BadSpec("resources.device", f"{machine.label} has no GPU that torch can use. Use auto or cpu.")
    if resources.device == "tpu" and not (machine.tpus or machine.open_ended):
        remedy = "Use auto or cpu." if find_spec("torch_xla") else INSTALL_TPU
        raise BadSpec("resources.device", f"{machine.label} has no TPU that torch-xla can use. {remedy}")
    return resources.device


def smallest_layout(resources: Resources, machine: Machine) -> SlotLayout:
    """With the fewest slots that the spec allows. Refuses resources that the machine can never have."""
    device = device_for(resources, machine)
    slots = 1 if resources.slots == "auto" else resources.slots
    layout = SlotLayout(device, slots, resources.workers, resources.threads or 1, resources.slots_per_gpu)
    if resources.threads is None and device != "cpu":
        layout = replace(layout, threads=_share_of_cpus(layout, machine))
    if device == "cpu":
        resources.check_for_cpu()
    if device == "tpu" and layout.workers not in (1, 2, 4, 8):
        raise BadSpec("resources.workers", f"a trial takes 1, 2, 4 or 8 chips of one TPU host, not {layout.workers}.")
    if (most := layout.room(machine.nodes)) < slots and not machine.open_ended:
        key = "slots" if most else "workers" if layout.workers > 1 else "threads"
        remedy = f"Ask for at most {most}" if most else "Ask for fewer, or add machines"
        raise BadSpec(f"resources.{key}", f"{layout} would need {layout.needs}, and {machine} at most. {remedy}.")
    return layout


def _share_of_cpus(layout: SlotLayout, machine: Machine) -> int:
    """The chip waits while the host tokenizes and scores, so each process gets its share of the host."""
    shares = [node.cpus // processes for node in machine.nodes if (processes := layout.by_devices(node))]
    return max(1, min(MOST_THREADS, min(shares, default=1)))


def slots_for(resources: Resources, machine: Machine, model_bytes: int, useful: float) -> int:
    """`auto` takes as many as the processors, the memory and the amount of work allow."""
    layout = smallest_layout(resources, machine)
    on_cpu, processes = layout.device == "cpu", layout.slots * layout.processes
    needed = processes * model_bytes * (3 if on_cpu else 1)  # even plain SGD keeps that many copies
    if needed > machine.memory and not machine.open_ended:
        raise BadSpec(
            "resources.slots" if layout.slots > 1 else "model",
            f"{processes} × this model need at least {needed / 1e9:.0f} GB of memory to train, and "
            f"{machine.label} has {machine.memory / 1e9:.0f} GB. Use a smaller model, or fewer slots or workers.",
        )
    if resources.slots != "auto":
        return resources.slots
    each = WORKER_BYTES + (COPIES_OF_WEIGHTS if on_cpu else 2) * model_bytes
    return max(1, min(layout.room(machine.nodes, each), math.ceil(useful)))


def check_disk(folder: Path, needed: int) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise BadSpec(
            "resources.disk",
            f"checkpoints and models need {needed / 1e9:.3g} GB, and {existing} has {free / 1e9:.3g} GB free. "
            "Lower this cap, which costs some training again, or give --out another disk.",
        )
