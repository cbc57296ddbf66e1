"""LSTM layers, which take one step or a whole sentence."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from raybench.models.cpu.dropout import dropout
from raybench.models.cpu.linear import linear, recurrence
from raybench.models.cpu.products import gains

LstmState = tuple[Tensor, Tensor]  # h and c, each (B, H)

_SATURATED = 1e4  # its sigmoid is exactly 1


class Layer(nn.Module):
    """Dropout acts on its input. A residual layer adds that input to its output, less any context joined to it."""

    def __init__(self, inputs: int, units: int, dropout: float, *, residual: bool = False) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(inputs, units)
        self.dropout, self.residual = dropout, residual
        self.hold: Tensor  # the weights of the input that `read` adds
        hold = torch.tensor([-_SATURATED, _SATURATED, 0, 0]).repeat_interleave(units)
        self.register_buffer("hold", hold[:, None], persistent=False)

    def step(self, inputs: Tensor, state: LstmState, context: Tensor | None = None) -> tuple[Tensor, LstmState]:
        """One token, (B, inputs)."""
        cell, joined = self.cell, self._joined(inputs, context)
        if inputs.is_cuda:
            h, c = cell(joined, state)
        else:
            h, c = self._spelled_out(linear(joined, cell.weight_ih, cell.bias_ih), state)
        return h + inputs if self.residual else h, (h, c)

    def forward(self, inputs: Tensor, state: LstmState, context: Tensor | None = None) -> Tensor:
        """Every token, (B, tokens, inputs), in one fused call."""
        outputs, _ = self._fused(self._joined(inputs, context), state, self.cell.weight_ih)
        return outputs + inputs if self.residual else outputs

    def read(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, LstmState]:
        """As `forward` from a state of zeros, and gives each padded sentence's own last state too."""
        way = self._read_real_tokens if gains(inputs, self.cell.weight_hh) else self._read_through_padding
        outputs, c = way(self._joined(inputs), mask, inputs.new_zeros(len(inputs), self.cell.hidden_size))
        return outputs + inputs if self.residual else outputs, (_last(outputs, mask), c)

    def _read_through_padding(self, inputs: Tensor, mask: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
        """In one fused call. The outputs, and the last c.

        One more input is 1 at padding, where it shuts the input gate and opens the forget gate. So c comes through.
        """
        weight = torch.cat([self.cell.weight_ih, self.hold], dim=1)
        return self._fused(torch.cat([inputs, ~mask[:, :, None]], dim=2), (zeros, zeros), weight)

    @recurrence()
    def _read_real_tokens(self, inputs: Tensor, mask: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
        """The same, step by step. That pays where the products outweigh a step's fixed cost."""
        order = mask.sum(1).argsort(descending=True, stable=True)
        # Position by position, and the longest sentences first. So the finished ones drop off the end.
        places = torch.arange(mask.numel()).view_as(mask)[order].T[mask[order].T]
        tokens, states = inputs.flatten(0, 1).index_select(0, places), [(zeros, zeros)]
        for step in linear(tokens, self.cell.weight_ih, self.cell.bias_ih).split(mask.sum(0)[mask.any(0)].tolist()):
            h, c = states[-1]
            states.append(self._spelled_out(step, (h[: len(step)], c[: len(step)])))
        h, c = (
            zeros.repeat(mask.shape[1], 1).index_copy_(0, places, torch.cat(steps[1:])).view(*mask.shape, -1)
            for steps in zip(*states, strict=True)
        )
        return h, _last(c, mask)

    def _joined(self, inputs: Tensor, context: Tensor | None = None) -> Tensor:
        joined = inputs if context is None else torch.cat([inputs, context], dim=-1)
        return dropout(joined, self.dropout) if self.training else joined

    def _spelled_out(self, from_inputs: Tensor, state: LstmState) -> LstmState:
        """torch's own cell has the slower products on a CPU, and changes slices in place, which XLA does badly."""
        gates = from_inputs + linear(state[0], self.cell.weight_hh, self.cell.bias_hh)
        let_in, keep, new, let_out = gates.chunk(4, dim=1)
        c = keep.sigmoid() * state[1] + let_in.sigmoid() * new.tanh()
        return let_out.sigmoid() * c.tanh(), c

    def _fused(self, inputs: Tensor, state: LstmState, input_weight: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the last c."""
        cell = self.cell
        if inputs.device.type == "xla":
            steps = []
            for from_inputs in linear(inputs, input_weight, cell.bias_ih).unbind(1):
                state = self._spelled_out(from_inputs, state)
                steps.append(state[0])
            return torch.stack(steps, dim=1), state[1]
        outputs, _, c = torch.lstm(
            inputs,
            (state[0][None], state[1][None]),
            [input_weight, cell.weight_hh, cell.bias_ih, cell.bias_hh],
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=self.training,
            bidirectional=False,
            batch_first=True,
        )
        return outputs, c[0]


def _last(vectors: Tensor, mask: Tensor) -> Tensor:
    """Each sentence's at its last real token."""
    return vectors[torch.arange(len(vectors), device=mask.device), mask.sum(1) - 1]


class Stack(nn.ModuleList):
    """Layers of which each reads the one below. It has `Layer`'s three methods, with a state for each layer."""

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Layer]: ...

    @classmethod
    def of(cls, inputs: int, units: int, depth: int, dropout: float, *, residual: bool) -> Self:
        """The first layer is never residual."""
        upper = (Layer(units, units, dropout, residual=residual) for _ in range(depth - 1))
        return cls([Layer(inputs, units, dropout), *upper])

    def step(
        self, inputs: Tensor, states: list[LstmState], context: Tensor | None = None
    ) -> tuple[Tensor, list[LstmState]]:
        after = []
        for layer, state in zip(self, states, strict=True):
            inputs, state = layer.step(inputs, state, context)
            after.append(state)
        return inputs, after

    def forward(self, inputs: Tensor, states: list[LstmState], context: Tensor | None = None) -> Tensor:
        for layer, state in zip(self, states, strict=True):
            inputs = layer(inputs, state, context)
        return inputs

    def read(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, list[LstmState]]:
        states = []
        for layer in self:
            inputs, state = layer.read(inputs, mask)
            states.append(state)
        return inputs, states
