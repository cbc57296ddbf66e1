"""Every optimizer's steps on XLA, on two small tensors, against its steps on a CPU."""

import pytest
import torch
from helpers import CPU

from raybench.optimizers.registry import OPTIMIZERS, OptimizerInfo
from raybench.training.accelerators.xla.monitor import compiles, read_backs

TRACED = {"gd", "sgd", "sgdm", "nesterov", "adam", "adamw", "amsgrad", "nadam"}
READ_BACK = {"adafactor", "soap", "prodigy"}


class TwoWeights(torch.nn.ParameterList):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__([torch.randn(6, 6), torch.randn(6)])

    def trainable(self):
        return list(self)

    def hidden_matrices(self):
        return [self[0]]


def moved(accelerator, method, hyperparameters, steps=12):
    """How far each weight goes, under a falling rate."""
    model = accelerator.adopt(TwoWeights())
    optimizer = accelerator.build_optimizer(method, hyperparameters, model)
    for step in range(steps):
        for weight in model:
            weight.grad = (0.5 + torch.randn(weight.shape)).to(accelerator.device)
        accelerator.optimizer_step(optimizer, 1 - step / 20)
    return model


def same_as_on_a_cpu(model, method, hyperparameters, tolerance=1e-3):
    for ours, theirs, start in zip(model, moved(CPU, method, hyperparameters), TwoWeights(), strict=True):
        assert (ours.cpu() - theirs).norm() < tolerance * (theirs - start).norm()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_is_right_and_as_quick_as_the_docs_say(xla, one_chip, name, caplog):
    method = OPTIMIZERS[name]
    first = (
        method.defaults
        | {"lr": max(0.03, 0.9 * method.defaults["lr"])}
        | ({"d_coef": 50.0} if name == "prodigy" else {})
    )
    same_as_on_a_cpu(moved(xla, method, first), method, first, 0.05 if name == "muon" else 1e-3)  # Muon's is bf16

    other = {key: 1.0005 * value if key in method.space else value for key, value in first.items()}
    compiled, read = compiles(), read_backs()
    moved(xla, method, other | ({"weight_decay": 0.1} if name in TRACED else {}), steps=14)
    assert (read_backs() > read) == (name in READ_BACK) == ("reads numbers back" in caplog.text)
    assert name in READ_BACK or compiles() == compiled


class Restless(torch.optim.SGD):
    """Moves a longer part of each weight at each step."""

    taken = 0

    @torch.no_grad()
    def step(self):
        self.taken += 1
        for weight in self.param_groups[0]["params"]:
            weight.view(-1)[: self.taken] -= 0.1 * weight.grad.view(-1)[: self.taken]


def test_a_users_optimizer_keeps_its_own_step_and_is_named_if_it_keeps_compiling(xla, one_chip, caplog):
    method = OptimizerInfo("", Restless, {}, {})
    same_as_on_a_cpu(moved(xla, method, {}), method, {})
    assert caplog.text.count("The step of Restless keeps making XLA compile") == 1
