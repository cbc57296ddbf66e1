"""The user's own code behind an optimizer class: which modules it is in, and whether it has changed."""

import dis
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_READ: dict[str, tuple[object, bytes]] = {}  # by module: one import of it, and its file when that was first seen


def fingerprint(optimizer: type) -> str:
    """Changes with the user's code, so that results of two versions are never mixed. Installed code isn't read."""
    sha = hashlib.sha256()
    modules = local_modules(kind for kind in optimizer.__mro__ if kind.__module__ != "__main__")
    for source in sorted(map(_source, modules.values())):
        sha.update(source)
    if optimizer.__module__ not in modules:
        sha.update(optimizer.__module__.encode())
    if optimizer.__module__ == "__main__":  # a script or a notebook, of which only what the class uses counts
        sha.update(repr(_outline(optimizer, set())).encode())
    return sha.hexdigest()[:12]


def local_modules(kinds: Iterable[type]) -> dict[str, ModuleType]:
    """The user's own modules among these classes', and among those that they import from, however indirectly."""
    found: dict[str, ModuleType] = {}
    roots = [sys.modules.get(kind.__module__) for kind in kinds]
    waiting = [module for module in roots if module and (_is_local(module) or module.__name__ == "__main__")]
    while waiting:
        if (module := waiting.pop()).__name__ not in found:
            found[module.__name__] = module
            imported = [value for value in vars(module).values() if inspect.ismodule(value) or callable(value)]
            waiting += [home for home in map(inspect.getmodule, imported) if home and _is_local(home)]
    found.pop("__main__", None)
    return found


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


def _source(module: ModuleType) -> bytes:
    source = Path(str(module.__file__)).read_bytes()
    imported, first = _READ.get(module.__name__, (None, source))
    if imported is module.__spec__ and source != first:
        raise ValueError(f"{module.__file__} has changed since it was imported. Reload it, or restart Python")
    _READ[module.__name__] = module.__spec__, source
    return source


def _outline(value: Any, seen: set[int]) -> object:
    """The same in every process. Lists, dicts and other objects count by type alone, since use may change them."""
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return value
    if isinstance(value, tuple):
        return [_outline(item, seen) for item in value]
    if isinstance(value, frozenset):
        return sorted(repr(_outline(item, seen)) for item in value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _outline(value.co_consts, seen)
    if isinstance(value, ModuleType):
        return _source(value) if _is_local(value) else value.__name__
    if not isinstance(value := inspect.unwrap(value) if callable(value) else value, type | FunctionType):
        return type(value).__name__
    if id(value) in seen or not _is_own(value):
        return value.__qualname__
    seen.add(id(value))
    return [(name, _outline(part, seen)) for name, part in (_members if isinstance(value, type) else _uses)(value)]


def _is_own(value: Any) -> bool:
    home = sys.modules.get(value.__module__)
    return value.__module__ == "__main__" or (home is not None and _is_local(home))


def _members(kind: Any) -> Iterator[tuple[str, object]]:
    """Inherited ones too: at its first use, torch copies `step` into a class that had none."""
    members = {name: member for base in reversed(kind.__mro__) if _is_own(base) for name, member in vars(base).items()}
    yield "bases", kind.__bases__
    for name, member in sorted(members.items()):
        member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if _is_own(inspect.unwrap(member)) if inspect.isfunction(member) else not name.startswith("__"):
            yield name, member


def _uses(function: Any) -> Iterator[tuple[str, object]]:
    yield "code", (function.__code__, function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield "cell", cell.cell_contents
    for name in _names(function.__code__):
        if name in function.__globals__:
            yield name, function.__globals__[name]


def _names(code: CodeType) -> list[str]:
    """The globals that it reads."""
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return own + [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)]
