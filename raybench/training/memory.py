"""Recovers from running out of a device's memory, by smaller micro-batches and gradient checkpointing."""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from raybench.errors import BadSpec
from raybench.models.contract import MicroBatch, Seq2Seq
from raybench.training import footprint
from raybench.training.accelerators import Accelerator
from raybench.training.checkpoints import flatten
from raybench.training.shapes import BatchShape

T = TypeVar("T")

# A step's peak is above the activations that it saves, by its temporary tensors and what the allocator holds on to.
PEAK_PER_SAVED_BYTE = 1.5

_LEAST_SHARE_BESIDE_GRAPHS = 1 / 8  # of its tokens, to which evaluation or decoding shrinks before the graphs go

log = logging.getLogger(__name__)


class MicroBatchLimit:
    """The most tokens that a micro-batch may have in training, evaluation or decoding. It only ever shrinks."""

    def __init__(self, accelerator: Accelerator, activity: str) -> None:
        self.tokens = accelerator.micro_batch_tokens
        self._accelerator = accelerator
        self._activity = activity  # names it in messages, as in "training"
        self._rows = self._width = 0

    def record_shape(self, *sides: Sequence[Sequence[int]], copies: int = 1) -> None:
        """Records the size of the next micro-batch, in case it doesn't fit. Beam search holds `copies` of each row."""
        self._rows = len(sides[0])
        self._width = copies * sum(max(map(len, side)) for side in sides)

    def record_fixed_shape(self, shape: BatchShape, examples: int) -> None:
        """Records a micro-batch of a fixed shape, which can shrink until it has one row of one example."""
        rows = shape.rows // self._accelerator.chips
        self._rows = max(rows, examples)
        self._width = rows * (shape.source + shape.target) // self._rows

    def run(self, attempt: Callable[[], T]) -> T:
        """Returns what `attempt` returns. Each time that runs out of memory, it halves the limit and tries again.

        `attempt` must start afresh each time, and make no collective call: other workers may not repeat theirs.
        """
        while True:
            try:
                return attempt()
            except torch.OutOfMemoryError:
                pass  # the traceback holds the attempt's tensors until this block ends
            had_graphs = self._graphs_go_first() and self._accelerator.release_graphs()
            gc.collect()
            self._accelerator.empty_cache()
            if not had_graphs:
                self._need_less()

    def _graphs_go_first(self) -> bool:
        """A large vocabulary's logits overflow a card with or without graphs, and smaller batches cost little."""
        return self._rows <= 1 or self.tokens <= _LEAST_SHARE_BESIDE_GRAPHS * self._accelerator.micro_batch_tokens

    def _need_less(self) -> None:
        if self._rows <= 1:
            raise out_of_memory_error(self._accelerator, f"{self._activity} on one example of {self._width:,} tokens")
        self.tokens = max(1, min(self.tokens, self._rows * self._width) // 2)
        log.warning("Out of memory in %s. Micro-batches now have at most %d tokens.", self._activity, self.tokens)


class TrainingLimit(MicroBatchLimit):
    """The limit of one training, which can also turn on gradient checkpointing.

    A GPU does that last, since it is slower than small micro-batches. A CPU does it first, since it changes no result
    but a causal model's rounding and dropout masks.
    """

    def __init__(self, accelerator: Accelerator, model: Seq2Seq, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(accelerator, "training")
        self._model = model
        self._optimizer = optimizer
        self._is_on_cpu = accelerator.device.type == "cpu"
        self._has_tried_checkpointing = False
        self._memory = footprint.machine_memory()
        size = footprint.ModelSize.of(model)._replace(merged=0)  # no model is saved during a step
        self._taken = footprint.LIBRARY_BYTES + footprint.Footprint(size).on_host(on_cpu=True)
        self._state_bytes = 0
        self._last_count: tuple[BatchShape, float] | None = None  # with the bytes saved if all its tokens were real
        model.set_gradient_checkpointing(False)

    def _graphs_go_first(self) -> bool:
        return True  # smaller micro-batches would have other dropout masks

    def _need_less(self) -> None:
        if self._has_tried_checkpointing or not (self._is_on_cpu or self._rows <= 1):
            super()._need_less()
            return
        self._has_tried_checkpointing = True
        if self._model.set_gradient_checkpointing(True):
            log.warning("Memory is short, so training goes on with gradient checkpointing, which is slower.")
        elif not (self._is_on_cpu and self._accelerator.processes_on_host > 1):  # then it may yet fit the whole machine
            super()._need_less()

    @contextmanager
    def guarding(self, micro_batch: MicroBatch) -> Iterator[None]:
        """Makes a forward pass on a CPU raise as a GPU's does, where the system would kill the process.

        It counts the tensors that are saved for the backward pass, unless an earlier count shows that they fit.
        """
        source, target = micro_batch.source, micro_batch.target
        shape = BatchShape(len(source.ids), source.ids.shape[1], target.ids.shape[1])
        if not self._is_on_cpu or self._most_saved_for(shape) <= self._room_for_activations():
            yield
            return
        room = self._room_for_activations()
        saved = 0
        counted = {weight.untyped_storage().data_ptr() for weight in self._model.parameters()}

        def count(tensor: Tensor) -> Tensor:
            nonlocal saved
            if tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() not in counted:
                counted.add(tensor.untyped_storage().data_ptr())
                saved += tensor.untyped_storage().nbytes()
                if saved > room:
                    raise torch.OutOfMemoryError
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            yield
        real_share = torch.cat([source.mask, target.mask], dim=1).float().mean().item()
        self._last_count = shape, saved / real_share

    def _most_saved_for(self, shape: BatchShape) -> float:
        """Returns an upper bound in bytes. Attention grows with the square of the length."""
        if self._last_count is None:
            return math.inf
        known, saved = self._last_count
        longer = max(shape.source / known.source, shape.target / known.target)
        return saved * shape.rows / known.rows * max(longer, longer**2)

    def _room_for_activations(self) -> float:
        """Returns bytes. Micro-batches go by the whole machine, so that no result depends on the number of slots."""
        if not self._state_bytes and self._optimizer.state:  # it comes with the first step
            _, tensors = flatten(list(self._optimizer.state.values()))
            self._state_bytes = sum(tensor.nbytes for tensor in tensors.values())
        sharing = 1 if self._has_tried_checkpointing else self._accelerator.processes_on_host
        return (self._memory / sharing - self._taken - self._state_bytes) / PEAK_PER_SAVED_BYTE


def out_of_memory_error(accelerator: Accelerator, what: str) -> BadSpec:
    """Returns the error for work that no smaller micro-batch would make fit."""
    others = " or resources.slots_per_gpu, or use a smaller model or a larger card"
    if accelerator.device.type == "cpu":
        others = " or the model's size, or use a machine with more memory"
    return BadSpec(
        "model",
        f"{what} needs more memory than a trial has ({accelerator.describe()}). Lower model.max_source_tokens, "
        f"model.max_target_tokens{others}.",
    )
