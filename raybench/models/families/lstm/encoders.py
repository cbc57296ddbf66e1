"""The encoders, which turn embedded sources into the attention's memory and the decoder's first states."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from raybench.models.families.lstm.config import LstmConfig
from raybench.models.families.lstm.layers import Layer, LstmState, Stack


class Encoding(NamedTuple):
    """What an encoder returns."""

    memory: Tensor  # (B, source tokens, width), meaningless at padding
    states: list[LstmState]  # one for each decoder layer


class UniEncoder(nn.Module):
    """A stack of forward layers."""

    def __init__(self, config: LstmConfig) -> None:
        super().__init__()
        self.width = config.units
        self.layers = Stack.of(config.units, config.units, config.layers, config.dropout, residual=config.residual)

    def forward(self, embedded: Tensor, mask: Tensor) -> Encoding:
        return Encoding(*self.layers.encode(embedded, mask))


class BiEncoder(nn.Module):
    """A separate stack for each direction, joined only at the top. (`nn.LSTM` would join them at every layer.)"""

    def __init__(self, config: LstmConfig) -> None:
        super().__init__()
        self.width = 2 * config.units
        depth = config.layers // 2
        self.forwards = Stack.of(config.units, config.units, depth, config.dropout, residual=config.residual)
        self.backwards = Stack.of(config.units, config.units, depth, config.dropout, residual=config.residual)

    def forward(self, embedded: Tensor, mask: Tensor) -> Encoding:
        forwards, forward_states = self.forwards.encode(embedded, mask)
        backwards, backward_states = self.backwards.encode(reverse(embedded, mask), mask)
        states = [state for pair in zip(forward_states, backward_states, strict=True) for state in pair]
        return Encoding(torch.cat([forwards, reverse(backwards, mask)], dim=2), states)


class GnmtEncoder(nn.Module):
    """One bidirectional layer, then forward ones, of which all but the first are residual (Wu et al. 2016)."""

    def __init__(self, config: LstmConfig) -> None:
        super().__init__()
        self.width = config.units
        self.forwards = Layer(config.units, config.units, config.dropout)
        self.backwards = Layer(config.units, config.units, config.dropout)
        self.upper = Stack.of(2 * config.units, config.units, config.layers - 1, config.dropout, residual=True)

    def forward(self, embedded: Tensor, mask: Tensor) -> Encoding:
        forwards, _ = self.forwards.encode(embedded, mask)
        backwards, backward_state = self.backwards.encode(reverse(embedded, mask), mask)
        memory, states = self.upper.encode(torch.cat([forwards, reverse(backwards, mask)], dim=2), mask)
        return Encoding(memory, [backward_state, *states])


def reverse(vectors: Tensor, mask: Tensor) -> Tensor:
    """Reverses each sentence's real tokens, and leaves its padding on the right."""
    positions = torch.arange(mask.shape[1], device=mask.device)
    order = torch.where(mask, mask.sum(1, keepdim=True) - 1 - positions, positions)
    return vectors.gather(1, order[:, :, None].expand_as(vectors))


ENCODERS: dict[str, type[UniEncoder | BiEncoder | GnmtEncoder]] = {
    "uni": UniEncoder,
    "bi": BiEncoder,
    "gnmt": GnmtEncoder,
}
