"""Imports what a spec names as `file.py:name` or `module:name`."""

import importlib.util
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from raybench.digests import digest
from raybench.errors import first_line
from raybench.user_code.watchdog import Hung, call_with_timeout

# The modules that were loaded from the user's files. Other machines don't have them, so they travel by value.
LOCAL_MODULES: dict[str, ModuleType] = {}


def load(reference: str, hang_after: float, kind: str = "Class") -> object:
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
            f"can't load {reference} ({type(error).__name__}: {error}). Write file.py:{kind} or module:{kind}"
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
