"""Where a training runs. `Accelerator` itself is the CPU, and other devices override what they do differently."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import joblib
import torch
from torch import Tensor
from torch.optim import Optimizer

from raybench.models.contract import Example, Ids, Output, Padded, Seq2Seq
from raybench.models.decoding import generate
from raybench.optimizers.build import build, step_at
from raybench.optimizers.registry import OptimizerInfo
from raybench.spec.base import Params
from raybench.spec.model import Generate
from raybench.spec.resources import Resources
from raybench.training.accelerators.process_group import ProcessGroup
from raybench.training.batches import micro_batches
from raybench.training.shapes import BatchShape


class Accelerator(ProcessGroup):
    usual_tokens = 4096  # the default of `resources.micro_batch_tokens`

    def __init__(
        self, device: torch.device, micro_batch_tokens: int | None = None, rank: int = 0, workers: int = 1
    ) -> None:
        super().__init__(rank, workers)
        self.device = device
        self.most_tokens = micro_batch_tokens or self.usual_tokens  # in one micro-batch, padding included
        self.on_progress: Callable[[], None] = lambda: None  # called after each micro-batch, trained or decoded

    @classmethod
    def count(cls) -> int:
        return int(joblib.cpu_count())  # unlike os.cpu_count, it minds affinity and container limits

    @classmethod
    def open(cls, resources: Resources, rank: int, workers: int) -> Self:
        resources.check_for_cpu()
        return cls(torch.device("cpu"), resources.micro_batch_tokens, rank, workers)

    def describe(self) -> str:
        return "CPU, fp32"

    def adopt(self, model: Seq2Seq) -> Seq2Seq:
        """Moves the model here. Weights that were tied stay tied."""
        return model.to(self.device)

    def expect(self, model: Seq2Seq, largest: BatchShape, most_tokens: int) -> None:
        """Comes before a batch is cut or decoded. No batch of the same work is larger, in any direction."""

    def cut(self, model: Seq2Seq, examples: Sequence[Example], most_tokens: int) -> list[list[Example]]:
        """Into micro-batches."""
        return micro_batches(examples, model.micro_batch_overhead, most_tokens)

    def pad(self, piece: Sequence[Example]) -> tuple[Padded, Padded]:
        """A micro-batch's sources and targets, on the device."""
        sources, targets = zip(*piece, strict=True)
        return Padded.of(sources, self.device), Padded.of(targets, self.device)

    def decoded_together(self, longest: int, settings: Generate, most_tokens: int) -> int:
        """How many sources of up to this length."""
        return max(1, most_tokens // (longest * settings.width))

    def decode(self, model: Seq2Seq, sources: Sequence[Ids], settings: Generate) -> list[Output]:
        return generate(model, Padded.of(sources, self.device), settings)

    def seed(self, seed: int) -> None:
        """Decides the step's dropout masks. `seed` has 64 bits."""
        torch.default_generator.manual_seed(seed)

    def training_precision(self, model: Seq2Seq) -> AbstractContextManager[object]:
        """Surrounds a training step's forward pass. Evaluation is always in 32 bits."""
        return nullcontext()

    def numbers(self, *values: float) -> Sequence[float | Tensor]:
        """For use in a step, where they may be others in the next step or the next trial."""
        return values

    def total(self, start: float = 0.0) -> Tensor:
        """One number on the device, to add losses to."""
        return torch.full((), start, dtype=torch.float64, device=self.device)

    def zero_gradients(self, model: Seq2Seq) -> None:
        model.zero_grad()

    def clip(self, parameters: Sequence[Tensor], limit: float | None) -> None:
        if limit:
            torch.nn.utils.clip_grad_norm_(parameters, limit)

    def optimizer(self, method: OptimizerInfo, hyperparameters: Params, model: Seq2Seq) -> Optimizer:
        return build(method, hyperparameters, model.trainable(), model.hidden_matrices())

    def update(self, optimizer: Optimizer, learning_rate_factor: float) -> None:
        """The optimizer's step, which ends a training step."""
        step_at(optimizer, learning_rate_factor)

    def end_piece(self, total: Tensor) -> None:
        """A micro-batch's loss has been added to `total`, and in training its gradients to the weights'."""

    def to_save(self, state: dict[str, Any]) -> dict[str, Any]:
        """With tensors that a checkpoint can be written from."""
        return state

    def may_be_faulted(self, error: BaseException) -> bool:
        """Whether the error may have left the device useless to this process, for other trials too."""
        return False

    def wait(self) -> None:
        """Returns when the device has done all that it was asked to."""

    def release(self) -> None:
        """Gives back the memory that is cached but unused."""
