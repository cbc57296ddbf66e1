"""Computes the token embeddings that BERTScore compares, on a slot's own device, and keeps those of references."""

import logging
from collections import OrderedDict
from collections.abc import Collection, Hashable
from typing import Any

import torch
from bert_score.utils import sent_encode
from torch import Tensor

from raybench.fast_paths import FastPath, Tolerance
from raybench.placement import Placement

ON_DEVICE = "BERTScore on the accelerator"

_BATCH_TOKENS = 4096  # on each chip, with padding
_MIN_WIDTH = 32  # tokens, on a device that compiles
_TOLERANCE = Tolerance(1e-3, 0)  # of one text's embeddings. There are no gradients

log = logging.getLogger(__name__)


class Embedder:
    """Embeds texts with the network of a BERTScorer, which itself stays on the host."""

    def __init__(self, scorer: Any) -> None:
        self._network = scorer._model
        self.tokenizer = scorer._tokenizer
        self._path = FastPath(ON_DEVICE)
        self._weights: dict[str, Tensor] = {}  # the copy on the device
        self._batch_tokens = _BATCH_TOKENS
        self._lacks_memory = False
        self._has_warned = False

    def encode(self, text: str) -> list[int]:
        return list(sent_encode(self.tokenizer, text))

    def leave_device(self) -> None:
        """Frees the device's memory, which the trials need."""
        self._weights = {}
        self._batch_tokens = _BATCH_TOKENS
        self._lacks_memory = False
        torch.cuda.empty_cache()

    @torch.no_grad()
    def embed(self, rows: list[list[int]], placement: Placement) -> list[Tensor]:
        """Returns each row's embeddings on the host, as (tokens, width)."""
        while rows and self._may_use(placement):
            try:
                return self._checked_on_device(rows, placement)
            except torch.OutOfMemoryError:
                self._need_less(max(map(len, rows)))
            except Exception as error:
                self._path.fail(error)
        return self._on_host(rows)

    def _may_use(self, placement: Placement) -> bool:
        is_accelerator = placement.compiles or placement.device.type != "cpu"
        return is_accelerator and not self._lacks_memory and (self._path.is_on or self._path.needs_check)

    def _need_less(self, longest: int) -> None:
        self._lacks_memory = not self._weights or self._batch_tokens <= longest
        self._batch_tokens //= 2
        if self._lacks_memory and not self._has_warned:
            self._has_warned = True
            log.warning(
                "BERTScore's model doesn't fit into a trial's part of the GPU, so it runs on the CPU, which is slower. "
                "Lower resources.slots_per_gpu, or give the metric a smaller `model`."
            )

    def _on_host(self, rows: list[list[int]]) -> list[Tensor]:
        """Embeds each text alone, so that its rounding depends on no other. A CPU's results must be reproducible."""
        tensors = (torch.tensor([row]) for row in rows)
        return [self._network(ids, attention_mask=torch.ones_like(ids))[0][0] for ids in tensors]

    def _checked_on_device(self, rows: list[list[int]], placement: Placement) -> list[Tensor]:
        with placement.exact_matmuls():
            embeddings = self._on_device(rows, placement)
        if self._path.needs_check:
            shortest = min(range(len(rows)), key=lambda index: len(rows[index]))  # it has the most padding
            row = rows[shortest]
            if not self._path.check(lambda: [embeddings[shortest]], lambda: self._on_host([row]), _TOLERANCE):
                return self._on_host(rows)
        return embeddings

    def _on_device(self, rows: list[list[int]], placement: Placement) -> list[Tensor]:
        if not self._weights:
            named = [*self._network.named_parameters(), *self._network.named_buffers()]
            self._weights = {name: placement.replicate(weight.detach()) for name, weight in named}
        embeddings = {}
        waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        while waiting:
            width = len(rows[waiting[0]])
            if placement.compiles:
                width = min(max(_MIN_WIDTH, 1 << (width - 1).bit_length()), self.tokenizer.model_max_length)
            size = max(1, self._batch_tokens // width) * placement.count
            batch, waiting = waiting[:size], waiting[size:]
            filler = [batch[0]] * (size - len(batch)) if placement.compiles else []
            hidden = self._run([rows[index] for index in batch + filler], width, placement)
            for row, index in enumerate(batch):
                embeddings[index] = hidden[row, : len(rows[index])].clone()  # a view would hold on to the whole batch
        return [embeddings[index] for index in range(len(rows))]

    def _run(self, rows: list[list[int]], width: int, placement: Placement) -> Tensor:
        """Returns (rows, width, the network's width), on the host."""
        pad = self.tokenizer.pad_token_id or 0
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows])
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows])
        inputs = {"input_ids": placement.shard_rows(ids), "attention_mask": placement.shard_rows(mask)}
        hidden = torch.func.functional_call(self._network, self._weights, kwargs=inputs)[0]
        return placement.to_host(hidden)[0]


class EmbeddingCache:
    """Keeps embeddings up to a number of bytes. Those that were wanted longest ago go first."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.bytes = 0
        self._kept: OrderedDict[Hashable, Tensor] = OrderedDict()

    def get(self, key: Hashable) -> Tensor | None:
        """Returns the embeddings if they are kept, and marks them as wanted."""
        if key in self._kept:
            self._kept.move_to_end(key)
        return self._kept.get(key)

    def add(self, key: Hashable, embeddings: Tensor, wanted: Collection[Hashable]) -> None:
        """Keeps the embeddings, unless that would push out some of the `wanted`.

        A split that is too large then keeps its first part. It would otherwise lose each text just before its next use.
        """
        while self.bytes + embeddings.nbytes > self.most_bytes:
            oldest = next(iter(self._kept), None)
            if oldest is None or oldest in wanted:
                return
            self.bytes -= self._kept.pop(oldest).nbytes
        self._kept[key] = embeddings
        self.bytes += embeddings.nbytes
