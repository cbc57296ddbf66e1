"""The collective calls of data parallelism. Models are written for one device, and know nothing of these."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")


class ProcessGroup:
    """The workers that train one trial together.

    Every worker must make the same calls in the same order, except for `shard`. With one worker they do nothing.
    """

    def __init__(self, rank: int = 0, workers: int = 1) -> None:
        self.rank = rank
        self.workers = workers
        # Everything but gradients goes over gloo. Over NCCL, each message would wait for the GPU's queue to drain.
        self._gloo_group = distributed.new_group(backend="gloo") if workers > 1 else None

    def shard(self, items: Sequence[T]) -> Sequence[T]:
        """Returns this worker's part of the items: every n-th, starting at its rank."""
        return items[self.rank :: self.workers]

    def all_gather(self, item: T) -> list[T]:
        """Returns every worker's item, in the order of their ranks."""
        if self.workers == 1:
            return [item]
        items: list[Any] = [None] * self.workers
        distributed.all_gather_object(items, item, self._gloo_group)
        return items

    def broadcast(self, value: bool) -> bool:
        """Returns rank 0's value."""
        if self.workers == 1:
            return value
        flag = torch.tensor(int(value))
        distributed.broadcast(flag, 0, self._gloo_group)
        return bool(flag)

    def all_reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Replaces each gradient by its sum over the workers, in one all-reduce."""
        if self.workers == 1:
            return
        # A worker whose shard of a short batch is empty has no gradients. A weight that has none on any worker
        # must stay without: given zeros, an optimizer would still decay it, and move it by its momentum.
        ranks_with_gradient = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32)
        distributed.all_reduce(ranks_with_gradient, group=self._gloo_group)
        gradients = []
        for parameter, count in zip(parameters, ranks_with_gradient.tolist(), strict=True):
            if count:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(parameter.grad)
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        distributed.all_reduce(flat)
        sums = flat.split([gradient.numel() for gradient in gradients])
        torch._foreach_copy_(gradients, [total.view(g.shape) for total, g in zip(sums, gradients, strict=True)])
