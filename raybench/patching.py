"""Changes settings, mostly Ray's, for the duration of a `with` block."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables, and restores them when the block ends."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Runs the garbage collector seldom. It takes a fifth of the time of importing torch and Ray, and frees nothing."""
    before = gc.get_threshold()
    gc.set_threshold(100_000, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def replaced(module: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute until the block ends. It serves the few things that Ray has no setting for."""
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)
