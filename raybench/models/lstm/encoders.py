"""Encoders: from embedded sources to a memory, and the states that the decoder starts from."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

State = tuple[Tensor, Tensor]  # h and c, each (B, H)


class Encoding(NamedTuple):
    memory: Tensor  # (B, source tokens, width)
    states: list[State]  # one for each decoder layer


class Uni(nn.Module):
    """A stack of forward layers, with dropout on the input of each."""

    def __init__(self, units: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.width = units
        self.dropout = nn.Dropout(dropout)
        self.lstm = nn.LSTM(units, units, layers, batch_first=True, dropout=dropout if layers > 1 else 0)

    def forward(self, embedded: Tensor, mask: Tensor) -> Encoding:
        lengths = mask.sum(1).cpu()
        packed = pack_padded_sequence(self.dropout(embedded), lengths, batch_first=True, enforce_sorted=False)
        outputs, (h, c) = self.lstm(packed)
        memory, _ = pad_packed_sequence(outputs, batch_first=True, total_length=mask.shape[1])
        return Encoding(memory, list(zip(h, c, strict=True)))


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
        return Encoding(
            memory, [s for pair in zip(forwards.states, backwards.states, strict=True) for s in pair]
        )


def _reverse(vectors: Tensor, mask: Tensor) -> Tensor:
    """Reverses each sentence's real tokens, and leaves its padding on the right."""
    positions = torch.arange(mask.shape[1], device=mask.device)
    order = torch.where(mask, mask.sum(1, keepdim=True) - 1 - positions, positions)
    return vectors.gather(1, order[:, :, None].expand_as(vectors))


ENCODERS: dict[str, Callable[[int, int, float], Uni | Bi]] = {"uni": Uni, "bi": Bi}
