"""Matrix products through the faster of torch's two libraries.

torch gives fp32 products to MKL, which leaves half of an AMD core's vector width unused. oneDNN uses all of it.
The choice depends on the kind of CPU and the shapes, never on a timing, so that a run can be repeated.
"""

import os
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

LEAST_WEIGHTS = 150_000  # below this, oneDNN's compiling of a kernel for each shape costs more than it saves


def _onednn_is_faster() -> bool:
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()


ONEDNN = _onednn_is_faster()

# oneDNN and torch each keep the kernels of 1,024 shapes, which comes to 1 GB. They read these at their first product.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "384")
os.environ.setdefault("LRU_CACHE_CAPACITY", "1")


def gains(inputs: Tensor, weight: Tensor) -> bool:
    """Whether this product goes to oneDNN."""
    suits = inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel() > 0
    return ONEDNN and suits and weight.numel() >= LEAST_WEIGHTS


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T`, with no gradient."""
    if not gains(inputs, weight):
        return functional.linear(inputs, weight)
    if not (weight.is_mkldnn or weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # oneDNN has only a slow kernel for the rest
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return outputs


def weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    """oneDNN copies its first operand if that is transposed, so the narrower one goes first."""
    gradient, inputs = gradient.flatten(0, -2), inputs.flatten(0, -2)
    return product(inputs.T, gradient.T).T if gradient.shape[1] > 2 * inputs.shape[1] else product(gradient.T, inputs.T)


def laid_out(weight: Tensor) -> Tensor:
    """For `product`, in the order in which oneDNN reads it. It would otherwise make that copy at each call."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)  # the rows to expect; any works
    return packed
