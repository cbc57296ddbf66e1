"""Encoders: from embedded sources to a memory, and the states that the decoder starts from."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from raybench.models.lstm.layers import Layer, LstmState, Stack
from raybench.spec.model import Lstm


class Encoding(NamedTuple):
    memory: Tensor  # (B, source tokens, width), meaningless at padding
    states: list[LstmState]  # one for each decoder layer


class Uni(nn.Module):
    """A stack of forward layers."""

    def __init__(self, spec: Lstm) -> None:
        super().__init__()
        self.width = spec.units
        self.layers = Stack.of(spec.units, spec.units, spec.layers, spec.dropout, residual=spec.residual)

    def forward(self, embedded: Tensor, mask: Tensor) -> Encoding:
        return Encoding(*self.layers.read(embedded, mask))


class Bi(nn.Module):
    """A separate stack for each direction, joined only at the top. (`nn.LSTM` would join them at every layer.)"""

    def __init__(self, spec: Lstm) -> None:
        super().__init__()
        self.width = 2 * spec.units
        self.forwards, self.backwards = (
            Stack.of(spec.units, spec.units, spec.layers // 2, spec.dropout, residual=spec.residual) for _ in range(2)
        )

    def forward(self, embedded: Tensor, mask: Tensor) -> Encoding:
        forwards, forward_states = self.forwards.read(embedded, mask)
        backwards, backward_states = self.backwards.read(reverse(embedded, mask), mask)
        states = [state for pair in zip(forward_states, backward_states, strict=True) for state in pair]
        return Encoding(torch.cat([forwards, reverse(backwards, mask)], dim=2), states)


class GnmtEncoder(nn.Module):
    """One bidirectional layer, then forward ones, of which all but the first are residual (Wu et al. 2016)."""

    def __init__(self, spec: Lstm) -> None:
        super().__init__()
        self.width = spec.units
        self.forwards, self.backwards = (Layer(spec.units, spec.units, spec.dropout) for _ in range(2))
        self.upper = Stack.of(2 * spec.units, spec.units, spec.layers - 1, spec.dropout, residual=True)

    def forward(self, embedded: Tensor, mask: Tensor) -> Encoding:
        forwards, _ = self.forwards.read(embedded, mask)
        backwards, backward_state = self.backwards.read(reverse(embedded, mask), mask)
        memory, states = self.upper.read(torch.cat([forwards, reverse(backwards, mask)], dim=2), mask)
        return Encoding(memory, [backward_state, *states])


def reverse(vectors: Tensor, mask: Tensor) -> Tensor:
    """Reverses each sentence's real tokens, and leaves its padding on the right."""
    positions = torch.arange(mask.shape[1], device=mask.device)
    order = torch.where(mask, mask.sum(1, keepdim=True) - 1 - positions, positions)
    return vectors.gather(1, order[:, :, None].expand_as(vectors))


ENCODERS: dict[str, type[Uni | Bi | GnmtEncoder]] = {"uni": Uni, "bi": Bi, "gnmt": GnmtEncoder}
