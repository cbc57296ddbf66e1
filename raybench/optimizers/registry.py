"""Every optimizer, with its defaults and its search space. Reading the registry needs no torch.

Each learning rate range holds the measured priors, for a pretrained T5 and for an LSTM from scratch, which a
test checks. The Adam family's other ranges are those of Poulos 2024 and Gkouti et al. 2024.
"""

from dataclasses import dataclass, field

from raybench.params import Params
from raybench.spec.space import Range, Space, linear, log

# Weight decay that is added to the gradient acts far more strongly than the decoupled kind.
L2_DECAYS = linear(0.0, 1e-4)
DECOUPLED_DECAYS = linear(0.0, 0.2)


@dataclass(frozen=True)
class OptimizerInfo:
    """An optimizer's entry in the registry."""

    about: str
    constructor: str | type  # a class, or its module:name
    defaults: Params  # every hyperparameter that a spec may fix or tune
    space: Space  # what mode `full` tunes. Mode `basic` tunes lr alone
    constants: Params = field(default_factory=dict)  # the constructor's other arguments
    splits_betas: bool = True  # beta1 and beta2 reach the constructor as `betas`
    full_batch: bool = False  # each step's batch is the whole training split
    matrices_apart: bool = False  # it is given two lists: the hidden layers' matrices, and the rest
    weight_decays: Range | None = L2_DECAYS  # tuned too, unless `search.tune_weight_decay` is off


_FUSED: Params = {"fused": True}

_SGD: Params = {"lr": 1e-3, "weight_decay": 0.0}
_SGD_SPACE: Space = {"lr": log(1e-3, 10)}
_MOMENTUM: Params = _SGD | {"momentum": 0.9}
_MOMENTUM_SPACE: Space = {"lr": log(1e-4, 1), "momentum": linear(0.7, 0.99999)}
_ADAM: Params = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
_ADAM_SPACE: Space = {
    "lr": log(1e-5, 3e-1),
    "beta1": linear(0.8, 0.95),
    "beta2": linear(0.9, 0.99999),
    "eps": log(1e-9, 1e-7),
}

OPTIMIZERS: dict[str, OptimizerInfo] = {
    "gd": OptimizerInfo(
        "Gradient descent. Each step reads the whole training split",
        "torch.optim:SGD",
        _SGD,
        _SGD_SPACE,
        _FUSED,
        full_batch=True,
    ),
    "sgd": OptimizerInfo("Stochastic gradient descent", "torch.optim:SGD", _SGD, _SGD_SPACE, _FUSED),
    "sgdm": OptimizerInfo("SGD with heavy-ball momentum", "torch.optim:SGD", _MOMENTUM, _MOMENTUM_SPACE, _FUSED),
    "nesterov": OptimizerInfo(
        "SGD with Nesterov momentum", "torch.optim:SGD", _MOMENTUM, _MOMENTUM_SPACE, _FUSED | {"nesterov": True}
    ),
    "adagrad": OptimizerInfo(
        "AdaGrad",
        "torch.optim:Adagrad",
        {"lr": 1e-2, "eps": 1e-10, "weight_decay": 0.0},
        {"lr": log(1e-4, 1), "eps": log(1e-11, 1e-7)},
    ),
    "rmsprop": OptimizerInfo(
        "RMSProp",
        "torch.optim:RMSprop",
        {"lr": 1e-2, "alpha": 0.99, "eps": 1e-8, "momentum": 0.0, "weight_decay": 0.0},
        {"lr": log(1e-5, 1e-1), "alpha": linear(0.8, 0.999), "eps": log(1e-9, 1e-7)},
    ),
    "adadelta": OptimizerInfo(
        "AdaDelta",
        "torch.optim:Adadelta",
        {"lr": 1.0, "rho": 0.9, "eps": 1e-6, "weight_decay": 0.0},
        {"lr": log(1e-2, 100), "rho": linear(0.8, 0.999), "eps": log(1e-7, 1e-5)},
    ),
    "adam": OptimizerInfo("Adam", "torch.optim:Adam", _ADAM, _ADAM_SPACE, _FUSED),
    "nadam": OptimizerInfo(
        "Adam with Nesterov momentum",
        "torch.optim:NAdam",
        _ADAM | {"lr": 2e-3, "momentum_decay": 4e-3},
        _ADAM_SPACE | {"momentum_decay": linear(1e-4, 1e-2)},
    ),
    "adamax": OptimizerInfo(
        "Adam with the infinity norm", "torch.optim:Adamax", _ADAM | {"lr": 2e-3}, _ADAM_SPACE | {"lr": log(3e-5, 3e-1)}
    ),
    "adabound": OptimizerInfo(
        "Adam with steps that are bounded ever closer to SGD's",
        "pytorch_optimizer:AdaBound",
        _ADAM | {"final_lr": 0.1, "gamma": 1e-3},
        _ADAM_SPACE | {"final_lr": linear(0.01, 0.2), "gamma": linear(1e-4, 2e-3)},
        weight_decays=DECOUPLED_DECAYS,
    ),
    "adamw": OptimizerInfo(
        "Adam with decoupled weight decay",
        "torch.optim:AdamW",
        _ADAM | {"weight_decay": 0.01},
        _ADAM_SPACE,
        _FUSED,
        weight_decays=DECOUPLED_DECAYS,
    ),
    "amsgrad": OptimizerInfo(
        "Adam with a second moment that never falls", "torch.optim:Adam", _ADAM, _ADAM_SPACE, _FUSED | {"amsgrad": True}
    ),
    "adafactor": OptimizerInfo(
        "Adafactor. Its learning rate is relative to the size of the weights",
        "torch.optim:Adafactor",
        {"lr": 1e-2, "beta2_decay": -0.8, "d": 1.0, "weight_decay": 0.0},
        {"lr": log(1e-4, 1), "beta2_decay": linear(-0.95, -0.5), "d": linear(1, 2)},
        weight_decays=DECOUPLED_DECAYS,
    ),
    "radam": OptimizerInfo("Rectified Adam", "torch.optim:RAdam", _ADAM, _ADAM_SPACE | {"lr": log(1e-4, 3)}),
    "lion": OptimizerInfo(
        "Lion, which steps by the sign of its momentum",
        "pytorch_optimizer:Lion",
        {"lr": 1e-4, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.0},
        {"lr": log(3e-6, 1e-1), "beta1": linear(0.8, 0.95), "beta2": linear(0.95, 0.999)},
        weight_decays=DECOUPLED_DECAYS,
    ),
    "muon": OptimizerInfo(
        "Muon, with AdamW for embeddings, norms and the output layer",
        "raybench.optimizers.muon:MuonWithAdamW",
        {"lr": 1e-3, "momentum": 0.95, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0},
        {"lr": log(3e-5, 1), "momentum": linear(0.8, 0.99), "beta2": linear(0.9, 0.99999)},
        matrices_apart=True,
        weight_decays=DECOUPLED_DECAYS,
    ),
    "soap": OptimizerInfo(
        "Adam in the eigenbasis of Shampoo's preconditioner",
        "pytorch_optimizer:SOAP",
        _ADAM
        | {"lr": 3e-3, "beta1": 0.95, "beta2": 0.95, "weight_decay": 0.01}
        # The library's limit of 10,000 would decompose a matrix as wide as a small vocabulary.
        | {"precondition_frequency": 10, "max_precondition_dim": 4096},
        {"lr": log(3e-5, 1), "beta1": linear(0.8, 0.99), "beta2": linear(0.9, 0.999)},
        weight_decays=DECOUPLED_DECAYS,
    ),
    "schedule_free_adamw": OptimizerInfo(
        "AdamW whose averaged weights need no schedule",
        "pytorch_optimizer:ScheduleFreeAdamW",
        _ADAM | {"lr": 2.5e-3},
        _ADAM_SPACE | {"lr": log(3e-5, 3e-1), "beta1": linear(0.8, 0.98)},
        weight_decays=DECOUPLED_DECAYS,
    ),
    "prodigy": OptimizerInfo(
        "Adam that estimates its own step size. lr multiplies that estimate",
        "pytorch_optimizer:Prodigy",
        _ADAM | {"lr": 1.0, "d_coef": 1.0},
        _ADAM_SPACE | {"lr": log(1e-2, 30)},
        weight_decays=DECOUPLED_DECAYS,
    ),
}

# Users' own optimizers, under names that hold a fingerprint of their code. See own.py.
OWN: dict[str, OptimizerInfo] = {}


def optimizer_info(name: str) -> OptimizerInfo:
    """Returns the entry of a built-in optimizer, or of a user's class that has been registered."""
    return OPTIMIZERS.get(name) or OWN[name]
