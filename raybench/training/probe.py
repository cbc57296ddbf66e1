"""Tries an optimizer on two small tensors, so that what is wrong with it is known before any training."""

import tempfile
from pathlib import Path

import torch

from raybench.optimizers.build import build
from raybench.optimizers.registry import OptimizerInfo
from raybench.params import Params
from raybench.training import checkpoints


class OptimizerProbe:
    """An optimizer over a small matrix and a bias, which steps on random gradients."""

    def __init__(self, info: OptimizerInfo, hyperparameters: Params) -> None:
        # A feed-forward layer's proportions, since some states grow with the square of a side.
        self.weights = [torch.nn.Parameter(torch.ones(shape)) for shape in ((8, 32), (8,))]
        self.optimizer = build(info, hyperparameters, self.weights, self.weights[:1])

    def steps(self, *seeds: int) -> "OptimizerProbe":
        """Takes one step for each seed, on gradients drawn from that seed, and returns this probe."""
        with torch.random.fork_rng(devices=[]):  # this may be the user's own process
            for seed in seeds:
                torch.default_generator.manual_seed(seed)
                for weight in self.weights:
                    weight.grad = torch.randn_like(weight)
                self.optimizer.step()
        return self

    def state_per_weight(self) -> float:
        """Returns how many numbers the optimizer keeps for each weight: 2 for Adam."""
        _, tensors = checkpoints.flatten(self.optimizer.state_dict())
        return sum(tensor.numel() for tensor in tensors.values()) / sum(weight.numel() for weight in self.weights)


def resumes_exactly(info: OptimizerInfo, hyperparameters: Params) -> bool:
    """Returns whether the optimizer takes the same steps after a checkpoint as it does uninterrupted."""
    unbroken = OptimizerProbe(info, hyperparameters).steps(1, 2, 3)
    resumed = OptimizerProbe(info, hyperparameters)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "probe"
        checkpoints.save([unbroken.weights, unbroken.optimizer.state_dict()], path)
        weights, state = checkpoints.load(path) or ([], {})
    for weight, saved in zip(resumed.weights, weights, strict=True):
        weight.detach().copy_(saved)
    resumed.optimizer.load_state_dict(state)
    pairs = zip(unbroken.steps(4, 5, 6).weights, resumed.steps(4, 5, 6).weights, strict=True)
    return all(torch.allclose(one, other, rtol=0, atol=0, equal_nan=True) for one, other in pairs)
