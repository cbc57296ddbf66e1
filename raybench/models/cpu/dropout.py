"""Dropout from 16 random bits a value. torch draws a double for each, which takes six times as long."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_LEVELS = 2**16


def _mask(shape: torch.Size, dropped: int) -> Tensor:
    stream = np.random.SFC64(int(torch.randint(2**62, ())))  # so torch's seed decides the mask
    draws = stream.random_raw(-(-shape.numel() // 4)).view(np.uint16)[: shape.numel()]
    return torch.from_numpy(np.multiply(draws >= dropped, np.float32(_LEVELS / (_LEVELS - dropped)))).view(shape)


def dropout(values: Tensor, rate: float) -> Tensor:
    """`torch.dropout`, in training. The rate is rounded to a multiple of 1/65,536, and the mean is kept exactly."""
    if values.is_cpu and 0 < (dropped := round(rate * _LEVELS)) < _LEVELS:
        return values * _mask(values.shape, dropped)
    return torch.dropout(values, rate, True) if rate else values


class _ReluDropout(torch.autograd.Function):
    """Its output shows which values got through, so it keeps neither its input nor its mask."""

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
    """`dropout(relu(values), rate)`, in place."""
    if not 0 < (dropped := round(rate * _LEVELS)) < _LEVELS:
        return dropout(values.relu_(), rate)
    outputs: Tensor = _ReluDropout.apply(values, dropped)
    return outputs
