"""Trains on an NVIDIA GPU. The host queues work and runs ahead, so nothing in a step may wait for a result."""

import logging
import math
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Self

import torch
from torch import Tensor

from raybench import fast_paths
from raybench.errors import BadSpec
from raybench.models.contract import Example, Ids, Output, Padded, Seq2Seq
from raybench.spec.model import Generate
from raybench.spec.resources import Resources
from raybench.training.accelerators.card import Card
from raybench.training.accelerators.cuda_graphs import CudaRecorder
from raybench.training.accelerators.device_decoder import DeviceDecoder
from raybench.training.accelerators.replaying import Replaying
from raybench.training.batches import micro_batches

_TOKENS_PER_GIB = 1024  # of a trial's part of the card. T5-small then fills about a quarter of it
_MAX_TOKENS = 65536
_HOST = torch.device("cpu")

log = logging.getLogger(__name__)


class Cuda(Replaying):
    """The current CUDA device, or a slot's equal part of it."""

    def __init__(self, resources: Resources, rank: int, workers: int) -> None:
        device = torch.device("cuda", torch.cuda.current_device())
        card = torch.cuda.get_device_properties(device)
        parts = 1 if resources.slots_per_gpu == "auto" else resources.slots_per_gpu  # no result depends on auto
        gibibytes = max(1, round(card.total_memory / parts / 2**30))
        self.default_micro_batch_tokens = min(_MAX_TOKENS, _TOKENS_PER_GIB * gibibytes)
        super().__init__(device, CudaRecorder(device), resources.micro_batch_tokens, rank, workers)
        self._decoder = DeviceDecoder(self.placement)

        self._asked = resources.precision
        self._has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        if self._asked == "bf16" and not self._has_bf16:
            raise BadSpec("resources.precision", f"the {card.name} has no bf16 arithmetic. Use auto or fp32.")
        self._bf16 = self._has_bf16 and self._asked != "fp32"

        if parts > 1:
            Card().keep_to_part(parts)
        # cuDNN's LSTM would round its matmuls to TF32's 10 bits, even in evaluation.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        # cuDNN's attention draws up a plan for each new shape, which takes longer than several steps.
        torch.backends.cuda.enable_cudnn_sdp(False)
        # An LSTM layer concatenates its input weights at each call, so they can't stay in one contiguous buffer.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")

    @classmethod
    def count(cls) -> int:
        return torch.cuda.device_count()

    @classmethod
    def largest_memory(cls) -> float:
        """Returns the bytes of the machine's largest card."""
        cards = map(torch.cuda.get_device_properties, range(cls.count()))
        return max((card.total_memory for card in cards), default=math.inf)

    @classmethod
    def open(cls, resources: Resources, rank: int, workers: int) -> Self:
        return cls(resources, rank, workers)

    def describe(self) -> str:
        return f"{torch.cuda.get_device_name(self.device)}, {'bf16' if self._bf16 else 'fp32'}"

    def adopt(self, model: Seq2Seq) -> Seq2Seq:
        if not model.trains_in_bf16 and self._asked == "bf16":
            log.warning("resources.precision is bf16, but on a GPU this model always trains in fp32.")
        self._bf16 = self._has_bf16 and self._asked != "fp32" and model.trains_in_bf16
        return super().adopt(model)

    @property
    def tolerance(self) -> fast_paths.Tolerance:
        return fast_paths.BF16 if self._bf16 else fast_paths.FP32

    def split_batch(self, model: Seq2Seq, examples: Sequence[Example], max_tokens: int) -> list[list[Example]]:
        # Launching one more micro-batch takes as long as computing much padding, and the larger the card, the more.
        overhead = max(model.micro_batch_overhead, self.default_micro_batch_tokens // 4)
        return micro_batches(examples, overhead, max_tokens)

    def pad(self, micro_batch: Sequence[Example]) -> tuple[Padded, Padded]:
        sources, targets = zip(*micro_batch, strict=True)
        source, target = (Padded(*map(self.to_device, Padded.of(side, _HOST))) for side in (sources, targets))
        return source, target

    def to_device(self, rows: Tensor) -> Tensor:
        """Copies from pinned memory. Any other copy would wait for the GPU's queue to drain."""
        return rows.pin_memory().to(self.device, non_blocking=True)

    def decoding_batch_size(self, longest: int, settings: Generate, max_tokens: int) -> int:
        # The cache has room for the longest output from the start. A token in it takes far less than one in training.
        return super().decoding_batch_size(max(longest, (settings.max_new_tokens or 0) // 4), settings, max_tokens)

    def decode(self, model: Seq2Seq, sources: Sequence[Ids], settings: Generate) -> list[Output]:
        return self._decoder.decode(model, sources, settings)

    def manual_seed(self, seed: int) -> None:
        super().manual_seed(seed)  # some models draw on the host which layers to drop
        torch.cuda.manual_seed(seed)

    def training_precision(self, model: Seq2Seq) -> AbstractContextManager[object]:
        """Autocasts to bf16 if that is in use, and never to fp16, in which T5 overflows.

        Weights, gradients, the optimizer's state and the loss stay in fp32.
        """
        return torch.autocast("cuda", torch.bfloat16, enabled=self._bf16)

    def may_be_faulted(self, error: BaseException) -> bool:
        return isinstance(error, torch.AcceleratorError)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()
