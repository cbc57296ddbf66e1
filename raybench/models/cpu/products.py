"""Matrix products through the faster of torch's two libraries.

torch gives fp32 products to MKL, which leaves half of an AMD core's vector width unused. oneDNN uses all of it.
The choice depends on the kind of CPU and the shapes, never on a timing, so that a run can be repeated.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

LEAST_WEIGHTS = 2**15  # below this, a call to oneDNN costs more than it saves


def _onednn_is_faster() -> bool:
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()


ONEDNN = _onednn_is_faster()


def _gains(inputs: Tensor, weight: Tensor) -> bool:
    suits = inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel() > 0
    return ONEDNN and suits and weight.numel() >= LEAST_WEIGHTS


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T`, with no gradient."""
    if not _gains(inputs, weight):
        return functional.linear(inputs, weight)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):  # oneDNN has only a slow kernel for the rest
        weight = weight.contiguous()
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return outputs


def _weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    """oneDNN copies its first operand if that is transposed, so the narrower one goes first."""
    gradient, inputs = gradient.flatten(0, -2), inputs.flatten(0, -2)
    return product(inputs.T, gradient.T).T if gradient.shape[1] > 2 * inputs.shape[1] else product(gradient.T, inputs.T)


Uses = list[tuple[Tensor, Tensor]]  # of one weight: the outputs' gradient, and the inputs


class _Linear(torch.autograd.Function):
    """Given `uses`, it leaves the weight's gradient to `_Shared`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, uses: Uses | None) -> Tensor:
        ctx.uses = uses
        ctx.save_for_backward(inputs, weight)
        return product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:  # type: ignore[override]
        (inputs, weight), (for_inputs, for_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        if ctx.uses is not None:
            ctx.uses.append((gradient.flatten(0, -2), inputs.detach().flatten(0, -2)))
        return (
            product(gradient, weight.T) if for_inputs else None,
            _weight_gradient(gradient, inputs) if for_weight and ctx.uses is None else None,
            None,
        )


class _Shared(torch.autograd.Function):
    """Stands for a weight. Autograd comes to it after all its uses."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, uses: Uses) -> Tensor:
        ctx.uses = uses
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor, None]:  # type: ignore[override]
        gradients, inputs = zip(*ctx.uses, strict=True)
        ctx.uses.clear()
        return _weight_gradient(torch.cat(gradients), torch.cat(inputs)), None


_shared: ContextVar[dict[Tensor, tuple[Tensor, Uses]] | None] = ContextVar("shared", default=None)


@contextmanager
def recurrence() -> Iterator[None]:
    """For a loop that uses the same weights at each step. Each then gets its gradient from one large product."""
    outer = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(outer)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, on any device."""
    if not _gains(inputs, weight):
        return functional.linear(inputs, weight, bias)
    if not torch.is_grad_enabled():
        outputs = product(inputs, weight)
    elif (shared := _shared.get()) is not None and weight.requires_grad:
        if weight not in shared:
            uses: Uses = []
            shared[weight] = _Shared.apply(weight, uses), uses
        outputs = _Linear.apply(inputs, *shared[weight])
    else:
        outputs = _Linear.apply(inputs, weight, None)
    return outputs if bias is None else outputs + bias


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
