"""Decodes in fixed shapes. The model takes its steps on the device, and the search runs on the host as for a CPU."""

import torch
import torch_xla
from torch import Tensor
from torch.nn import functional

from raybench.models.contract import Stepper
from raybench.training.accelerators.xla.mesh import DeviceMesh


class FixedRows:
    """Lets the search drop and duplicate rows, while the device always computes the same number of them."""

    def __init__(self, model: Stepper, rows: int, used: int, mesh: DeviceMesh) -> None:
        self.start = model.start
        self.end = model.end
        self._model = model
        self._rows = rows
        self._mesh = mesh
        self._used = torch.arange(used)  # where on the device each of the search's rows is

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        all_tokens = tokens.new_full((self._rows,), self.start)
        all_tokens[self._used] = tokens
        logits, attention = self._model.step(self._mesh.shard_rows(all_tokens))
        if attention is None:
            return self._mesh.to_host(logits)[0][self._used], None
        logits, attention = self._mesh.to_host(logits, attention)
        return logits[self._used], attention[self._used]

    def keep(self, rows: Tensor) -> None:
        self._used = self._used[rows]
        if len(self._used.unique()) < len(rows):  # only a beam that branches makes the device move its rows
            self._model.keep(self._mesh.shard_rows(functional.pad(self._used, (0, self._rows - len(rows)))))
            torch_xla.sync()
            self._used = torch.arange(len(rows))
