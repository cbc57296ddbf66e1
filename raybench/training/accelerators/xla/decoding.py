"""The plain way to decode on XLA: the model steps on the device in fixed shapes, and the search runs on the host."""

import torch
from torch import Tensor
from torch.nn import functional

from raybench.models.contract import Padded, Seq2Seq, Stepper
from raybench.placement import Placement
from raybench.spec.model import Generate
from raybench.training.accelerators.device_decoder import DeviceDecoder


class XlaDecoder(DeviceDecoder):
    """Its plain search shares the model's programs with the fast one, so the self-check compiles next to nothing."""

    def plain_stepper(self, model: Seq2Seq, source: Padded, count: int, settings: Generate) -> tuple[Stepper, Padded]:
        stepper = model.stepper(Padded(*map(self._placement.shard_rows, source)), settings)
        rows = FixedRows(stepper, len(source.ids), count, settings.width, self._placement)
        return rows, Padded(source.ids[:count], source.mask[:count])


class FixedRows:
    """Lets the search drop and duplicate rows, while the device always computes the same number of them."""

    def __init__(self, model: Stepper, sentences: int, used: int, width: int, mesh: Placement) -> None:
        """The model starts with a row for each of the `sentences`, and has `width` for each once a beam branches."""
        self.start = model.start
        self.end = model.end
        self._model = model
        self._rows = sentences
        self._rows_with_beams = sentences * width
        self._mesh = mesh
        self._used = torch.arange(used)  # where on the device each of the search's rows is

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        all_tokens = tokens.new_full((self._rows,), self.start)
        all_tokens[self._used] = tokens
        logits, attention = self._model.step(self._mesh.shard_rows(all_tokens))
        self._mesh.end_program()
        if attention is None:
            return self._mesh.to_host(logits)[0][self._used], None
        logits, attention = self._mesh.to_host(logits, attention)
        return logits[self._used], attention[self._used]

    def keep(self, rows: Tensor) -> None:
        self._used = self._used[rows]
        if len(self._used.unique()) < len(rows):  # only a beam that branches makes the device move its rows
            self._rows = self._rows_with_beams
            self._model.keep(self._mesh.shard_rows(functional.pad(self._used, (0, self._rows - len(rows)))))
            self._mesh.end_program()
            self._used = torch.arange(len(rows))
