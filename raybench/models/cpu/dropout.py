"""Dropout from 16 random bits a value. torch draws a double for each, which takes six times as long."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from raybench.fast_paths import require_close, self_check, with_gradients

_LEVELS = 2**16


def _mask(shape: torch.Size, dropped: int) -> Tensor:
    """Returns a mask that is 0 with probability `dropped / _LEVELS`, and scaled elsewhere so that its mean is 1."""
    stream = np.random.SFC64(int(torch.randint(2**62, ())))  # so torch's seed decides the mask
    count = shape.numel()
    draws = stream.random_raw((count + 3) // 4).view(np.uint16)[:count]  # a raw draw has 64 bits
    scale = np.float32(_LEVELS / (_LEVELS - dropped))
    return torch.from_numpy(np.multiply(draws >= dropped, scale)).view(shape)


def dropout(values: Tensor, rate: float) -> Tensor:
    """Replaces `torch.dropout` in training. The rate is rounded to a multiple of 1/65,536, and the mean is kept."""
    dropped = round(rate * _LEVELS)
    if values.is_cpu and 0 < dropped < _LEVELS:
        return values * _mask(values.shape, dropped)
    return torch.dropout(values, rate, True) if rate else values


def gain(rate: float) -> float:
    """Returns the factor by which `dropout` multiplies the values that it keeps, on a CPU."""
    dropped = round(rate * _LEVELS)
    return _LEVELS / (_LEVELS - dropped) if 0 < dropped < _LEVELS else 1 / (1 - rate)


class _ReluDropout(torch.autograd.Function):
    """ReLU and dropout in one. Its output shows which values got through, so it saves nothing else."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, dropped: int) -> Tensor:
        ctx.scale = _LEVELS / (_LEVELS - dropped)
        ctx.mark_dirty(values)
        ctx.save_for_backward(values.relu_().mul_(_mask(values.shape, dropped)))
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.threshold_backward(gradient, ctx.saved_tensors[0], 0).mul_(ctx.scale), None


def relu_dropout_(values: Tensor, rate: float) -> Tensor:
    """Computes `dropout(relu(values), rate)`, and overwrites `values`."""
    dropped = round(rate * _LEVELS)
    if not (0 < dropped < _LEVELS and relu_dropout_works()):
        return dropout(values.relu_(), rate)
    outputs: Tensor = _ReluDropout.apply(values, dropped)
    return outputs


@self_check("ReLU with dropout")
def relu_dropout_works() -> None:
    values = torch.randn(8, 8, requires_grad=True)
    with torch.random.fork_rng(devices=[]):  # so that both draw the same mask
        fused = _ReluDropout.apply(values.clone(), _LEVELS // 4)
    plain = dropout(values.relu(), 0.25)
    require_close(with_gradients(fused, [values]), with_gradients(plain, [values]))
