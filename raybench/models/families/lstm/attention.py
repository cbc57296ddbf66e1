"""Attention: how much each source position matters to the decoder's current output."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from raybench.models.cpu.linear import Linear, rowwise


class Memory(NamedTuple):
    """The encoder's outputs, prepared for attention. A query with fewer rows attends to the first rows."""

    values: Tensor  # (B, source tokens, width)
    keys: Tensor  # (B, source tokens, H), computed once for all the steps. Luong's are transposed
    bias: Tensor  # (B, source tokens): 0, or minus infinity at padding

    def keep(self, rows: Tensor) -> "Memory":
        return Memory(*(part.index_select(0, rows) for part in self))


class Attention(nn.Module):
    """The base class of the scoring functions. `width` is the size of the encoder's outputs."""

    def __init__(self, units: int, width: int) -> None:
        super().__init__()
        self.key = Linear(width, units, bias=False)

    def memory_of(self, values: Tensor, mask: Tensor) -> Memory:
        """Prepares the encoder's outputs, (B, source tokens, width), for all decoding steps."""
        return Memory(values, self.key(values), values.new_zeros(mask.shape).masked_fill(~mask, -torch.inf))

    def score(self, query: Tensor, keys: Tensor) -> Tensor:
        """Returns the scores, (B, source tokens), of a query of shape (B, H)."""
        raise NotImplementedError

    def forward(self, query: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        """Returns the context vectors, (B, width), and the attention weights, (B, source tokens)."""
        weights = (self.score(query, memory.keys) + memory.bias[: len(query)]).softmax(1)
        return rowwise(weights, memory.values), weights

    def reset(self) -> None:
        """Initializes the parameters that are not drawn from the uniform distribution."""


class Luong(Attention):
    """Scores `q·k`."""

    def memory_of(self, values: Tensor, mask: Tensor) -> Memory:
        memory = super().memory_of(values, mask)
        return memory._replace(keys=memory.keys.mT.contiguous())

    def score(self, query: Tensor, keys: Tensor) -> Tensor:
        return rowwise(query, keys)


class ScaledLuong(Luong):
    """Scores `g (q·k)`, with a learned g."""

    def __init__(self, units: int, width: int) -> None:
        super().__init__(units, width)
        self.gain = nn.Parameter(torch.ones(()))

    def memory_of(self, values: Tensor, mask: Tensor) -> Memory:
        memory = super().memory_of(values, mask)
        return memory._replace(keys=self.gain * memory.keys)  # once, and not at every step

    def reset(self) -> None:
        nn.init.ones_(self.gain)


class Bahdanau(Attention):
    """Scores `v·tanh(k + W q)`."""

    def __init__(self, units: int, width: int, *, bias: bool = False) -> None:
        super().__init__(units, width)
        self.query = Linear(units, units, bias=bias)
        self.vector = nn.Parameter(torch.ones(units))

    def score(self, query: Tensor, keys: Tensor) -> Tensor:
        return torch.tanh(keys[: len(query)] + self.query(query)[:, None]) @ self.vector


class NormedBahdanau(Bahdanau):
    """Scores `g (v/‖v‖)·tanh(k + W q + b)`, with a learned g."""

    def __init__(self, units: int, width: int) -> None:
        super().__init__(units, width, bias=True)
        self.gain = nn.Parameter(torch.ones(()))

    def score(self, query: Tensor, keys: Tensor) -> Tensor:
        return self.gain * self.vector.square().sum().rsqrt() * super().score(query, keys)

    def reset(self) -> None:
        nn.init.constant_(self.gain, len(self.vector) ** -0.5)


ATTENTIONS: dict[str, type[Attention]] = {
    "luong": Luong,
    "scaled_luong": ScaledLuong,
    "bahdanau": Bahdanau,
    "normed_bahdanau": NormedBahdanau,
}
