"""LSTM layers, which take one step or a whole sentence."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from raybench.fast_paths import require_close, self_check, with_gradients
from raybench.models.cpu.dropout import dropout
from raybench.models.cpu.linear import linear, recurrence
from raybench.models.cpu.matmul import uses_onednn

LstmState = tuple[Tensor, Tensor]  # h and c, each (B, H)

_SATURATED = 1e4  # its sigmoid is exactly 1


class Layer(nn.Module):
    """One LSTM layer, with dropout on its input. A residual one adds its input, less any context, to its output."""

    def __init__(self, inputs: int, units: int, dropout: float, *, residual: bool = False) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(inputs, units)
        self.dropout = dropout
        self.residual = residual
        self.padding_weight: Tensor  # see `_encode_through_padding`
        padding_weight = torch.tensor([-_SATURATED, _SATURATED, 0, 0]).repeat_interleave(units)
        self.register_buffer("padding_weight", padding_weight[:, None], persistent=False)

    def step(self, inputs: Tensor, state: LstmState, context: Tensor | None = None) -> tuple[Tensor, LstmState]:
        """Reads one token, (B, inputs), and returns the output, (B, H), and the new state."""
        cell = self.cell
        joined = self._joined(inputs, context)
        if inputs.is_cuda:
            h, c = cell(joined, state)
        else:
            h, c = self._cell_step(linear(joined, cell.weight_ih, cell.bias_ih), state)
        return h + inputs if self.residual else h, (h, c)

    def forward(self, inputs: Tensor, state: LstmState, context: Tensor | None = None) -> Tensor:
        """Reads every token, (B, tokens, inputs), and returns the outputs, (B, tokens, H)."""
        outputs, _ = self._all_steps(self._joined(inputs, context), state, self.cell.weight_ih)
        return outputs + inputs if self.residual else outputs

    def encode(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, LstmState]:
        """Runs `forward` from a zero state, and also returns each sentence's state at its last real token."""
        run = self._encode_real_tokens if uses_onednn(inputs, self.cell.weight_hh) else self._encode_through_padding
        outputs, c = run(self._joined(inputs), mask, inputs.new_zeros(len(inputs), self.cell.hidden_size))
        return outputs + inputs if self.residual else outputs, (_last(outputs, mask), c)

    def _encode_through_padding(self, inputs: Tensor, mask: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the outputs and the last c, from one fused call.

        An extra input is 1 at padding, where it shuts the input gate and opens the forget gate. So c passes unchanged.
        """
        weight = torch.cat([self.cell.weight_ih, self.padding_weight], dim=1)
        return self._all_steps(torch.cat([inputs, ~mask[:, :, None]], dim=2), (zeros, zeros), weight)

    @recurrence()
    def _encode_real_tokens(self, inputs: Tensor, mask: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the same, step by step and without padding. That is faster where the matmuls are large."""
        # Tokens are taken in time-major order, with the longest sentences first. So finished ones drop off the end.
        order = mask.sum(1).argsort(descending=True, stable=True)
        positions = torch.arange(mask.numel()).view_as(mask)[order].T[mask[order].T]
        tokens = inputs.flatten(0, 1).index_select(0, positions)
        batch_sizes = mask.sum(0)[mask.any(0)].tolist()

        h = c = zeros
        all_h, all_c = [], []
        for step in linear(tokens, self.cell.weight_ih, self.cell.bias_ih).split(batch_sizes):
            h, c = self._cell_step(step, (h[: len(step)], c[: len(step)]))
            all_h.append(h)
            all_c.append(c)

        def padded(steps: list[Tensor]) -> Tensor:
            return zeros.repeat(mask.shape[1], 1).index_copy_(0, positions, torch.cat(steps)).view(*mask.shape, -1)

        return padded(all_h), _last(padded(all_c), mask)

    def _joined(self, inputs: Tensor, context: Tensor | None = None) -> Tensor:
        joined = inputs if context is None else torch.cat([inputs, context], dim=-1)
        return dropout(joined, self.dropout) if self.training else joined

    def _cell_step(self, from_inputs: Tensor, state: LstmState) -> LstmState:
        """Takes one step, given the input's part of the gates, (B, 4H).

        torch's own cell has slower matmuls on a CPU, and changes slices in place, which XLA handles badly.
        """
        gates = from_inputs + linear(state[0], self.cell.weight_hh, self.cell.bias_hh)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
        c = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * c.tanh(), c

    def _all_steps(self, inputs: Tensor, state: LstmState, input_weight: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the outputs, (B, tokens, H), and the last c, (B, H)."""
        if inputs.device.type != "xla" and fused_lstm_works():
            return self._fused(inputs, state, input_weight)
        return self._unrolled(inputs, state, input_weight)

    def _unrolled(self, inputs: Tensor, state: LstmState, input_weight: Tensor) -> tuple[Tensor, Tensor]:
        steps = []
        for from_inputs in linear(inputs, input_weight, self.cell.bias_ih).unbind(1):
            state = self._cell_step(from_inputs, state)
            steps.append(state[0])
        return torch.stack(steps, dim=1), state[1]

    def _fused(self, inputs: Tensor, state: LstmState, input_weight: Tensor) -> tuple[Tensor, Tensor]:
        """Calls the undocumented function behind `nn.LSTM`, which takes its weights as arguments."""
        cell = self.cell
        outputs, _, c = torch.lstm(
            inputs,
            (state[0][None], state[1][None]),
            [input_weight, cell.weight_hh, cell.bias_ih, cell.bias_hh],
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=self.training or torch.is_grad_enabled(),  # without it, cuDNN has no backward pass
            bidirectional=False,
            batch_first=True,
        )
        return outputs, c[0]


@self_check("the fused LSTM")
def fused_lstm_works() -> None:
    layer = Layer(3, 4, dropout=0)
    inputs = torch.randn(2, 3, 3, requires_grad=True)
    state = torch.randn(2, 4), torch.randn(2, 4)
    results = []
    for run in (layer._fused, layer._unrolled):
        outputs, c = run(inputs, state, layer.cell.weight_ih)
        results.append([c.detach(), *with_gradients(outputs, [inputs, *layer.parameters()])])
    require_close(*results)


def _last(vectors: Tensor, mask: Tensor) -> Tensor:
    """Returns each sentence's vector at its last real token, (B, width), from (B, tokens, width)."""
    last = mask.sum(1) - 1
    return vectors.gather(1, last[:, None, None].expand(-1, 1, vectors.shape[2]))[:, 0]


class Stack(nn.ModuleList):
    """Layers of which each reads the one below. It has `Layer`'s three methods, with a state for each layer."""

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Layer]: ...

    @classmethod
    def of(cls, inputs: int, units: int, depth: int, dropout: float, *, residual: bool) -> Self:
        """Builds `depth` layers. The first is never residual."""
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

    def encode(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, list[LstmState]]:
        states = []
        for layer in self:
            inputs, state = layer.encode(inputs, mask)
            states.append(state)
        return inputs, states
