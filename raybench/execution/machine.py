"""Fits the spec's `resources` to the machine or cluster that is there."""

import math
import shutil
from pathlib import Path
from typing import Literal, NamedTuple

import joblib
import psutil

from raybench.errors import BadSpec
from raybench.spec.resources import Resources

WORKER_BYTES = 15 * 10**8  # the libraries, the activations and the slot's share of Ray
COPIES_OF_WEIGHTS = 6  # the weights, their gradients, two moments, the initial ones and the best


class Machine(NamedTuple):
    label: str
    cpus: int
    gpus: int
    memory: int  # bytes


def this_machine(resources: Resources) -> Machine:
    gpus = 0
    if resources.device != "cpu":
        import torch

        gpus = torch.cuda.device_count()
    # Unlike os.cpu_count, joblib minds affinity and container limits.
    return Machine("this machine", joblib.cpu_count(), gpus, psutil.virtual_memory().total)


def device_for(resources: Resources, machine: Machine) -> Literal["cpu", "cuda"]:
    if resources.device == "cuda" and not machine.gpus:
        raise BadSpec("resources.device", f"{machine.label} has no GPU that torch can use. Use auto or cpu.")
    return "cuda" if machine.gpus and resources.device != "cpu" else "cpu"


def most_slots(resources: Resources, machine: Machine) -> int:
    """Refuses resources that the machine doesn't have."""
    slots = 1 if resources.slots == "auto" else resources.slots
    workers, threads = resources.workers, resources.threads or 1
    key = "resources.slots" if slots > 1 else "resources.workers" if workers > 1 else "resources.threads"
    if slots * workers * threads > machine.cpus:
        raise BadSpec(
            key,
            f"{slots} slots × {workers} workers × {threads} threads need {slots * workers * threads} CPUs, "
            f"and {machine.label} has {machine.cpus}. Ask for fewer.",
        )
    if device_for(resources, machine) == "cpu":
        return machine.cpus // (workers * threads)
    if slots * workers > machine.gpus:
        raise BadSpec(
            key,
            f"{slots} slots × {workers} workers need {slots * workers} GPUs, and {machine.label} has "
            f"{machine.gpus}. Ask for fewer, or set resources.device to cpu.",
        )
    return min(machine.gpus // workers, machine.cpus // (workers * threads))


def slots_for(resources: Resources, machine: Machine, model_bytes: int, useful: float) -> int:
    """`auto` takes as many as the processors, the memory and the amount of work allow."""
    most = most_slots(resources, machine)
    on_cpu = device_for(resources, machine) == "cpu"
    least = 1 if resources.slots == "auto" else resources.slots
    needed = least * resources.workers * model_bytes * (3 if on_cpu else 1)  # even plain SGD keeps that many copies
    if needed > machine.memory:
        raise BadSpec(
            "resources.slots" if least > 1 else "model",
            f"{least * resources.workers} × this model need at least {needed / 1e9:.0f} GB of memory to train, and "
            f"{machine.label} has {machine.memory / 1e9:.0f} GB. Use a smaller model, or fewer slots or workers.",
        )
    if resources.slots != "auto":
        return resources.slots
    copies = COPIES_OF_WEIGHTS if on_cpu else 2
    in_memory = machine.memory // (resources.workers * (WORKER_BYTES + copies * model_bytes))
    return max(1, min(most, in_memory, math.ceil(useful)))


def check_disk(folder: Path, needed: int) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise BadSpec(
            "resources.disk",
            f"checkpoints and models need {needed / 1e9:.1f} GB, and {existing} has {free / 1e9:.1f} GB free. "
            "Lower this cap, which costs some training again, or give --out another disk.",
        )
