"""Tries an optimizer on two small tensors, so that what is wrong with it is known before any training."""

import tempfile
from pathlib import Path

import torch

from raybench.optimizers.build import build
from raybench.optimizers.registry import OptimizerInfo
from raybench.spec.base import Params
from raybench.training import checkpoints


class OptimizerProbe:
    def __init__(self, method: OptimizerInfo, hyperparameters: Params) -> None:
        # A feed-forward layer's proportions, since some states grow with the square of a side.
        self.weights = [torch.nn.Parameter(torch.ones(shape)) for shape in ((8, 32), (8,))]
        self.optimizer = build(method, hyperparameters, self.weights, self.weights[:1])

    def steps(self, *numbers: int) -> "OptimizerProbe":
        with torch.random.fork_rng(devices=[]):  # this may be the user's own process
            for number in numbers:
                torch.default_generator.manual_seed(number)
                for weight in self.weights:
                    weight.grad = torch.randn_like(weight)
                self.optimizer.step()
        return self

    def state_per_weight(self) -> float:
        """How many numbers the optimizer keeps for each weight: 2 for Adam."""
        _, tensors = checkpoints.flatten(self.optimizer.state_dict())
        return sum(tensor.numel() for tensor in tensors.values()) / sum(weight.numel() for weight in self.weights)


def resumes_exactly(method: OptimizerInfo, hyperparameters: Params) -> bool:
    unbroken, resumed = OptimizerProbe(method, hyperparameters).steps(1, 2, 3), OptimizerProbe(method, hyperparameters)
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.save([unbroken.weights, unbroken.optimizer.state_dict()], path := Path(folder) / "probe")
        weights, state = checkpoints.load(path) or ([], {})
    for weight, saved in zip(resumed.weights, weights, strict=True):
        weight.detach().copy_(saved)
    resumed.optimizer.load_state_dict(state)
    pairs = zip(unbroken.steps(4, 5, 6).weights, resumed.steps(4, 5, 6).weights, strict=True)
    return all(torch.allclose(one, other, rtol=0, atol=0, equal_nan=True) for one, other in pairs)
