"""Every optimizer, with its defaults and its search space. Reading the table needs no torch.

The rate ranges are wide enough for a pretrained T5 at the low end and an LSTM from scratch at the high end.
The other ranges, and the defaults, are those of Poulos 2024.
"""

from dataclasses import dataclass

from raybench.spec.base import Params
from raybench.spec.space import Space, linear, log


@dataclass(frozen=True)
class Method:
    about: str
    constructor: str  # module:class. beta1 and beta2 reach it as `betas`
    defaults: Params  # every hyperparameter that a spec may fix or tune
    space: Space  # what mode `full` tunes. Mode `basic` tunes lr alone


_ADAM_DEFAULTS: Params = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
_ADAM_SPACE: Space = {
    "lr": log(1e-5, 1e-1),
    "beta1": linear(0.8, 0.95),
    "beta2": linear(0.9, 0.99999),
    "eps": log(1e-9, 1e-7),
}

OPTIMIZERS: dict[str, Method] = {
    "sgd": Method(
        "Stochastic gradient descent",
        "torch.optim:SGD",
        {"lr": 1e-3, "weight_decay": 0.0},
        {"lr": log(1e-3, 10)},
    ),
    "sgdm": Method(
        "SGD with heavy-ball momentum",
        "torch.optim:SGD",
        {"lr": 1e-3, "momentum": 0.9, "weight_decay": 0.0},
        {"lr": log(1e-4, 1), "momentum": linear(0.7, 0.99999)},
    ),
    "adam": Method("Adam", "torch.optim:Adam", _ADAM_DEFAULTS, _ADAM_SPACE),
    "adamw": Method(
        "Adam with decoupled weight decay",
        "torch.optim:AdamW",
        _ADAM_DEFAULTS | {"weight_decay": 0.01},
        _ADAM_SPACE,
    ),
    "nadam": Method(
        "Adam with Nesterov momentum",
        "torch.optim:NAdam",
        _ADAM_DEFAULTS | {"lr": 2e-3, "momentum_decay": 4e-3},
        _ADAM_SPACE | {"momentum_decay": linear(1e-4, 1e-2)},
    ),
}
