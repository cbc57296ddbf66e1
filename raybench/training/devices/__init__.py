"""Every difference between devices, behind `Place`. Another runtime is one more file here, and a row of `_KINDS`."""

import pkgutil

from raybench.spec.resources import Device, Resources
from raybench.training.devices.place import Place

__all__ = ["Place", "count", "open_place"]

_KINDS: dict[Device, str] = {"cpu": "place:Place", "cuda": "cuda:Cuda", "tpu": "xla:Xla"}


def _class_of(kind: Device) -> type[Place]:
    found: type[Place] = pkgutil.resolve_name(f"{__name__}.{_KINDS[kind]}")
    return found


def count(kind: Device) -> int:
    """How many this machine has that can be used. It claims none of them."""
    try:
        return _class_of(kind).count()
    except ImportError:  # the runtime isn't installed
        return 0


def open_place(kind: Device, resources: Resources, rank: int = 0, workers: int = 1) -> Place:
    """With several workers, all must call it, after they have joined torch's process group."""
    return _class_of(kind).open(resources, rank, workers)
