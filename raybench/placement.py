"""Moves tensors between the host and a device, for code that runs alike on a CPU, a GPU and XLA."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


class Placement:
    """One device that runs each operation when it is asked to. XLA's `DeviceMesh` overrides all of it."""

    compiles = False  # if so, each new shape costs a compilation
    count = 1  # the chips that share a batch's rows, whose number must be a multiple of this
    widest_float = torch.float64

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def shard_rows(self, rows: Tensor) -> Tensor:
        """Returns the tensor on the device, sharded along its first dimension."""
        return rows.to(self.device)

    def replicate(self, tensor: Tensor) -> Tensor:
        """Returns the tensor on the device, whole on every chip."""
        return tensor.to(self.device)

    def to_host(self, *tensors: Tensor) -> list[Tensor]:
        """Waits for the device, and returns the tensors on the CPU."""
        return [tensor.cpu() for tensor in tensors]

    def end_program(self) -> None:
        """Has a device that compiles start on the pending operations, as one program. The host doesn't wait."""

    def exact_matmuls(self) -> AbstractContextManager[None]:
        """Returns a context in which matmuls are exact to 32 bits, whatever `resources.precision` says."""
        return nullcontext()
