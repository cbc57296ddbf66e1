"""An NVIDIA GPU. The host queues work and runs ahead, so nothing in a step may wait for a result."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Self

import torch

from raybench.errors import BadSpec
from raybench.models.contract import Example, Ids, Padded, Seq2Seq
from raybench.spec.resources import Resources
from raybench.training.batches import micro_batches
from raybench.training.devices.place import Place

_CONTEXT_BYTES = 2**30  # what a process holds on the card outside torch's allocator: CUDA's context and libraries
_OVERHEAD_TOKENS = 4096  # launching one more micro-batch's kernels takes as long as computing this much padding


class Cuda(Place):
    usual_tokens = 16384
    bf16 = False

    @classmethod
    def count(cls) -> int:
        return torch.cuda.device_count()

    @classmethod
    def open(cls, resources: Resources, rank: int, workers: int) -> Self:
        place = cls(torch.device("cuda", torch.cuda.current_device()), resources.micro_batch_tokens, rank, workers)
        card = torch.cuda.get_device_properties(place.device)
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        if resources.precision == "bf16" and not has_bf16:
            raise BadSpec("resources.precision", f"the {card.name} has no bf16 arithmetic. Use auto or fp32.")
        place.bf16 = has_bf16 and resources.precision != "fp32"
        # cuDNN's LSTM would round its products to TF32's 10 bits, even in evaluation.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        if resources.slots_per_gpu > 1:
            # torch keeps what it frees. Without a limit, the first trial's cache would starve the others.
            share = 1 / resources.slots_per_gpu
            torch.cuda.set_per_process_memory_fraction(max(share - _CONTEXT_BYTES / card.total_memory, share / 2))
        return place

    def describe(self) -> str:
        return f"{torch.cuda.get_device_name(self.device)}, {'bf16' if self.bf16 else 'fp32'}"

    def cut(self, model: Seq2Seq, examples: Sequence[Example], most_tokens: int) -> list[list[Example]]:
        return micro_batches(examples, max(model.micro_batch_overhead, _OVERHEAD_TOKENS), most_tokens)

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
        return torch.autocast("cuda", torch.bfloat16, enabled=self.bf16)

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def release(self) -> None:
        torch.cuda.empty_cache()
