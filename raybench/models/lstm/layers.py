"""LSTM layers, which take one step or a whole sentence."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from raybench.models.cpu.dropout import dropout
from raybench.models.cpu.products import linear

State = tuple[Tensor, Tensor]  # h and c, each (B, H)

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

    def step(self, inputs: Tensor, state: State, context: Tensor | None = None) -> tuple[Tensor, State]:
        """One token, (B, inputs)."""
        cell, joined = self.cell, self._joined(inputs, context)
        if inputs.is_cuda:
            h, c = cell(joined, state)
        else:
            h, c = self._spelled_out(linear(joined, cell.weight_ih, cell.bias_ih), state)
        return h + inputs if self.residual else h, (h, c)

    def forward(self, inputs: Tensor, state: State, context: Tensor | None = None) -> Tensor:
        """Every token, (B, tokens, inputs), in one fused call."""
        outputs, _ = self._fused(self._joined(inputs, context), state, self.cell.weight_ih)
        return outputs + inputs if self.residual else outputs

    def read(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, State]:
        """As `forward` from a state of zeros, and gives each padded sentence's own last state too.

        Packed sequences would do that, but a CPU runs them step by step. Instead, one more input is 1 at padding,
        where it shuts the input gate and opens the forget gate. So c comes through the padding unchanged, and h is
        picked from the outputs.
        """
        units = self.cell.hidden_size
        zeros = inputs.new_zeros(len(inputs), units)
        outputs, c = self._fused(
            torch.cat([self._joined(inputs), ~mask[:, :, None]], dim=2),
            (zeros, zeros),
            torch.cat([self.cell.weight_ih, self.hold], dim=1),
        )
        h = outputs[torch.arange(len(outputs), device=mask.device), mask.sum(1) - 1]
        return outputs + inputs if self.residual else outputs, (h, c)

    def _joined(self, inputs: Tensor, context: Tensor | None = None) -> Tensor:
        joined = inputs if context is None else torch.cat([inputs, context], dim=-1)
        return dropout(joined, self.dropout) if self.training else joined

    def _spelled_out(self, from_inputs: Tensor, state: State) -> State:
        """torch's own cell has the slower products on a CPU, and changes slices in place, which XLA does badly."""
        gates = from_inputs + linear(state[0], self.cell.weight_hh, self.cell.bias_hh)
        let_in, keep, new, let_out = gates.chunk(4, dim=1)
        c = keep.sigmoid() * state[1] + let_in.sigmoid() * new.tanh()
        return let_out.sigmoid() * c.tanh(), c

    def _fused(self, inputs: Tensor, state: State, input_weight: Tensor) -> tuple[Tensor, Tensor]:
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


class Stack(nn.ModuleList):
    """Layers of which each reads the one below. It has `Layer`'s three methods, with a state for each layer."""

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Layer]: ...

    @classmethod
    def of(cls, inputs: int, units: int, depth: int, dropout: float, *, residual: bool) -> Self:
        """The first layer is never residual."""
        upper = (Layer(units, units, dropout, residual=residual) for _ in range(depth - 1))
        return cls([Layer(inputs, units, dropout), *upper])

    def step(self, inputs: Tensor, states: list[State], context: Tensor | None = None) -> tuple[Tensor, list[State]]:
        after = []
        for layer, state in zip(self, states, strict=True):
            inputs, state = layer.step(inputs, state, context)
            after.append(state)
        return inputs, after

    def forward(self, inputs: Tensor, states: list[State], context: Tensor | None = None) -> Tensor:
        for layer, state in zip(self, states, strict=True):
            inputs = layer(inputs, state, context)
        return inputs

    def read(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, list[State]]:
        states = []
        for layer in self:
            inputs, state = layer.read(inputs, mask)
            states.append(state)
        return inputs, states
