"""Encoders: from embedded sources to a memory, and the states that the decoder starts from."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

State = tuple[Tensor, Tensor]  # h and c, each (B, H)

_SATURATED = 1e4  # its sigmoid is exactly 1


class Encoding(NamedTuple):
    memory: Tensor  # (B, source tokens, width), meaningless at padding
    states: list[State]  # one for each decoder layer


class Layer(nn.Module):
    """A forward layer over padded sentences, in one fused call.

    Packed sequences would give each sentence's own last state, but a CPU runs them step by step. Instead, one
    more input is 1 at padding, where it shuts the input gate and opens the forget gate. So c comes through the
    padding unchanged, and h is picked from the outputs.
    """

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(inputs, units)

    def forward(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, State]:
        cell = self.cell
        hold = inputs.new_tensor([-_SATURATED, _SATURATED, 0, 0]).repeat_interleave(cell.hidden_size)
        weights = [
            torch.cat([cell.weight_ih, hold[:, None]], dim=1),
            cell.weight_hh,
            cell.bias_ih,
            cell.bias_hh,
        ]
        start = inputs.new_zeros(1, len(inputs), cell.hidden_size)
        outputs, _, c = torch.lstm(
            torch.cat([inputs, ~mask[:, :, None]], dim=2),
            (start, start),
            weights,
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=self.training,
            bidirectional=False,
            batch_first=True,
        )
        return outputs, (outputs[torch.arange(len(outputs), device=mask.device), mask.sum(1) - 1], c[0])


class Uni(nn.Module):
    """A stack of forward layers, with dropout on the input of each."""

    def __init__(self, units: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.width = units
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.ModuleList(Layer(units, units) for _ in range(layers))

    def forward(self, vectors: Tensor, mask: Tensor) -> Encoding:
        states = []
        for layer in self.layers:
            vectors, state = layer(self.dropout(vectors), mask)
            states.append(state)
        return Encoding(vectors, states)


class Bi(nn.Module):
    """A separate stack for each direction, joined only at the top. (`nn.LSTM` would join them at every layer.)"""

    def __init__(self, units: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.width = 2 * units
        self.forwards = Uni(units, layers // 2, dropout)
        self.backwards = Uni(units, layers // 2, dropout)

    def forward(self, embedded: Tensor, mask: Tensor) -> Encoding:
        forwards = self.forwards(embedded, mask)
        backwards = self.backwards(_reverse(embedded, mask), mask)
        memory = torch.cat([forwards.memory, _reverse(backwards.memory, mask)], dim=2)
        return Encoding(memory, [s for pair in zip(forwards.states, backwards.states, strict=True) for s in pair])


def _reverse(vectors: Tensor, mask: Tensor) -> Tensor:
    """Reverses each sentence's real tokens, and leaves its padding on the right."""
    positions = torch.arange(mask.shape[1], device=mask.device)
    order = torch.where(mask, mask.sum(1, keepdim=True) - 1 - positions, positions)
    return vectors.gather(1, order[:, :, None].expand_as(vectors))


ENCODERS: dict[str, Callable[[int, int, float], Uni | Bi]] = {"uni": Uni, "bi": Bi}
