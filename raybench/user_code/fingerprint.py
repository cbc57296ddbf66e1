"""Finds the modules that hold a user's class or function, and fingerprints their code."""

import dis
import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

# By module name: the spec of its latest import, and its file's content when that import was first seen.
_SEEN_SOURCES: dict[str, tuple[object, bytes]] = {}
# By id: a list, set or dict, which is kept so that no other gets its id, and its content when it was first seen.
_SEEN_CONTENTS: dict[int, tuple[object, object]] = {}


def fingerprint(definition: Callable[..., Any]) -> str:
    """Returns a digest of the user's code, so that two versions' results never mix. Installed code isn't read."""
    sha = hashlib.sha256()
    with_bases = definition.__mro__ if isinstance(definition, type) else [definition]
    modules = local_modules(one for one in with_bases if one.__module__ != "__main__")
    for source in sorted(map(_source, modules.values())):
        sha.update(source)
    if definition.__module__ not in modules:
        sha.update(definition.__module__.encode())
    if definition.__module__ == "__main__":  # a script or a notebook, of which only what it uses counts
        sha.update(repr(_outline(definition, set())).encode())
    return sha.hexdigest()[:12]


def function_fingerprint(function: Callable[..., Any]) -> str:
    """Is like `fingerprint`, and also covers the values that a function holds, such as a factory's arguments.

    A list, set or dict counts with the content that it had when it was first seen, since use may fill a cache.
    """
    held = [(name, _content(value)) for name, value in _held(inspect.unwrap(function), set())]
    return hashlib.sha256(repr([fingerprint(function), held]).encode()).hexdigest()[:12]


def _held(function: Any, seen: set[int]) -> Iterator[tuple[str, object]]:
    """Yields the defaults, closure cells and globals of a function, and of the user's functions that it uses."""
    seen.add(id(function))
    for name, value in _uses(function):
        if not inspect.isfunction(value):
            yield name, value
        elif id(value) not in seen and _is_own(value):
            yield from _held(value, seen)


def _content(value: Any) -> object:
    """Describes plain data in a form that is the same in every process, and anything else by its type."""
    if isinstance(value, list | set | dict):
        if id(value) not in _SEEN_CONTENTS:
            _SEEN_CONTENTS[id(value)] = value, "itself"
            items = [repr(_content(item)) for item in (value.items() if isinstance(value, dict) else value)]
            _SEEN_CONTENTS[id(value)] = value, items if isinstance(value, list) else sorted(items)
        return _SEEN_CONTENTS[id(value)][1]
    if isinstance(value, tuple):
        return list(map(_content, value))
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, str) and Path(value).is_absolute():  # such as __file__, which a moved project changes
        return Path(value).name
    is_plain = value is None or isinstance(value, int | float | str | bytes | frozenset)
    return _outline(value, set()) if is_plain else type(value).__name__


def local_modules(definitions: Iterable[Callable[..., Any]]) -> dict[str, ModuleType]:
    """Returns the user's modules that define these, and the modules that they import, however indirectly."""
    found: dict[str, ModuleType] = {}
    roots = [sys.modules.get(definition.__module__) for definition in definitions]
    waiting = [module for module in roots if module and (_is_local(module) or module.__name__ == "__main__")]
    while waiting:
        module = waiting.pop()
        if module.__name__ not in found:
            found[module.__name__] = module
            imported = [value for value in vars(module).values() if inspect.ismodule(value) or callable(value)]
            waiting += [home for home in map(inspect.getmodule, imported) if home and _is_local(home)]
    found.pop("__main__", None)
    return found


def _is_local(module: ModuleType) -> bool:
    """Tells whether a module is a file of the user's, and not a script, raybench or an installed library."""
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
    """Returns a module's file content. Raises ValueError if that has changed since the module was imported."""
    source = Path(str(module.__file__)).read_bytes()
    imported, first = _SEEN_SOURCES.get(module.__name__, (None, source))
    if imported is module.__spec__ and source != first:
        raise ValueError(f"{module.__file__} has changed since it was imported. Reload it, or restart Python")
    _SEEN_SOURCES[module.__name__] = module.__spec__, source
    return source


def _outline(value: Any, seen: set[int]) -> object:
    """Describes a value and all that it uses, in a form that is the same in every process.

    Lists, dicts and other objects are described by their type alone, since use may change them.
    """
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
    if callable(value):
        value = inspect.unwrap(value)
    if not isinstance(value, type | FunctionType):
        return type(value).__name__
    if id(value) in seen or not _is_own(value):
        return value.__qualname__
    seen.add(id(value))
    parts = _members(value) if isinstance(value, type) else _uses(value)
    return [(name, _outline(part, seen)) for name, part in parts]


def _is_own(value: Any) -> bool:
    home = sys.modules.get(value.__module__)
    return value.__module__ == "__main__" or (home is not None and _is_local(home))


def _members(cls: Any) -> Iterator[tuple[str, object]]:
    """Yields a class's members. Inherited ones count too, since torch copies `step` into a class at its first use."""
    members = {name: member for base in reversed(cls.__mro__) if _is_own(base) for name, member in vars(base).items()}
    yield "bases", cls.__bases__
    for name, member in sorted(members.items()):
        member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if inspect.isfunction(member):
            if _is_own(inspect.unwrap(member)):
                yield name, member
        elif not name.startswith("__"):
            yield name, member


def _uses(function: Any) -> Iterator[tuple[str, object]]:
    """Yields a function's code and defaults, and the closure cells and globals that it reads."""
    yield "code", (function.__code__, function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield "cell", cell.cell_contents
    for name in _global_names(function.__code__):
        if name in function.__globals__:
            yield name, function.__globals__[name]


def _global_names(code: CodeType) -> list[str]:
    """Returns the names of the globals that the code, or a function nested in it, reads."""
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return own + [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _global_names(inner)]
