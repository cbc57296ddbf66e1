"""Adds a user's own optimizer class to the registry."""

import inspect
import math
from collections.abc import Collection
from types import FunctionType
from typing import Any

from raybench.errors import unknown
from raybench.optimizers.registry import OWN, OptimizerInfo
from raybench.params import Params
from raybench.spec.huggingface_keys import in_our_terms
from raybench.user_code.fingerprint import fingerprint, local_modules
from raybench.user_code.loading import LOCAL_MODULES, load


def register(given: str | type, mentioned: Collection[str], hang_after: float = math.inf) -> str:
    """Registers a class and returns its registry name. `mentioned` are the hyperparameters that the spec names.

    Its import may take `hang_after` seconds. Any problem raises ValueError, with the remedy.
    """
    from torch.optim import Optimizer

    found = load(given, hang_after) if isinstance(given, str) else given
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise ValueError(f"{given} is not a subclass of torch.optim.Optimizer")
    LOCAL_MODULES.update(local_modules(found.__mro__))
    named = _arguments(found, mentioned)
    # The constructor's numeric defaults, and those of any other argument that the spec mentions.
    defaults: Params = {key: named[key] if isinstance(named.get(key), bool | str) else None for key in mentioned}
    defaults |= {key: value for key, value in named.items() if type(value) in (int, float)}
    name = f"{found.__name__}({', '.join(sorted(defaults))})@{fingerprint(found)}"
    OWN[name] = OptimizerInfo(
        "Your own",
        found,
        defaults,
        {},
        splits_betas="beta1" in named and "beta1" not in inspect.signature(found).parameters,
        weight_decays=None,
    )
    return name


def _arguments(optimizer: type, mentioned: Collection[str]) -> dict[str, Any]:
    """Returns the constructor's defaults by name, with `betas` as beta1 and beta2. Refuses an unknown key."""
    parameters = list(inspect.signature(optimizer).parameters.values())[1:]
    named = {p.name: p.default for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if isinstance(named.get("betas"), tuple | list) and len(named["betas"]) == 2:
        named |= zip(("beta1", "beta2"), named.pop("betas"), strict=True)
    # **kwargs would swallow a misspelt key. A real one is a base class's argument, or a string in the code.
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    classes = optimizer.__mro__ if takes_any else ()
    methods = [method for cls in classes for method in _methods(cls)]
    strings = {value for method in methods for value in method.__code__.co_consts if isinstance(value, str)}
    inherited = {
        key for method in methods if method.__name__ == "__init__" for key in inspect.signature(method).parameters
    }
    for key in mentioned:
        if key not in named.keys() | strings | inherited:
            problem = in_our_terms(key) or unknown(f"argument of {optimizer.__name__}", key, named)
            raise ValueError(problem.removesuffix("."))
    return named


def _methods(cls: type) -> list[FunctionType]:
    members = [inspect.unwrap(member) for member in vars(cls).values()]
    return [member for member in members if inspect.isfunction(member)]
