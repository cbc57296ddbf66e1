"""Imports a user's own optimizer class, and adds it to the registry."""

import importlib.util
import inspect
import math
import pkgutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from raybench.digests import digest
from raybench.errors import first_line, unknown
from raybench.optimizers.code import fingerprint, local_modules
from raybench.optimizers.registry import OWN, OptimizerInfo
from raybench.optimizers.watchdog import Hung, call_with_timeout
from raybench.params import Params

# The modules that were loaded from the user's files. Other machines don't have them, so they travel by value.
LOCAL_MODULES: dict[str, ModuleType] = {}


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


def load(reference: str, hang_after: float) -> object:
    """Imports `file.py:Class`, or `module:Class` from a module that is installed or in the current directory."""
    where, _, name = reference.rpartition(":")
    file = Path(where) if where.endswith(".py") else None
    if file and not file.is_file():
        raise ValueError(f"there is no file {file}. A path in a spec is relative to that file")
    for known in LOCAL_MODULES:  # an earlier experiment's may have been edited since, or be from another folder
        if file and file.with_name(f"{known}.py").is_file():
            sys.modules.pop(known, None)
    try:
        with _importing_from(file.absolute().parent if file else Path.cwd()):
            return call_with_timeout(
                lambda: getattr(_import_file(file), name) if file else pkgutil.resolve_name(reference),
                f"Importing {reference}",
                hang_after,
            )
    except Hung as error:
        raise ValueError(f"can't load {reference}: {error}") from None
    except SystemExit as error:
        remedy = 'Put what the file does as a script under `if __name__ == "__main__":`'
        raise ValueError(f"can't load {reference}: {first_line(error)}. {remedy}") from None
    except Exception as error:
        raise ValueError(
            f"can't load {reference} ({type(error).__name__}: {error}). Write file.py:Class or module:Class"
        ) from None


def _import_file(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"own_{digest(str(file.absolute()))}", file)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))  # never a stale .pyc
    return module


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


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
            raise ValueError(unknown(f"argument of {optimizer.__name__}", key, named).removesuffix("."))
    return named


def _methods(cls: type) -> list[FunctionType]:
    members = [inspect.unwrap(member) for member in vars(cls).values()]
    return [member for member in members if inspect.isfunction(member)]
