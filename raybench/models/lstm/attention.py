"""Attention: how much each source position matters to the decoder's current output."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Memory(NamedTuple):
    values: Tensor  # (B, source tokens, width)
    keys: Tensor  # (B, source tokens, H), computed once for all the steps
    bias: Tensor  # (B, source tokens): 0, or minus infinity at padding


class Luong(nn.Module):
    """Scores `q·k`."""

    def __init__(self, units: int, width: int) -> None:
        super().__init__()
        self.key = nn.Linear(width, units, bias=False)

    def remember(self, values: Tensor, mask: Tensor) -> Memory:
        return Memory(values, self.key(values), values.new_zeros(mask.shape).masked_fill(~mask, -torch.inf))

    def score(self, query: Tensor, keys: Tensor) -> Tensor:
        return (keys * query[:, None]).sum(2)

    def forward(self, query: Tensor, memory: Memory) -> Tensor:
        """The context, (B, width)."""
        weights = (self.score(query, memory.keys) + memory.bias).softmax(1)
        return (weights[:, :, None] * memory.values).sum(1)

    def reset(self) -> None:
        """Sets the parameters that don't start uniform."""


class ScaledLuong(Luong):
    """Scores `g (q·k)`, with a learned g."""

    def __init__(self, units: int, width: int) -> None:
        super().__init__(units, width)
        self.gain = nn.Parameter(torch.ones(()))

    def score(self, query: Tensor, keys: Tensor) -> Tensor:
        return self.gain * super().score(query, keys)

    def reset(self) -> None:
        nn.init.ones_(self.gain)


ATTENTIONS: dict[str, type[Luong]] = {"luong": Luong, "scaled_luong": ScaledLuong}
