"""Muon and AdamW as one optimizer."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _FullPrecisionOnCpu(TorchFunctionMode):
    """Muon orthogonalises in bfloat16. A CPU with no instructions for that is 50 times slower than in 32 bits."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.bfloat16 and args[0].is_cpu:
            return args[0].clone()
        return function(*args, **(kwargs or {}))


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon's update is scaled to the size of AdamW's (Liu et al. 2025), so that one rate serves both."""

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
            torch.optim.AdamW(others, lr, betas, weight_decay=weight_decay, fused=True),
        ]
        super().__init__([part.param_groups[0] for part in self.parts], {})

    def step(self, closure: Any = None) -> Any:
        for part, group in zip(self.parts, self.param_groups, strict=True):
            part.param_groups, part.state = [group], self.state  # loading a checkpoint replaces both
            with _FullPrecisionOnCpu():
                part.step()
