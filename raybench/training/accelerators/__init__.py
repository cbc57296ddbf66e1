"""Every difference between devices, behind `Accelerator`. Another runtime is a file here, and an entry of `_KINDS`."""

import pkgutil

from raybench.spec.resources import Device, Resources
from raybench.training.accelerators.base import Accelerator

__all__ = ["Accelerator", "count", "open_accelerator"]

_KINDS: dict[Device, str] = {"cpu": "base:Accelerator", "cuda": "cuda:Cuda", "tpu": "xla:Xla"}


def _class_of(kind: Device) -> type[Accelerator]:
    found: type[Accelerator] = pkgutil.resolve_name(f"{__name__}.{_KINDS[kind]}")
    return found


def count(kind: Device) -> int:
    """How many this machine has that can be used. It claims none of them."""
    try:
        return _class_of(kind).count()
    except ImportError:  # the runtime isn't installed
        return 0


def open_accelerator(kind: Device, resources: Resources, rank: int = 0, workers: int = 1) -> Accelerator:
    """With several workers, all must call it, after they have joined torch's process group."""
    return _class_of(kind).open(resources, rank, workers)
