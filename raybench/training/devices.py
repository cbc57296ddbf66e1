"""Where a training runs: the device, and the other workers that share each batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")


@dataclass(frozen=True)
class Place:
    """Models are written for one device. Data parallelism is these few calls, which do nothing for one worker."""

    device: torch.device
    micro_batch_tokens: int | None = None
    rank: int = 0
    workers: int = 1

    @property
    def most_tokens(self) -> int:
        """In one micro-batch, padding included. It bounds the memory."""
        return self.micro_batch_tokens or (4096 if self.device.type == "cpu" else 16384)

    def overhead(self, on_cpu: int) -> int:
        """What one more micro-batch costs, in tokens. An accelerator computes padding almost for free."""
        return on_cpu if self.device.type == "cpu" else max(on_cpu, 4096)

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.workers]

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor by its sum over the workers."""
        if self.workers > 1:
            for work in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()

    def add_up_gradients(self, parameters: Sequence[Tensor]) -> None:
        if self.workers > 1:
            # A worker whose share of a short batch is empty has no gradients yet.
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            self.add_up(gradients)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient

    def gather(self, item: T) -> list[T]:
        """Every worker's item, by rank."""
        if self.workers == 1:
            return [item]
        items: list[Any] = [None] * self.workers
        distributed.all_gather_object(items, item)
        return items
