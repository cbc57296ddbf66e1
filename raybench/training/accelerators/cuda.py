"""An NVIDIA GPU. The host queues work and runs ahead, so nothing in a step may wait for a result."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Self

import torch

from raybench.errors import BadSpec
from raybench.models.contract import Example, Ids, Padded, Seq2Seq
from raybench.spec.resources import Resources
from raybench.training.accelerators.base import Accelerator
from raybench.training.batches import micro_batches

_CONTEXT_BYTES = 2**30  # what a process holds on the card outside torch's allocator: CUDA's context and libraries
_TOKENS_PER_GIB = 1024  # of a trial's part of the card. T5-small then fills about a quarter of it
_MOST_TOKENS = 65536

log = logging.getLogger(__name__)


class Cuda(Accelerator):
    def __init__(self, resources: Resources, rank: int, workers: int) -> None:
        card = torch.cuda.get_device_properties(device := torch.device("cuda", torch.cuda.current_device()))
        share = 1 / resources.slots_per_gpu
        self.usual_tokens = min(_MOST_TOKENS, _TOKENS_PER_GIB * max(1, round(share * card.total_memory / 2**30)))
        super().__init__(device, resources.micro_batch_tokens, rank, workers)

        self._asked = resources.precision
        self._has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        if self._asked == "bf16" and not self._has_bf16:
            raise BadSpec("resources.precision", f"the {card.name} has no bf16 arithmetic. Use auto or fp32.")
        self._bf16 = self._has_bf16 and self._asked != "fp32"

        if share < 1:  # torch keeps what it frees. Without a limit, the first trial's cache would starve the others
            torch.cuda.set_per_process_memory_fraction(max(share - _CONTEXT_BYTES / card.total_memory, share / 2))
        # cuDNN's LSTM would round its products to TF32's 10 bits, even in evaluation.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        # cuDNN's attention draws up a plan for each new shape, which takes longer than several steps.
        torch.backends.cuda.enable_cudnn_sdp(False)
        # A layer joins its input weights anew at each call, so they can't be kept in one piece.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")

    @classmethod
    def count(cls) -> int:
        return torch.cuda.device_count()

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

    def cut(self, model: Seq2Seq, examples: Sequence[Example], most_tokens: int) -> list[list[Example]]:
        # While the host launches one more micro-batch, a card computes much padding, and a large card more.
        return micro_batches(examples, max(model.micro_batch_overhead, self.usual_tokens // 4), most_tokens)

    def pad(self, piece: Sequence[Example]) -> tuple[Padded, Padded]:
        sources, targets = zip(*piece, strict=True)
        return self._sent(sources), self._sent(targets)

    def _sent(self, rows: Sequence[Ids]) -> Padded:
        """Only a copy from pinned memory joins the queue. Any other waits for it to drain."""
        on_host = Padded.of(rows, torch.device("cpu"))
        return Padded(*(tensor.pin_memory().to(self.device, non_blocking=True) for tensor in on_host))

    def seed(self, seed: int) -> None:
        super().seed(seed)  # some models draw on the host which layers to drop
        torch.cuda.manual_seed(seed)

    def training_precision(self, model: Seq2Seq) -> AbstractContextManager[object]:
        """Weights, gradients, the optimizer's state and the loss stay in 32 bits. Never fp16: T5 overflows in it."""
        return torch.autocast("cuda", torch.bfloat16, enabled=self._bf16)

    def may_be_faulted(self, error: BaseException) -> bool:
        return isinstance(error, torch.AcceleratorError)

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def release(self) -> None:
        torch.cuda.empty_cache()
