"""A user's own optimizer class, as a row of the table."""

import hashlib
import importlib.util
import inspect
import pkgutil
import sys
import sysconfig
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, ModuleType

from raybench.errors import unknown
from raybench.optimizers.table import OWN, Method
from raybench.spec.base import Params

# The modules that were loaded from the user's files. Other machines don't have them, so they travel by value.
LOCAL_MODULES: dict[str, ModuleType] = {}


def register(given: str | type, mentioned: Collection[str]) -> str:
    """Returns the row's name. `mentioned` are the hyperparameters that the spec fixes or gives a range.

    Raises ValueError with the remedy.
    """
    from torch.optim import Optimizer

    found = _load(given) if isinstance(given, str) else given
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise ValueError(f"{given} is not a subclass of torch.optim.Optimizer")
    home = sys.modules.get(found.__module__)
    if home and _is_local(home):
        LOCAL_MODULES[home.__name__] = home
    defaults, splits_betas = _defaults(found, mentioned)
    name = f"{found.__name__}@{_fingerprint(found, sorted(defaults))}"
    OWN[name] = Method("Your own", found, defaults, {}, splits_betas=splits_betas)
    return name


def _load(reference: str) -> object:
    """`file.py:Class`, or `module:Class` for a module that is installed or in the current directory."""
    where, _, name = reference.rpartition(":")
    file = Path(where) if where.endswith(".py") else None
    if file and not file.is_file():
        raise ValueError(f"there is no file {file}. A path in a spec is relative to that file")
    try:
        with _importing_from(file.absolute().parent if file else Path.cwd()):
            if file is None:
                return pkgutil.resolve_name(reference)
            spec = importlib.util.spec_from_file_location(f"raybench_own_{file.stem}", file)
            assert spec is not None
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            exec(compile(file.read_bytes(), file, "exec"), vars(module))  # never a stale .pyc
            return getattr(module, name)
    except Exception as error:
        raise ValueError(
            f"can't load {reference} ({type(error).__name__}: {error}). Write file.py:Class or module:Class"
        ) from None


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    before = set(sys.modules)
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        LOCAL_MODULES.update(
            {name: sys.modules[name] for name in sys.modules.keys() - before if _is_local(sys.modules[name])}
        )


def _is_local(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if (
        not isinstance(file, str)
        or not Path(file).is_file()
        or module.__name__.split(".")[0] in ("__main__", "raybench")
    ):
        return False
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not installed and not Path(file).is_relative_to(sysconfig.get_path("stdlib"))


def _defaults(optimizer: type, mentioned: Collection[str]) -> tuple[Params, bool]:
    """The constructor's numeric defaults, and those of any other argument that the spec mentions."""
    parameters = list(inspect.signature(optimizer).parameters.values())[1:]
    named = {p.name: p.default for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    betas = named.get("betas")
    splits_betas = isinstance(betas, tuple | list) and len(betas) == 2
    if splits_betas:
        named |= zip(("beta1", "beta2"), named.pop("betas"), strict=True)
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    for key in mentioned:
        if key not in named and not takes_any:
            raise ValueError(unknown(f"argument of {optimizer.__name__}", key, named).removesuffix("."))
    numbers: Params = {key: value for key, value in named.items() if type(value) in (int, float)}
    plain = {key: value for key, value in named.items() if isinstance(value, bool | str)}
    return {key: plain.get(key) for key in mentioned} | numbers, splits_betas


def _fingerprint(optimizer: type, keys: list[str]) -> str:
    """Changes with the user's code, so that results of two versions are never mixed. Installed code isn't read."""
    sha = hashlib.sha256(repr(keys).encode())
    for kind in optimizer.__mro__:
        home = sys.modules.get(kind.__module__)
        if home and _is_local(home):
            sha.update(Path(str(home.__file__)).read_bytes())
        elif kind.__module__ == "__main__":  # a script or a notebook, of which only the class counts
            for member in vars(kind).values():
                if inspect.isfunction(function := inspect.unwrap(member)):
                    sha.update(repr((_instructions(function.__code__), function.__defaults__)).encode())
        elif kind is optimizer:
            sha.update(kind.__module__.encode())
    return sha.hexdigest()[:12]


def _instructions(code: CodeType) -> object:
    constants = [_instructions(c) if isinstance(c, CodeType) else c for c in code.co_consts if type(c) is not frozenset]
    return code.co_code, code.co_names, constants
