"""Checks the lists of texts that a Python caller gives to `score` and `generate`."""

import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import Any

from raybench.errors import BadInput


def texts_in(values: Iterable[Any], name: str) -> list[str]:
    """Returns the texts that a Python caller gave as the argument `name`, and refuses anything else."""
    texts = listed(values, name)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise BadInput(f'{name}[{index}] is {reprlib.repr(text)}, which is not text. For an empty one, give "".')
    return texts


def listed(values: Iterable[Any], name: str) -> list[Any]:
    """Refuses what would silently be read by its characters, keys or columns, or in no order."""
    if isinstance(values, str):
        raise BadInput(f"{name} is one string. Give a list, as in [text], or a pathlib.Path for a file.")
    if isinstance(values, Mapping | Set) or hasattr(values, "columns") or not isinstance(values, Iterable):
        raise BadInput(f"{name} is a {type(values).__name__}. Give a list of texts, or one column of a table.")
    return list(values)
