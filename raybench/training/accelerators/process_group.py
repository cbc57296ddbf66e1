"""The workers that share each batch. Models are written for one device: data parallelism is these few calls."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")


class ProcessGroup:
    """Every worker must make the same calls in the same order, `share` apart. For one worker they do nothing."""

    def __init__(self, rank: int = 0, workers: int = 1) -> None:
        self.rank, self.workers = rank, workers
        # All but gradients goes from host to host. Over NCCL, each message would wait for the GPU's queue to drain.
        self._hosts = distributed.new_group(backend="gloo") if workers > 1 else None

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.workers]

    def gather(self, item: T) -> list[T]:
        """Every worker's item, by rank."""
        if self.workers == 1:
            return [item]
        items: list[Any] = [None] * self.workers
        distributed.all_gather_object(items, item, self._hosts)
        return items

    def broadcast(self, value: bool) -> bool:
        """Rank 0's value."""
        if self.workers == 1:
            return value
        distributed.broadcast(flag := torch.tensor(int(value)), 0, self._hosts)
        return bool(flag)

    def add_up_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Replaces each gradient by its sum over the workers, in one exchange."""
        if self.workers == 1:
            return
        # A worker whose share of a short batch is empty has no gradients. A weight that has none on any worker
        # must stay without: given zeros, an optimizer would still decay it, and move it by its momentum.
        holders = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32)
        distributed.all_reduce(holders, group=self._hosts)
        gradients = []
        for parameter, held in zip(parameters, holders.tolist(), strict=True):
            if held:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(parameter.grad)
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        distributed.all_reduce(flat)
        sums = flat.split([gradient.numel() for gradient in gradients])
        torch._foreach_copy_(gradients, [total.view(g.shape) for total, g in zip(sums, gradients, strict=True)])
