"""Muon and AdamW as one optimizer."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _FullPrecisionOnCpu(TorchFunctionMode):
    """Keeps Muon's orthogonalization in fp32 on a CPU, where its bfloat16 can be 50 times slower."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.bfloat16 and args[0].is_cpu:
            return args[0].clone()
        return function(*args, **(kwargs or {}))


class MuonWithAdamW(torch.optim.Optimizer):
    """Runs Muon on `matrices` and AdamW on `others`.

    Muon's update is scaled to the size of AdamW's (Liu et al. 2025), so that one learning rate serves both.
    """

    def __init__(
        self,
        matrices: list[torch.Tensor],
        others: list[torch.Tensor],
        lr: float,
        momentum: float,
        betas: tuple[float, float],
        weight_decay: float,
    ) -> None:
        self.parts = [
            torch.optim.Muon(matrices, lr, weight_decay, momentum, adjust_lr_fn="match_rms_adamw"),
            # As a group, since a LoRA adapter has only matrices, and torch refuses an empty list.
            torch.optim.AdamW([{"params": others}], lr, betas, weight_decay=weight_decay, fused=True),
        ]
        super().__init__([part.param_groups[0] for part in self.parts], {})

    def step(self, closure: Any = None) -> Any:
        for part, group in zip(self.parts, self.param_groups, strict=True):
            # Loading a checkpoint replaces this object's groups and state, so they are handed over at each step.
            part.param_groups = [group]
            part.state = self.state
            with _FullPrecisionOnCpu():
                part.step()
