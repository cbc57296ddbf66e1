"""Differentiable matmuls for any device. On a CPU, a loop that reuses an operand prepares it only once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from raybench.models.cpu.matmul import matmul, prepacked, uses_onednn, weight_gradient


class _Linear(torch.autograd.Function):
    """`functional.linear` without a bias, through `matmul` in both passes."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return matmul(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        inputs_need_it, weight_needs_it = ctx.needs_input_grad
        return (
            matmul(gradient, weight.T) if inputs_need_it else None,
            weight_gradient(gradient, inputs) if weight_needs_it else None,
        )


class _LoopWeight:
    """The weight that `linear` uses at every step of a `recurrence`."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._packed = prepacked(weight)
        self.uses: list[tuple[Tensor, Tensor]] = []  # each step's output gradient and inputs

    @cached_property
    def _packed_transposed(self) -> Tensor:
        return prepacked(self._weight.T)

    def forward(self, inputs: Tensor) -> Tensor:
        return matmul(inputs, self._packed)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        return matmul(gradient, self._packed_transposed)

    def gradient(self, gradients: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        all_gradients = torch.cat([step.flatten(0, -2) for step in gradients])
        all_inputs = torch.cat([step.flatten(0, -2) for step in inputs])
        return weight_gradient(all_gradients, all_inputs)


class _LoopMatrices:
    """The batch of matrices that `rowwise` uses at every step of a `recurrence`."""

    def __init__(self, matrices: Tensor) -> None:
        self._matrices = matrices
        self.uses: list[tuple[Tensor, Tensor]] = []

    def forward(self, inputs: Tensor) -> Tensor:
        return _rowwise(inputs, self._matrices)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        return _rowwise(gradient, self._matrices.mT)

    def gradient(self, gradients: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        used = pad_sequence(list(inputs)).mT @ pad_sequence(list(gradients))
        return functional.pad(used, (0, 0, 0, 0, 0, len(self._matrices) - len(used)))


_Operand = _LoopWeight | _LoopMatrices


class _Use(torch.autograd.Function):
    """One step's matmul. Its backward pass only records what `_AllUses` needs for the operand's gradient."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, placeholder: Tensor, operand: _Operand) -> Tensor:
        ctx.operand = operand
        ctx.save_for_backward(inputs)
        return operand.forward(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        ctx.operand.uses.append((gradient, ctx.saved_tensors[0].detach()))
        return ctx.operand.input_gradient(gradient) if ctx.needs_input_grad[0] else None, None, None


class _AllUses(torch.autograd.Function):
    """Computes an operand's gradient for all steps at once. Every `_Use` takes its output, so it runs after them."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, operand: _Operand) -> Tensor:
        ctx.operand = operand
        ctx.set_materialize_grads(False)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor, None]:
        gradients, inputs = zip(*ctx.operand.uses, strict=True)
        ctx.operand.uses = []
        return ctx.operand.gradient(gradients, inputs), None


_loop_operands: ContextVar[dict[Tensor, tuple[Tensor, _Operand]]] = ContextVar("in_loop")


@contextmanager
def recurrence() -> Iterator[None]:
    """Marks a loop that changes no weight. Each is then packed once, and gets its gradient from one matmul."""
    outer = _loop_operands.set({})
    try:
        yield
    finally:
        _loop_operands.reset(outer)


def _reusing(inputs: Tensor, tensor: Tensor, kind: type[_Operand]) -> Tensor:
    known = _loop_operands.get()
    if tensor not in known:
        operand = kind(tensor.detach())
        known[tensor] = _AllUses.apply(tensor, operand), operand
    outputs: Tensor = _Use.apply(inputs, *known[tensor])
    return outputs


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `functional.linear`, through oneDNN where that is faster."""
    if not uses_onednn(inputs, weight):
        return functional.linear(inputs, weight, bias)
    in_loop = _loop_operands.get(None) is not None
    outputs = _reusing(inputs, weight, _LoopWeight) if in_loop else _Linear.apply(inputs, weight)
    return outputs if bias is None else outputs + bias


class Linear(nn.Linear):
    """An `nn.Linear` that calls `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _rowwise(vectors: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(vectors[:, None], matrices[: len(vectors)])[:, 0]


def rowwise(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Returns `vectors[i] @ matrices[i]` for each row i. There may be more matrices than vectors."""
    reused = matrices.is_cpu and matrices.requires_grad and _loop_operands.get(None) is not None
    return _reusing(vectors, matrices, _LoopMatrices) if reused else _rowwise(vectors, matrices)
