"""The interface between the training loop and a device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import joblib
import torch
from torch import Tensor
from torch.optim import Optimizer

from raybench import fast_paths
from raybench.models.contract import Example, Ids, MicroBatch, Output, Padded, Seq2Seq
from raybench.models.decoding import generate
from raybench.optimizers.build import build, step_at
from raybench.optimizers.registry import OptimizerInfo
from raybench.params import Params
from raybench.placement import Placement
from raybench.spec.model import Generate
from raybench.spec.resources import Resources
from raybench.training.accelerators.process_group import ProcessGroup
from raybench.training.batches import micro_batches
from raybench.training.shapes import BatchShape


class Accelerator(ProcessGroup):
    """One worker's device. This class itself is the CPU, and other devices override what they do differently."""

    default_micro_batch_tokens = 4096  # the default of `resources.micro_batch_tokens`
    fixed_shapes = False  # if so, micro-batches come in a few shapes, and are packed where the model allows
    pads_evaluation_to_longest = False  # if so, only training takes the fixed shapes
    chips = 1  # that share a micro-batch's rows

    def __init__(
        self, device: torch.device, micro_batch_tokens: int | None = None, rank: int = 0, workers: int = 1
    ) -> None:
        super().__init__(rank, workers)
        self.device = device
        self.placement = Placement(device)
        self.micro_batch_tokens = micro_batch_tokens or self.default_micro_batch_tokens  # the most, with padding
        self.on_progress: Callable[[], None] = lambda: None  # called after each micro-batch, trained or decoded
        self.processes_on_host = 1  # the most workers that may share this machine's memory

    @classmethod
    def count(cls) -> int:
        """Returns how many devices of this kind the machine has."""
        return int(joblib.cpu_count())  # unlike os.cpu_count, it minds affinity and container limits

    @classmethod
    def open(cls, resources: Resources, rank: int, workers: int) -> Self:
        """Checks the resources, and claims the device for this process."""
        resources.check_for_cpu()
        return cls(torch.device("cpu"), resources.micro_batch_tokens, rank, workers)

    def describe(self) -> str:
        """Returns the device's name and precision, as the journal records them."""
        return "CPU, fp32"

    def adopt(self, model: Seq2Seq) -> Seq2Seq:
        """Moves the model to the device. Weights that were tied stay tied."""
        model.fixed_shapes = self.fixed_shapes
        return model.to(self.device)

    @property
    def tolerance(self) -> fast_paths.Tolerance:
        """How far a fast path's results may be from the plain path's, in the precision of training."""
        return fast_paths.FP32

    def begin_batch(self, model: Seq2Seq) -> None:
        """Is called before the first micro-batch of a training step or of an evaluation's loss."""

    def to_device(self, rows: Tensor) -> Tensor:
        """Moves one tensor of a micro-batch in a fixed shape from the host to the device."""
        return rows.to(self.device)

    def prepare_shapes(self, model: Seq2Seq, largest: BatchShape, max_tokens: int) -> None:
        """Is called before a batch is decoded, with the largest shape that such a batch can have."""

    def split_batch(self, model: Seq2Seq, examples: Sequence[Example], max_tokens: int) -> list[list[Example]]:
        """Splits examples into micro-batches of at most `max_tokens`, padding included, if shapes aren't fixed."""
        enough = model.enough_micro_batch_tokens or max_tokens
        return micro_batches(examples, model.micro_batch_overhead, min(max_tokens, enough))

    def pad(self, micro_batch: Sequence[Example]) -> tuple[Padded, Padded]:
        """Returns a micro-batch's padded sources and targets, on the device."""
        sources, targets = zip(*micro_batch, strict=True)
        return Padded.of(sources, self.device), Padded.of(targets, self.device)

    def decoding_batch_size(self, longest: int, settings: Generate, max_tokens: int) -> int:
        """Returns how many sources of up to `longest` tokens to decode together."""
        return max(1, max_tokens // (longest * settings.width))

    def decode(self, model: Seq2Seq, sources: Sequence[Ids], settings: Generate) -> list[Output]:
        """Generates an output for each source."""
        return generate(model, Padded.of(sources, self.device), settings)

    def manual_seed(self, seed: int) -> None:
        """Seeds the step's dropout masks. `seed` has 64 bits."""
        torch.default_generator.manual_seed(seed)

    def training_precision(self, model: Seq2Seq) -> AbstractContextManager[object]:
        """Returns the autocast context for a training step's forward pass. Evaluation is always in fp32."""
        return nullcontext()

    def scalars(self, *values: float) -> Sequence[float | Tensor]:
        """Returns numbers in a form whose value can change between steps or trials without a recompilation."""
        return values

    def loss_accumulator(self, start: float = 0.0) -> Tensor:
        """Returns a tensor of one element on the device, to sum losses in."""
        return torch.full((), start, dtype=torch.float64, device=self.device)

    def zero_gradients(self, model: Seq2Seq) -> None:
        model.zero_grad()

    def forward_backward(self, model: Seq2Seq, micro_batch: MicroBatch, denominator: int, smoothing: float) -> Tensor:
        """Accumulates the gradients of a micro-batch's loss over `denominator`, and returns its summed loss."""
        return self.eager_forward_backward(model, micro_batch, *self.scalars(denominator, smoothing))

    def eager_forward_backward(
        self, model: Seq2Seq, micro_batch: MicroBatch, denominator: float | Tensor, smoothing: float | Tensor
    ) -> Tensor:
        """Does that by running the model's code, where `forward_backward` may replay a recording of it."""
        with self.training_precision(model):
            loss = micro_batch.loss(model, smoothing)
        (loss / denominator).backward()
        return loss.detach()

    def clip_gradients(self, parameters: Sequence[Tensor], limit: float | None) -> None:
        """Clips the gradients' global norm to `limit`, if there is one."""
        if limit:
            torch.nn.utils.clip_grad_norm_(parameters, limit)

    def build_optimizer(self, info: OptimizerInfo, hyperparameters: Params, model: Seq2Seq) -> Optimizer:
        return build(info, hyperparameters, model.trainable(), model.hidden_matrices())

    def optimizer_step(self, optimizer: Optimizer, learning_rate_factor: float) -> None:
        """Steps the optimizer with its learning rate multiplied by the factor. This ends a training step."""
        step_at(optimizer, learning_rate_factor)

    def end_micro_batch(self, loss_sum: Tensor) -> None:
        """Is called once a micro-batch's loss is in `loss_sum`, and in training its gradients are accumulated."""

    def prepare_to_save(self, state: dict[str, Any]) -> dict[str, Any]:
        """Returns the state with tensors that a checkpoint can be written from."""
        return state

    def may_be_faulted(self, error: BaseException) -> bool:
        """Returns whether the error may have left the device unusable in this process, for other trials too."""
        return False

    def synchronize(self) -> None:
        """Waits until the device has finished all queued work."""

    def release_graphs(self) -> bool:
        """Frees the memory of any captured graphs, and goes on without them. Returns whether there were any."""
        return False

    def empty_cache(self) -> None:
        """Frees the device memory that is cached but unused."""
