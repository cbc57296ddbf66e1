"""Products with gradients, on any device. On a CPU, a loop's repeated use of one operand is paid for once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from raybench.models.cpu.products import gains, laid_out, product, weight_gradient


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (inputs, weight), (for_inputs, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(gradient, weight.T) if for_inputs else None,
            weight_gradient(gradient, inputs) if for_weight else None,
        )


class _Weight:
    """`linear`'s operand, in a loop."""

    def __init__(self, weight: Tensor) -> None:
        self._weight, self._forwards = weight, laid_out(weight)
        self.uses: list[tuple[Tensor, Tensor]] = []  # the outputs' gradient, and the inputs

    @cached_property
    def _backwards(self) -> Tensor:
        return laid_out(self._weight.T)

    def forwards(self, inputs: Tensor) -> Tensor:
        return product(inputs, self._forwards)

    def backwards(self, gradient: Tensor) -> Tensor:
        return product(gradient, self._backwards)

    def gradient(self, gradients: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        return weight_gradient(*(torch.cat([use.flatten(0, -2) for use in uses]) for uses in (gradients, inputs)))


class _Matrices:
    """`rowwise`'s operand, in a loop."""

    def __init__(self, matrices: Tensor) -> None:
        self._matrices = matrices
        self.uses: list[tuple[Tensor, Tensor]] = []

    def forwards(self, inputs: Tensor) -> Tensor:
        return _rowwise(inputs, self._matrices)

    def backwards(self, gradient: Tensor) -> Tensor:
        return _rowwise(gradient, self._matrices.mT)

    def gradient(self, gradients: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        used = pad_sequence(list(inputs)).mT @ pad_sequence(list(gradients))
        return functional.pad(used, (0, 0, 0, 0, 0, len(self._matrices) - len(used)))


_Operand = _Weight | _Matrices


class _Use(torch.autograd.Function):
    """One step's product. It leaves the operand's gradient to `_AllUses`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, stand_in: Tensor, operand: _Operand) -> Tensor:
        ctx.operand = operand
        ctx.save_for_backward(inputs)
        return operand.forwards(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        ctx.operand.uses.append((gradient, ctx.saved_tensors[0].detach()))
        return ctx.operand.backwards(gradient) if ctx.needs_input_grad[0] else None, None, None


class _AllUses(torch.autograd.Function):
    """Its output stands in for the operand, so autograd comes to it after all the uses."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, operand: _Operand) -> Tensor:
        ctx.operand = operand
        ctx.set_materialize_grads(False)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor, None]:
        uses, ctx.operand.uses = ctx.operand.uses, []
        return ctx.operand.gradient(*zip(*uses, strict=True)), None


_in_loop: ContextVar[dict[Tensor, tuple[Tensor, _Operand]]] = ContextVar("in_loop")


@contextmanager
def recurrence() -> Iterator[None]:
    """For a loop that changes no operand. Each is laid out once, and gets its gradient from one large product."""
    outer = _in_loop.set({})
    try:
        yield
    finally:
        _in_loop.reset(outer)


def _reusing(inputs: Tensor, tensor: Tensor, kind: type[_Operand]) -> Tensor:
    if tensor not in (known := _in_loop.get()):
        known[tensor] = _AllUses.apply(tensor, operand := kind(tensor.detach())), operand
    outputs: Tensor = _Use.apply(inputs, *known[tensor])
    return outputs


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`."""
    if not gains(inputs, weight):
        return functional.linear(inputs, weight, bias)
    outputs = _Linear.apply(inputs, weight) if _in_loop.get(None) is None else _reusing(inputs, weight, _Weight)
    return outputs if bias is None else outputs + bias


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _rowwise(vectors: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(vectors[:, None], matrices[: len(vectors)])[:, 0]


def rowwise(vectors: Tensor, matrices: Tensor) -> Tensor:
    """`vectors[i] @ matrices[i]`. There may be more matrices than vectors."""
    reused = matrices.is_cpu and matrices.requires_grad and _in_loop.get(None) is not None
    return _reusing(vectors, matrices, _Matrices) if reused else _rowwise(vectors, matrices)
