"""Captures a micro-batch's forward and backward pass once for each shape, and replays it with one call of the host.

A graph repeats the same kernels on the same addresses, and runs no Python. So all that varies is copied into tensors
that stay in place, and the graphs are dropped when the model's own tensors move. Nothing here needs a GPU.
"""

import logging
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map

from raybench.fast_paths import FastPath
from raybench.models.contract import MicroBatch, Seq2Seq

T = TypeVar("T")

REPLAY = "replaying the step as a CUDA graph"  # the fast path's name
MAX_GRAPHS = 64

_MAX_MOVES = 2  # of the weights in one training. Beyond that, its optimizer must be replacing them at each step
_OPTIMIZER_PER_WEIGHT = 5  # the memory that is left for its state and temporary tensors, in sizes of the weights
_TOLERANCE = 0.05  # of a gradient's norm. The kernels are the same, but some add bf16 numbers in no fixed order

log = logging.getLogger(__name__)


class Recorder(Protocol):
    """A device's means of capturing its work."""

    def warm_up(self, work: Callable[[], T]) -> T:
        """Runs the work plainly, so that the libraries set up whatever a capture can't."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records the work without running it, and returns a function that runs it."""

    def start_new_pool(self) -> None:
        """Is called when all graphs are gone. Their memory pool ends with them."""


class _Key(NamedTuple):
    """What decides a graph's operations. Packed and padded micro-batches differ in their number of tensors."""

    is_smoothed: bool
    shapes: tuple[torch.Size, ...]


class _Graph(NamedTuple):
    """One shape's pass, with the tensors that it reads and writes. None of these is in the graphs' shared pool."""

    replay: Callable[[], None]
    inputs: list[Tensor]
    denominator: Tensor
    smoothing: Tensor
    loss: Tensor
    weights: list[Tensor]  # those that get a gradient
    gradients: list[Tensor]


class StepGraphs:
    """The graphs of a worker's current model, which are kept from one training to the next."""

    def __init__(self, recorder: Recorder, precision: Callable[[Seq2Seq], AbstractContextManager[object]]) -> None:
        """`precision` returns the autocast context of a forward pass."""
        self.recorder = recorder
        self.path = FastPath(REPLAY)
        self._precision = precision
        self._graphs: dict[_Key, _Graph] = {}
        self._gradients: dict[Tensor, Tensor] = {}  # by weight. All graphs write to the same
        self._model_state: list[object] = []
        self._optimizer: Callable[[], Optimizer | None] = lambda: None
        self._moves = 0

    def __len__(self) -> int:
        return len(self._graphs)

    def begin_model(self) -> None:
        """Forgets the last model, or its last adapter."""
        self._drop()
        self.path = FastPath(REPLAY)

    def begin_training(self, optimizer: Optimizer) -> None:
        """Makes room for this training's shapes, if earlier ones have used it all."""
        self._optimizer = weakref.ref(optimizer)
        self._moves = 0
        if len(self._graphs) >= MAX_GRAPHS:
            self._drop()

    def give_up_for_memory(self) -> None:
        self._drop()
        self.path.rule_out("the device has too little memory for its graphs")
        log.warning("Memory is short, so training goes on without replaying its steps, which is slower.")

    def forward_backward(
        self, model: Seq2Seq, micro_batch: MicroBatch, denominator: int, smoothing: float
    ) -> Tensor | None:
        """Accumulates the gradients of the loss over `denominator`, and returns the loss, valid until the next call.

        If the micro-batch can't be replayed, this changes nothing and returns None.
        """
        if not (self.path.is_on or self.path.needs_check) or self._moves > _MAX_MOVES:
            return None
        self._drop_if_changed(model)
        inputs = tree_leaves(micro_batch)
        key = _Key(bool(smoothing), tuple(tensor.shape for tensor in inputs))
        if key not in self._graphs and len(self._graphs) < MAX_GRAPHS:
            self._try_to_add(key, model, micro_batch, denominator, smoothing)
        graph = self._graphs.get(key)
        if graph is None:
            return None
        torch._foreach_copy_(graph.inputs, inputs)
        graph.denominator.fill_(denominator)
        graph.smoothing.fill_(smoothing)
        graph.replay()
        _accumulate(graph.weights, graph.gradients)
        return graph.loss

    def _drop_if_changed(self, model: Seq2Seq) -> None:
        state = _state_of(model)
        if self._graphs and state != self._model_state:
            self._moves += 1
            self._drop()
        self._model_state = state

    def _try_to_add(
        self, key: _Key, model: Seq2Seq, micro_batch: MicroBatch, denominator: int, smoothing: float
    ) -> None:
        reason = why_not_replayed(model)
        if reason:
            self._drop()
            self.path.rule_out(reason)
            return
        try:
            graph = self._capture(model, micro_batch, denominator, smoothing)
        except torch.OutOfMemoryError:
            self.give_up_for_memory()
        except Exception as error:
            self._drop()
            self.path.fail(error)
        else:
            if graph:
                self._graphs[key] = graph
                self.path.succeed()

    def _capture(self, model: Seq2Seq, micro_batch: MicroBatch, denominator: int, smoothing: float) -> _Graph | None:
        """Returns a graph that has given the plain pass's loss and gradients on this micro-batch, dropout included.

        A training that has diverged can't show that, and gets None.
        """
        static_batch: MicroBatch = tree_map(torch.clone, micro_batch)
        static_denominator = torch.full((), float(denominator), device=model.device)
        static_smoothing = torch.full((), float(smoothing), device=model.device)
        trainable = model.trainable()

        def compute() -> tuple[Tensor, dict[Tensor, Tensor]]:
            with self._precision(model):  # autocast forgets its copies of the weights on leaving, so each pass casts
                loss = static_batch.loss(model, static_smoothing if smoothing else 0.0)
            found = torch.autograd.grad(loss / static_denominator, trainable, allow_unused=True)
            pairs = zip(trainable, found, strict=True)
            return loss.detach(), {weight: gradient for weight, gradient in pairs if gradient is not None}

        with _keeping_random_state(model):
            plain_loss, plain_gradients = self.recorder.warm_up(compute)
        expected = [plain_loss, *plain_gradients.values()]
        if not _norms(expected).isfinite().all():
            return None

        weights = list(plain_gradients)
        self._gradients |= {weight: torch.empty_like(weight) for weight in weights if weight not in self._gradients}
        gradients = [self._gradients[weight] for weight in weights]
        static_loss = torch.full_like(plain_loss, math.nan)

        def compute_in_place() -> None:
            loss, by_weight = compute()
            static_loss.copy_(loss)
            torch._foreach_copy_(gradients, [by_weight[weight] for weight in weights])

        with _keeping_random_state(model):
            replay = self.recorder.capture(compute_in_place)
        self._require_room_for_optimizer(weights)
        with _keeping_random_state(model):
            replay()
        _require_same([static_loss, *gradients], expected)
        inputs = tree_leaves(static_batch)
        return _Graph(replay, inputs, static_denominator, static_smoothing, static_loss, weights, gradients)

    def _require_room_for_optimizer(self, weights: Sequence[Tensor]) -> None:
        """Runs out of memory now if the graphs would make the optimizer's step do so, which can't be tried again."""
        optimizer = self._optimizer()
        state = tree_leaves(list(optimizer.state.values())) if optimizer else []
        held = sum(tensor.nbytes for tensor in state if isinstance(tensor, Tensor))
        size = sum(weight.nbytes for weight in weights)
        weights[0].new_empty(max(size, _OPTIMIZER_PER_WEIGHT * size - held), dtype=torch.uint8)

    def _drop(self) -> None:
        """Drops all graphs together, since they share their pool and the libraries' workspaces."""
        self._graphs = {}
        self._gradients = {}
        self.recorder.start_new_pool()


def why_not_replayed(model: Seq2Seq) -> str | None:
    """Returns why a graph might leave out something that the model's Python does at each step, or else None."""
    if any(map(_has_hooks, model.modules())):
        return "the model has hooks, which a graph wouldn't call"
    return model.why_not_replayed()


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def _keeping_random_state(model: Seq2Seq) -> AbstractContextManager[object]:
    """Lets a step have the same dropout masks whether or not it is the one that captures."""
    return torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else [])


def _state_of(model: Seq2Seq) -> list[object]:
    """Returns what a graph takes for granted: where the model's tensors are, and which code its modules run."""
    state: list[object] = []
    for module in model.modules():
        state += module.training, _has_hooks(module)
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                state += tensor.data_ptr(), tensor.requires_grad
    return state


def _accumulate(weights: Sequence[Tensor], gradients: list[Tensor]) -> None:
    """Adds to each weight's gradient. A first one is a copy, since an optimizer may keep the tensor it is given."""
    earlier = [weight.grad for weight in weights]
    if all(gradient is not None for gradient in earlier):
        torch._foreach_add_([gradient for gradient in earlier if gradient is not None], gradients)
        return
    for weight, copy in zip(weights, torch._foreach_mul(gradients, 1), strict=True):
        weight.grad = copy if weight.grad is None else weight.grad.add_(copy)


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([tensor.norm().float() for tensor in tensors])


def _require_same(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Raises ValueError unless a loss and its gradients, in that order, are the expected ones."""
    errors = torch.cat([_norms([one - other]) for one, other in zip(found, expected, strict=True)])
    sizes = _norms(expected)
    noise = 1e-3 * sizes[1:].max()  # some gradients, as of a key's bias, are nothing but rounding
    if not (errors <= _TOLERANCE * (sizes + noise)).all():
        raise ValueError("its results differ from the plain computation's")
