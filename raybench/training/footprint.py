"""Counts the memory that a training needs however small its micro-batches are. Importing this imports no torch."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

if TYPE_CHECKING:
    from raybench.models.contract import Seq2Seq

BYTES_PER_WEIGHT = 4
LIBRARY_BYTES = 3 * 10**8  # the least that Python and torch take in a process

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def machine_memory() -> int:
    """Returns this machine's memory in bytes, or its container's limit if that is lower. Swap doesn't count."""
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # the file says "max" if there is no limit
            limits.append(int(Path(path).read_text()))
    return min(limits)


class ModelSize(NamedTuple):
    """A model's numbers of weights. Tied ones count once, and an adapter's are among the total."""

    total: int
    trainable: int
    restored: int = 0  # those of which the host keeps a copy, for the next trial to start from
    merged: int = 0  # those that are copied while an adapter is merged into a saved model

    @classmethod
    def of(cls, model: "Seq2Seq") -> "ModelSize":
        groups = model.parameters(), model.trainable(), model.restored_weights(), model.adapted_weights()
        return cls(*(sum(weight.numel() for weight in group) for group in groups))

    @property
    def total_bytes(self) -> int:
        return BYTES_PER_WEIGHT * self.total

    @property
    def trainable_bytes(self) -> int:
        return BYTES_PER_WEIGHT * self.trainable


class Footprint(NamedTuple):
    """One process's memory in bytes, but for the activations. Each figure is a lower bound."""

    size: ModelSize
    optimizer: str = ""
    state_per_weight: float = 0  # as `OptimizerProbe` found it

    @property
    def optimizer_state(self) -> int:
        """Counts only whole copies of the weights. A preconditioner depends on their shapes, and counts as Adam's."""
        copies = int(self.state_per_weight) if self.state_per_weight < 5 else 2
        return copies * self.size.trainable_bytes

    @property
    def on_device(self) -> int:
        """The weights, their gradients and the optimizer's state."""
        return self.size.total_bytes + self.size.trainable_bytes + self.optimizer_state

    def copies(self, *, on_cpu: bool) -> int:
        """Returns what the host holds besides: the initial weights, the best ones, and those that are being saved."""
        being_saved = self.size.merged if on_cpu else self.size.total
        return BYTES_PER_WEIGHT * (self.size.restored + self.size.trainable + being_saved)

    def on_host(self, *, on_cpu: bool) -> int:
        """Returns all that the host holds, but for the libraries."""
        return self.copies(on_cpu=on_cpu) + (self.on_device if on_cpu else 0)
