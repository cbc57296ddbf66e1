"""Places tensors on the chips that one process drives. Several chips act as one device, in XLA's SPMD mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch_xla
from torch import Tensor
from torch_xla import runtime
from torch_xla.distributed import spmd

from raybench.placement import Placement


class DeviceMesh(Placement):
    """Shards a batch's rows over the chips, and replicates every other tensor. XLA sums the gradients by itself."""

    compiles = True
    widest_float = torch.float32  # a TPU has no 64-bit arithmetic

    def __init__(self, count: int) -> None:
        self.count = count
        self._mesh = None
        if count > 1:
            if not runtime.is_spmd():
                runtime.use_spmd()
            # The mesh must have every device, and a chip of a v2, v3 or 7x is two.
            self.count = runtime.global_runtime_device_count()
            self._mesh = spmd.Mesh(list(range(self.count)), (self.count,), ("rows",))
        super().__init__(torch_xla.device())

    def shard_rows(self, rows: Tensor) -> Tensor:
        """Returns the tensor on the device, sharded along its first dimension."""
        rows = rows.to(torch_xla.device())
        if self._mesh:
            spmd.mark_sharding(rows, self._mesh, ("rows", *[None] * (rows.dim() - 1)))
        return rows

    def replicate(self, tensor: Tensor) -> Tensor:
        """Returns the tensor on the device, marked as replicated on every chip.

        A program's outputs are marked so, and an unmarked input would make XLA compile another program.
        """
        tensor = tensor.to(torch_xla.device())
        if self._mesh:
            spmd.mark_sharding(tensor, self._mesh, (None,) * tensor.dim())
        return tensor

    def to_host(self, *tensors: Tensor) -> list[Tensor]:
        """Runs the pending operations, and returns the tensors on the CPU.

        The shards are gathered in that same program, since `cpu` alone would compile one at each call.
        """
        if not self._mesh:
            torch_xla.sync()
            return [tensor.cpu() for tensor in tensors]
        # A clone would keep the sharding of a tensor that is already computed, and couldn't be marked anew.
        gathered = [self.replicate(torch.stack([tensor])) for tensor in tensors]
        torch_xla.sync()
        return [tensor.cpu()[0] for tensor in gathered]

    def end_program(self) -> None:
        torch_xla.sync()

    @contextmanager
    def exact_matmuls(self) -> Iterator[None]:
        torch_xla.sync()  # the precision is read when a program is compiled, and not when its operations are recorded
        before = torch_xla._XLAC._xla_get_mat_mul_precision()
        torch_xla._XLAC._xla_set_mat_mul_precision("highest")
        try:
            yield
        finally:
            torch_xla._XLAC._xla_set_mat_mul_precision(before)
