"""The chips that one process drives. Several act as one device, in XLA's SPMD mode."""

import torch_xla
from torch import Tensor
from torch_xla import runtime
from torch_xla.distributed import spmd


class Chips:
    """Each has its share of a batch's rows, and all of every other tensor. XLA adds up the gradients by itself."""

    def __init__(self, count: int) -> None:
        self.count, self._mesh = count, None
        if count > 1:
            if not runtime.is_spmd():
                runtime.use_spmd()
            # The mesh must have every device, and a chip of a v2, v3 or 7x is two.
            self.count = runtime.global_runtime_device_count()
            self._mesh = spmd.Mesh(list(range(self.count)), (self.count,), ("rows",))

    def send(self, rows: Tensor) -> Tensor:
        rows = rows.to(torch_xla.device())
        if self._mesh:
            spmd.mark_sharding(rows, self._mesh, ("rows", *[None] * (rows.dim() - 1)))
        return rows

    def copy(self, tensor: Tensor) -> Tensor:
        """To every chip. A program's outputs are marked so, and an input that wasn't would make another program."""
        tensor = tensor.to(torch_xla.device())
        if self._mesh:
            spmd.mark_sharding(tensor, self._mesh, (None,) * tensor.dim())
        return tensor

    def fetch(self, *tensors: Tensor) -> list[Tensor]:
        """Runs what is recorded. The shards are joined in that same program: `cpu` would compile one at each call."""
        if self._mesh:
            tensors = tuple(self.copy(tensor.clone()) for tensor in tensors)
        torch_xla.sync()
        return [tensor.cpu() for tensor in tensors]
