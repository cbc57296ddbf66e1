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

from raybench.fast_paths import require_close, self_check
from raybench.optimizers.muon import MuonWithAdamW

ParamGroup = dict[str, Any]
WeightState = dict[str, Tensor]
ToDevice = Callable[[Tensor], Tensor]  # from the host to the device


def trace(optimizer: Optimizer, send: ToDevice) -> bool:
    """Replaces the optimizer's step with one of this module's, and returns whether all of the step was replaced.

    A subclass of torch's optimizers keeps its own step.
    """
    if isinstance(optimizer, MuonWithAdamW):
        trace(optimizer.parts[1], send)  # its AdamW would ask for a fused kernel
    rule = _RULES.get(type(optimizer))
    if rule is None or optimizer.defaults["maximize"] or not rules_work():
        return False
    # It gets a class of its own, since a function that referred to the object would keep its state from being freed.
    optimizer.__class__ = type(type(optimizer).__name__, (type(optimizer),), {"step": _step_method(rule, send)})
    optimizer.register_load_state_dict_post_hook(lambda loaded: _restore_placement(loaded, send))
    return True


def _restore_placement(optimizer: Optimizer, send: ToDevice) -> None:
    """Moves a loaded state's counters back to the host, and sends its tensors as `send` places them."""
    for state in optimizer.state.values():
        for name, tensor in state.items():
            state[name] = tensor.cpu() if name in ("step", "mu_product") else send(tensor.cpu())


def _step_method(
    rule: Callable[[ParamGroup, list[WeightState], ToDevice], None], send: ToDevice
) -> Callable[[Optimizer], None]:
    @torch.no_grad()
    def step(optimizer: Optimizer) -> None:
        """Every weight must have a gradient."""
        for group in optimizer.param_groups:
            rule(group, [optimizer.state[weight] for weight in group["params"]], send)

    return step


def _device_scalars(send: ToDevice, *values: float) -> tuple[Tensor, ...]:
    """Sends numbers to the device in one vector, so that they don't become constants of the program."""
    return send(torch.tensor(values, dtype=torch.float32)).unbind()


def _state_tensor(send: ToDevice, state: WeightState, name: str, weight: Tensor) -> Tensor:
    """Returns a tensor of a weight's state, which starts as zeros."""
    if name not in state:
        state[name] = send(torch.zeros(weight.shape))  # as data, so that the first step is like the rest
    return state[name]


def _update_counter(states: list[WeightState], name: str, first: float, change: Callable[[Tensor], Tensor]) -> float:
    """Updates and returns a number that torch keeps in every weight's state. It stays on the host."""
    value = change(states[0].get(name, torch.tensor(first)).cpu())
    for state in states:
        state[name] = value.clone()
    return float(value)


def _sgd(group: ParamGroup, states: list[WeightState], send: ToDevice) -> None:
    damped = 1 - group["dampening"] if "momentum_buffer" in states[0] else 1
    lr, decay, momentum, gradient_weight = _device_scalars(
        send, group["lr"], group["weight_decay"], group["momentum"], damped
    )
    for weight, state in zip(group["params"], states, strict=True):
        direction = weight.grad + decay * weight
        if group["momentum"]:
            velocity = (
                _state_tensor(send, state, "momentum_buffer", weight).mul_(momentum).add_(gradient_weight * direction)
            )
            direction = direction + momentum * velocity if group["nesterov"] else velocity
        weight.sub_(lr * direction)


def _adam(group: ParamGroup, states: list[WeightState], send: ToDevice) -> None:
    step = _update_counter(states, "step", 0.0, lambda step: step + 1)
    _adaptive_update(group, states, send, step, 0, 1 / (1 - group["betas"][0] ** step))


def _nadam(group: ParamGroup, states: list[WeightState], send: ToDevice) -> None:
    step = _update_counter(states, "step", 0.0, lambda step: step + 1)
    mu, next_mu = (group["betas"][0] * (1 - 0.5 * 0.96 ** (t * group["momentum_decay"])) for t in (step, step + 1))
    product = _update_counter(states, "mu_product", 1.0, lambda product: product * mu)
    _adaptive_update(group, states, send, step, (1 - mu) / (1 - product), next_mu / (1 - product * next_mu))


def _adaptive_update(
    group: ParamGroup,
    states: list[WeightState],
    send: ToDevice,
    step: float,
    gradient_factor: float,
    mean_factor: float,
) -> None:
    """Moves each weight by a mix of its gradient and first moment, divided by the root of its second moment."""
    lr = group["lr"]
    beta1, beta2 = group["betas"]
    decays = (0, lr * group["weight_decay"]) if group["decoupled_weight_decay"] else (group["weight_decay"], 0)
    moments = 1 - beta1, beta2, 1 - beta2, (1 - beta2**step) ** 0.5
    scalars = _device_scalars(send, *decays, *moments, group["eps"], lr * gradient_factor, lr * mean_factor)
    l2_decay, decoupled_decay = scalars[:2]
    mean_gain, square_decay, square_gain, bias_correction = scalars[2:6]
    eps, gradient_step, mean_step = scalars[6:]
    for weight, state in zip(group["params"], states, strict=True):
        gradient = weight.grad + l2_decay * weight
        mean = _state_tensor(send, state, "exp_avg", weight)
        square = _state_tensor(send, state, "exp_avg_sq", weight)
        mean.add_(mean_gain * (gradient - mean))
        square.mul_(square_decay).add_(square_gain * gradient * gradient)
        if group.get("amsgrad"):
            square = _state_tensor(send, state, "max_exp_avg_sq", weight).clamp_(min=square)
        weight.sub_(
            decoupled_decay * weight
            + (gradient_step * gradient + mean_step * mean) / (square.sqrt() / bias_correction + eps)
        )


_RULES = {SGD: _sgd, Adam: _adam, AdamW: _adam, NAdam: _nadam}


@self_check("compiled optimizer steps")
@torch.no_grad()
def rules_work() -> None:
    """Compares the weights and the state after three steps, since the rules rely on how torch names its state."""
    variants: list[tuple[Any, dict[str, Any]]] = [
        (SGD, {"momentum": 0.9}),
        (SGD, {"momentum": 0.9, "nesterov": True}),
        (Adam, {"amsgrad": True}),
        (AdamW, {}),
        (NAdam, {}),
    ]
    for optimizer_class, options in variants:
        plain_weight = torch.randn(8)
        weight = plain_weight.clone()
        plain = optimizer_class([plain_weight], lr=0.1, weight_decay=0.1, **options)
        state: WeightState = {}
        for gradient in torch.randn(3, 8):
            plain_weight.grad = gradient.clone()
            plain.step()
            weight.grad = gradient.clone()
            _RULES[optimizer_class](plain.param_groups[0] | {"params": [weight]}, [state], torch.clone)
        plain_state = plain.state[plain_weight]
        require_close([weight, *(state[name] for name in plain_state)], [plain_weight, *plain_state.values()])
