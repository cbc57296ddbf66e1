"""The output layer fused with its cross-entropy, computed for a slice of the vocabulary at a time."""

from typing import Any

import torch
from torch import Tensor

from raybench.models.cpu.matmul import matmul

SLICE = 1024  # tokens of the vocabulary


class _Loss(torch.autograd.Function):
    """Saves `exp(logits - their maximum)` for each slice, which is the softmax up to one factor per row.

    The logits' gradient, `softmax - label`, is never built. The factor and the label are folded into the matmuls.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        exponentials, maxima, sums = [], [], []
        for weight_slice in weight.split(SLICE):
            logits = matmul(hidden, weight_slice)
            maximum = logits.amax(1)
            maxima.append(maximum)
            sums.append(logits.sub_(maximum[:, None]).exp_().sum(1))
            if any(ctx.needs_input_grad):
                exponentials.append(logits)
        log_totals = (torch.stack(maxima) + torch.stack(sums).log()).logsumexp(0)
        label_rows = torch.lerp(weight[labels], weight.mean(0), smoothing) if smoothing else weight[labels]
        ctx.smoothing = smoothing
        factors = (torch.stack(maxima) - log_totals).exp()
        ctx.save_for_backward(hidden, weight, labels, label_rows, factors, *exponentials)
        return (log_totals - (hidden * label_rows).sum(1)).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, labels, label_rows, factors, *exponentials = ctx.saved_tensors
        hidden_gradient = -gradient * label_rows
        is_trained = ctx.needs_input_grad[1]
        weight_gradient = torch.empty_like(weight, device=None if is_trained else "meta")
        columns = hidden.T.contiguous()
        slices = weight.split(SLICE), weight_gradient.split(SLICE), exponentials, gradient * factors
        # The shapes are (SLICE, width) twice, (tokens, SLICE) and (tokens,). The softmax is `exponential * factor`.
        for weight_slice, slice_gradient, exponential, factor in zip(*slices, strict=True):
            hidden_gradient.addcmul_(matmul(exponential, weight_slice.T), factor[:, None])
            if is_trained:
                slice_gradient.copy_(matmul(columns * factor, exponential.T).T)
        if not is_trained:
            return hidden_gradient, None, None, None
        weight_gradient.index_add_(0, labels, (ctx.smoothing - 1) * gradient * hidden)
        if ctx.smoothing:
            weight_gradient -= ctx.smoothing / len(weight) * gradient * hidden.sum(0)
        return hidden_gradient, weight_gradient, None, None


def output_loss(hidden: Tensor, weight: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Returns `cross_entropy(hidden @ weight.T, labels, smoothing)`. `hidden` is (real tokens, width)."""
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach()
    loss: Tensor = _Loss.apply(hidden, weight, labels, smoothing)
    return loss
