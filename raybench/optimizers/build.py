"""Builds an optimizer from its row of the table, and reads its settings back."""

import inspect
import pkgutil
from collections.abc import Iterable
from typing import Any

import torch

from raybench.optimizers.table import OPTIMIZERS
from raybench.spec.base import Params


def build(name: str, hyperparameters: Params, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    constructor = pkgutil.resolve_name(OPTIMIZERS[name].constructor)
    arguments: dict[str, Any] = dict(hyperparameters)
    if "beta1" in arguments:
        arguments["betas"] = (float(arguments.pop("beta1")), float(arguments.pop("beta2")))
    if "fused" in inspect.signature(constructor).parameters:
        arguments["fused"] = True
    optimizer: torch.optim.Optimizer = constructor(list(parameters), **arguments)
    return optimizer


def held_by(optimizer: torch.optim.Optimizer, names: Iterable[str]) -> Params:
    """The values that the optimizer object really holds, under the table's names."""
    group = optimizer.param_groups[0]
    held = group | dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
    return {name: held[name] for name in names if name in held}


def state_per_weight(name: str, hyperparameters: Params) -> float:
    """Takes a step on a small matrix, and counts what the optimizer keeps for it: 2 for Adam."""
    weight = torch.nn.Parameter(torch.ones(64, 64))
    weight.grad = torch.ones_like(weight)
    optimizer = build(name, hyperparameters, [weight])
    optimizer.step()
    kept = [value for value in optimizer.state[weight].values() if isinstance(value, torch.Tensor)]
    return sum(tensor.numel() for tensor in kept) / weight.numel()
