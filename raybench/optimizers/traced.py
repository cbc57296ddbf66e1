"""The steps of torch's SGD, Adam, AdamW and NAdam, for a device that compiles what it is asked to compute.

torch's own steps hand the device Python numbers, and skip what a 0 makes needless, so other values can mean another
program. Here all that depends on a hyperparameter or the step count is worked out on the host, and sent as one vector.
The optimizer is still torch's object, with torch's settings and state, so a checkpoint suits every device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, NAdam, Optimizer

from raybench.optimizers.muon import MuonWithAdamW

Group = dict[str, Any]
State = dict[str, Tensor]
ToDevice = Callable[[Tensor], Tensor]  # from the host to the device


def trace(optimizer: Optimizer, send: ToDevice) -> bool:
    """Replaces the optimizer's step by one of these, and says whether that was all of it. A subclass keeps its own."""
    if isinstance(optimizer, MuonWithAdamW):
        trace(optimizer.parts[1], send)  # its AdamW would ask for a fused kernel
    rule = _RULES.get(type(optimizer))
    if rule is None or optimizer.defaults["maximize"]:
        return False
    # A class of its own, since a function that referred to the object would keep its state from being freed.
    optimizer.__class__ = type(type(optimizer).__name__, (type(optimizer),), {"step": _stepping(rule, send)})
    optimizer.register_load_state_dict_post_hook(lambda loaded: _send_again(loaded, send))
    return True


def _send_again(optimizer: Optimizer, send: ToDevice) -> None:
    """torch has put a checkpoint's counts on the device too, and the rest there otherwise than `send` does."""
    for state in optimizer.state.values():
        for name, tensor in state.items():
            state[name] = tensor.cpu() if name in ("step", "mu_product") else send(tensor.cpu())


def _stepping(rule: Callable[[Group, list[State], ToDevice], None], send: ToDevice) -> Callable[[Optimizer], None]:
    @torch.no_grad()
    def step(optimizer: Optimizer) -> None:
        """Every weight must have a gradient."""
        for group in optimizer.param_groups:
            rule(group, [optimizer.state[weight] for weight in group["params"]], send)

    return step


def _numbers(send: ToDevice, *values: float) -> tuple[Tensor, ...]:
    return send(torch.tensor(values, dtype=torch.float32)).unbind()


def _kept(send: ToDevice, state: State, name: str, weight: Tensor) -> Tensor:
    if name not in state:
        state[name] = send(torch.zeros(weight.shape))  # as data, so that the first step is like the rest
    return state[name]


def _counted(states: list[State], name: str, first: float, change: Callable[[Tensor], Tensor]) -> float:
    """Changes a number that torch keeps for every weight alike, and leaves it on the host."""
    value = change(states[0].get(name, torch.tensor(first)).cpu())
    for state in states:
        state[name] = value.clone()
    return float(value)


def _sgd(group: Group, states: list[State], send: ToDevice) -> None:
    damped = 1 - group["dampening"] if "momentum_buffer" in states[0] else 1
    lr, decay, momentum, share = _numbers(send, group["lr"], group["weight_decay"], group["momentum"], damped)
    for weight, state in zip(group["params"], states, strict=True):
        direction = weight.grad + decay * weight
        if group["momentum"]:
            velocity = _kept(send, state, "momentum_buffer", weight).mul_(momentum).add_(share * direction)
            direction = direction + momentum * velocity if group["nesterov"] else velocity
        weight.sub_(lr * direction)


def _adam(group: Group, states: list[State], send: ToDevice) -> None:
    step = _counted(states, "step", 0.0, lambda step: step + 1)
    _by_moments(group, states, send, step, 0, 1 / (1 - group["betas"][0] ** step))


def _nadam(group: Group, states: list[State], send: ToDevice) -> None:
    step = _counted(states, "step", 0.0, lambda step: step + 1)
    mu, next_mu = (group["betas"][0] * (1 - 0.5 * 0.96 ** (t * group["momentum_decay"])) for t in (step, step + 1))
    product = _counted(states, "mu_product", 1.0, lambda product: product * mu)
    _by_moments(group, states, send, step, (1 - mu) / (1 - product), next_mu / (1 - product * next_mu))


def _by_moments(
    group: Group, states: list[State], send: ToDevice, step: float, of_gradient: float, of_mean: float
) -> None:
    """Moves by a mix of the gradient and its running mean, over the root of its running square."""
    lr, (beta1, beta2) = group["lr"], group["betas"]
    decays = (0, lr * group["weight_decay"]) if group["decoupled_weight_decay"] else (group["weight_decay"], 0)
    moments = 1 - beta1, beta2, 1 - beta2, (1 - beta2**step) ** 0.5
    coupled, decoupled, new1, old2, new2, unbias, eps, by_gradient, by_mean = _numbers(
        send, *decays, *moments, group["eps"], lr * of_gradient, lr * of_mean
    )
    for weight, state in zip(group["params"], states, strict=True):
        gradient = weight.grad + coupled * weight
        mean, square = _kept(send, state, "exp_avg", weight), _kept(send, state, "exp_avg_sq", weight)
        mean.add_(new1 * (gradient - mean))
        square.mul_(old2).add_(new2 * gradient * gradient)
        if group.get("amsgrad"):
            square = _kept(send, state, "max_exp_avg_sq", weight).clamp_(min=square)
        weight.sub_(decoupled * weight + (by_gradient * gradient + by_mean * mean) / (square.sqrt() / unbias + eps))


_RULES = {SGD: _sgd, Adam: _adam, AdamW: _adam, NAdam: _nadam}
