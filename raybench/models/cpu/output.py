"""The output layer and its loss in one piece, a slice of the vocabulary at a time."""

from typing import Any

import torch
from torch import Tensor

from raybench.models.cpu.products import product

SLICE = 1024  # words


class _Loss(torch.autograd.Function):
    """Of each slice it keeps `exp(logits - their maximum)`. That is the softmax, but for one factor in each row.

    So the logits' gradient, `softmax - label`, is never written out: the factor and the label go into the products.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        kept, tops, sums = [], [], []
        for words in weight.split(SLICE):
            logits = product(hidden, words)
            tops.append(top := logits.amax(1))
            sums.append(logits.sub_(top[:, None]).exp_().sum(1))
            if any(ctx.needs_input_grad):
                kept.append(logits)
        log_totals = (torch.stack(tops) + torch.stack(sums).log()).logsumexp(0)
        wanted = torch.lerp(weight[labels], weight.mean(0), smoothing) if smoothing else weight[labels]
        ctx.smoothing = smoothing
        ctx.save_for_backward(hidden, weight, labels, wanted, (torch.stack(tops) - log_totals).exp(), *kept)
        return (log_totals - (hidden * wanted).sum(1)).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden, weight, labels, wanted, factors, *kept = ctx.saved_tensors
        of_hidden, of_weight = -gradient * wanted, torch.empty_like(weight)
        columns = hidden.T.contiguous()
        slices = weight.split(SLICE), of_weight.split(SLICE), kept, gradient * factors
        # (words, width) twice, (tokens, words) and (tokens): a slice's softmax is its shares times its factor.
        for words, of_words, shares, factor in zip(*slices, strict=True):
            of_hidden.addcmul_(product(shares, words.T), factor[:, None])
            of_words.copy_(product(columns * factor, shares.T).T)
        of_weight.index_add_(0, labels, (ctx.smoothing - 1) * gradient * hidden)
        if ctx.smoothing:
            of_weight -= ctx.smoothing / len(weight) * gradient * hidden.sum(0)
        return of_hidden, of_weight, None, None


def output_loss(hidden: Tensor, weight: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """`cross_entropy(hidden @ weight.T, labels, smoothing)`, for (tokens, width) with no padding among them."""
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach()
    loss: Tensor = _Loss.apply(hidden, weight, labels, smoothing)
    return loss
