"""Matmuls on a CPU, through the faster of torch's two math libraries.

torch gives fp32 matmuls to MKL, which leaves half of an AMD core's vector width unused. oneDNN uses all of it.
The choice depends on the kind of CPU and the shapes, never on a timing, so that a run can be repeated.
"""

import os
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from raybench.fast_paths import require_close, self_check

MIN_WEIGHTS = 150_000  # below this, oneDNN's compiling of a kernel for each shape costs more than it saves


def _onednn_is_faster() -> bool:
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()


ONEDNN = _onednn_is_faster()

# oneDNN and torch each keep the kernels of 1,024 shapes, which comes to 1 GB. They read these at their first matmul.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "384")
os.environ.setdefault("LRU_CACHE_CAPACITY", "1")


def uses_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """Tells whether this matmul goes to oneDNN."""
    suitable = inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel() > 0
    return ONEDNN and suitable and weight.numel() >= MIN_WEIGHTS and onednn_works()


def matmul(inputs: Tensor, weight: Tensor) -> Tensor:
    """Returns `inputs @ weight.T`, for use where autograd is off."""
    if not uses_onednn(inputs, weight):
        return functional.linear(inputs, weight)
    if not (weight.is_mkldnn or weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # oneDNN has only a slow kernel for other strides
    return _onednn_matmul(inputs, weight)


def _onednn_matmul(inputs: Tensor, weight: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return outputs


def weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    """Returns a linear layer's weight gradient, (out, in), from its output's gradient (..., out) and its inputs."""
    gradient = gradient.flatten(0, -2)
    inputs = inputs.flatten(0, -2)
    # oneDNN copies its first operand if that is transposed, so the narrower one goes first.
    if gradient.shape[1] > 2 * inputs.shape[1]:
        return matmul(inputs.T, gradient.T).T
    return matmul(gradient.T, inputs.T)


def prepacked(weight: Tensor) -> Tensor:
    """Returns a weight for `matmul` in oneDNN's own layout, into which it would otherwise be copied at each call."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)  # the rows to expect; any works
    return packed


@self_check("oneDNN's matmul")
def onednn_works() -> None:
    inputs = torch.randn(3, 5, 24)
    weight = torch.randn(40, 24)
    layouts = [weight, weight.T.contiguous().T, prepacked(weight)]
    require_close([_onednn_matmul(inputs, layout) for layout in layouts], [inputs @ weight.T] * len(layouts))
