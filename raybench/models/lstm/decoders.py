"""Decoders: one step at a time, from the last token's embedding to the vector that gives the logits."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from raybench.models.lstm.attention import Luong, Memory
from raybench.models.lstm.encoders import State


class Progress(NamedTuple):
    states: list[State]
    output: Tensor  # (B, H)


class Standard(nn.Module):
    """Input feeding: the stack reads `[embedding; a(t-1)]`, and `a = W [h; context]` is the output."""

    def __init__(self, units: int, layers: int, dropout: float, attention: Luong, width: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.cells = nn.ModuleList(nn.LSTMCell(units if layer else 2 * units, units) for layer in range(layers))
        self.attention = attention
        self.mix = nn.Linear(units + width, units, bias=False)

    def start(self, states: list[State]) -> Progress:
        return Progress(states, torch.zeros_like(states[0][0]))

    def forward(self, embedded: Tensor, progress: Progress, memory: Memory) -> Progress:
        h = torch.cat([embedded, progress.output], dim=1)
        states = []
        for cell, state in zip(self.cells, progress.states, strict=True):
            h, c = cell(self.dropout(h), state)
            states.append((h, c))
        return Progress(states, self.mix(torch.cat([h, self.attention(h, memory)], dim=1)))


DECODERS: dict[str, type[Standard]] = {"standard": Standard}
