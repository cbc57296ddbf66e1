"""Hides every difference between devices behind `Accelerator`. To add a runtime, add a file and list it below."""

import pkgutil

from raybench.spec.resources import Device, Resources
from raybench.training.accelerators.base import Accelerator

__all__ = ["Accelerator", "count", "open_accelerator"]

_CLASSES: dict[Device, str] = {"cpu": "base:Accelerator", "cuda": "cuda:Cuda", "tpu": "xla:Xla"}


def _class_of(kind: Device) -> type[Accelerator]:
    found: type[Accelerator] = pkgutil.resolve_name(f"{__name__}.{_CLASSES[kind]}")
    return found


def count(kind: Device) -> int:
    """Returns how many usable devices of this kind the machine has. It claims none of them."""
    try:
        return _class_of(kind).count()
    except ImportError:  # the runtime isn't installed
        return 0


def open_accelerator(kind: Device, resources: Resources, rank: int = 0, workers: int = 1) -> Accelerator:
    """Returns this process's device. Several workers must all call it, after joining torch's process group."""
    return _class_of(kind).open(resources, rank, workers)
