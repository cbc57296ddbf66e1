"""Builds an optimizer from its row of the table, and reads its settings back."""

import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from raybench.optimizers.registry import OptimizerInfo
from raybench.spec.base import Params


def build(
    method: OptimizerInfo, hyperparameters: Params, weights: Sequence[Tensor], matrices: Sequence[Tensor]
) -> Optimizer:
    """`matrices` are those of the weights that are a hidden layer's matrix."""
    constructor = method.constructor
    arguments: dict[str, Any] = method.constants | hyperparameters
    if method.splits_betas and "beta1" in arguments:
        arguments["betas"] = (float(arguments.pop("beta1")), float(arguments.pop("beta2")))
    lists = [list(weights)]
    if method.matrices_apart:
        apart = set(matrices)
        lists = [list(matrices), [weight for weight in weights if weight not in apart]]
    optimizer: Optimizer = (pkgutil.resolve_name(constructor) if isinstance(constructor, str) else constructor)(
        *lists, **arguments
    )
    if _averages(optimizer):
        optimizer.train()  # type: ignore[attr-defined]
    return optimizer


def step_at(optimizer: Optimizer, share: float) -> None:
    """A step at this share of the rate. Between steps the optimizer holds the recipe's own rate."""
    rates = [(group, group["lr"]) for group in optimizer.param_groups if "lr" in group and share != 1]
    for group, rate in rates:
        group["lr"] = rate * share
    try:
        optimizer.step()
    finally:
        for group, rate in rates:
            group["lr"] = rate


def _averages(optimizer: Optimizer) -> bool:
    """Schedule-free optimizers train at one point, and are to be evaluated at another."""
    return hasattr(optimizer, "eval") and hasattr(optimizer, "train")


@contextmanager
def evaluating(optimizer: Any, weights: Sequence[Tensor]) -> Iterator[None]:
    """Within the block, the weights are the ones to evaluate or to hand over."""
    if not _averages(optimizer):
        yield
        return
    training = [weight.detach().clone() for weight in weights]
    optimizer.eval()
    try:
        yield
    finally:
        optimizer.train()  # comes back only to within rounding, which would let evaluations change a training
        with torch.no_grad():
            for weight, exact in zip(weights, training, strict=True):
                weight.copy_(exact)


def held_by(optimizer: Optimizer, names: Iterable[str]) -> Params:
    """The values that the optimizer object really holds, under the table's names."""
    held = {key: value for group in reversed(optimizer.param_groups) for key, value in group.items()}
    held |= dict(zip(("beta1", "beta2"), held.get("betas", ()), strict=False))
    return {name: held[name] for name in names if isinstance(held.get(name), bool | int | float | str)}
