"""Builds an optimizer from its registry entry, steps it, and reads its hyperparameters back."""

import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from raybench.optimizers.registry import OptimizerInfo
from raybench.params import Params


def build(
    info: OptimizerInfo, hyperparameters: Params, weights: Sequence[Tensor], matrices: Sequence[Tensor]
) -> Optimizer:
    """Builds an optimizer for `weights`. `matrices` are the hidden layers' matrices among them, for Muon."""
    constructor = pkgutil.resolve_name(info.constructor) if isinstance(info.constructor, str) else info.constructor
    arguments: dict[str, Any] = info.constants | hyperparameters
    if info.splits_betas and "beta1" in arguments:
        arguments["betas"] = (float(arguments.pop("beta1")), float(arguments.pop("beta2")))
    weight_lists = [list(weights)]
    if info.matrices_apart:
        apart = set(matrices)
        weight_lists = [list(matrices), [weight for weight in weights if weight not in apart]]
    optimizer: Optimizer = constructor(*weight_lists, **arguments)
    if _is_schedule_free(optimizer):
        optimizer.train()  # type: ignore[attr-defined]
    return optimizer


def step_at(optimizer: Optimizer, factor: float) -> None:
    """Takes a step with the learning rate multiplied by `factor`, and then restores the learning rate."""
    scaled = [(group, group["lr"]) for group in optimizer.param_groups if "lr" in group and factor != 1]
    for group, learning_rate in scaled:
        group["lr"] = learning_rate * factor
    try:
        optimizer.step()
    finally:
        for group, learning_rate in scaled:
            group["lr"] = learning_rate


def _is_schedule_free(optimizer: Optimizer) -> bool:
    """Tells whether the optimizer trains one set of weights, and has another for evaluation."""
    return hasattr(optimizer, "eval") and hasattr(optimizer, "train")


@contextmanager
def evaluating(optimizer: Any, weights: Sequence[Tensor]) -> Iterator[None]:
    """Puts a schedule-free optimizer's evaluation weights in place for the block. Other optimizers are unaffected."""
    if not _is_schedule_free(optimizer):
        yield
        return
    training = [weight.detach().clone() for weight in weights]
    optimizer.eval()
    try:
        yield
    finally:
        # `train` restores the weights only to within rounding, which would let evaluations change a training.
        optimizer.train()
        with torch.no_grad():
            for weight, exact in zip(weights, training, strict=True):
                weight.copy_(exact)


def held_by(optimizer: Optimizer, names: Iterable[str]) -> Params:
    """Returns the values that the optimizer object really holds, under the registry's hyperparameter names."""
    held = {key: value for group in reversed(optimizer.param_groups) for key, value in group.items()}
    held |= dict(zip(("beta1", "beta2"), held.get("betas", ()), strict=False))
    return {name: held[name] for name in names if isinstance(held.get(name), bool | int | float | str)}
