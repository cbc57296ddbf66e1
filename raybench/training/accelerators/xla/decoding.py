"""Decoding in fixed shapes. The model takes its steps on the device, and the search runs on the host as for a CPU."""

import torch
import torch_xla
from torch import Tensor
from torch.nn import functional

from raybench.models.contract import Stepper
from raybench.training.accelerators.xla.chips import Chips


class FixedRows:
    """A stepper whose rows come and go, over one that always has the same number. Those not in use idle along."""

    def __init__(self, model: Stepper, rows: int, used: int, chips: Chips) -> None:
        self.start, self.end = model.start, model.end
        self._model, self._rows, self._chips = model, rows, chips
        self._used = torch.arange(used)  # where on the device each of the search's rows is

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        every = tokens.new_full((self._rows,), self.start)
        every[self._used] = tokens
        logits, attention = self._model.step(self._chips.send(every))
        if attention is None:
            return self._chips.fetch(logits)[0][self._used], None
        logits, attention = self._chips.fetch(logits, attention)
        return logits[self._used], attention[self._used]

    def keep(self, rows: Tensor) -> None:
        self._used = self._used[rows]
        if len(self._used.unique()) < len(rows):  # only a beam that branches makes the device move its rows
            self._model.keep(self._chips.send(functional.pad(self._used, (0, self._rows - len(rows)))))
            torch_xla.sync()
            self._used = torch.arange(len(rows))
