"""Limits on a spec's size. No real spec comes near them, and one that is past them could hang whatever reads it."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from raybench.errors import BadSpec

if TYPE_CHECKING:
    from raybench.spec.experiment import ExperimentSpec

BYTES = 250_000  # of a file, and characters of all its text once aliases are expanded
VALUES = 10_000  # keys too
ENTRIES = 1_000  # of one list
DEPTH = 20
SEARCHES = 10_000
MODELS = 1_000  # each is built once, to find the largest
MOST = {
    "data": 100,
    "optimizers": 100,
    "metrics": 100,
    "train.steps": 10**9,
    "train.epochs": 10**5,
    "train.batch_size": 10**6,
    "train.evals": 1_000,
    "search.budget": 10**5,
    "search.eta": 1_000,
    "search.parallel": 10_000,
    "search.sweep.points": 1_000,
}


class TooLarge(ValueError):
    """A limit was passed. The message is written to follow the words "the spec"."""


def check_size(depth: int = 0, values: int = 0, characters: int = 0, entries: int = 0) -> None:
    """Raises TooLarge if any of these counts is past its limit."""
    if depth > DEPTH:
        raise TooLarge(f"is nested more than {DEPTH} deep, or contains itself")
    if entries > ENTRIES:
        raise TooLarge(f"has a list of more than {ENTRIES:,} entries")
    if values > VALUES:
        raise TooLarge(f"has more than {VALUES:,} values, with each alias counted in full")
    if characters > BYTES:
        raise TooLarge(f"has more than {BYTES:,} characters, with each alias counted in full")


def check_document(document: Any) -> None:
    """Checks the size of a spec given as Python values, which may share or contain their own parts."""
    waiting = [(document, 0)]
    values = 1
    characters = 0
    try:
        while waiting:
            value, depth = waiting.pop()
            parts = list(value.values()) if isinstance(value, Mapping) else value
            if isinstance(parts, list | tuple | set | range):
                entries = len(parts[: ENTRIES + 1] if isinstance(parts, range) else parts)
                values += entries
                check_size(depth + 1, values, entries=entries)
                waiting += [(part, depth + 1) for part in parts]
            elif isinstance(value, str):
                entries = value.count(",") + 1  # `a,b` may be a list
                values += entries - 1
                characters += len(value)
                check_size(depth, values, characters, entries)
    except TooLarge as error:
        raise BadSpec("", f"the spec {error}. Make it smaller.") from None


def check_amounts(spec: "ExperimentSpec") -> None:
    """Refuses a validated spec that asks for too many steps, searches or models."""
    for key, amount, most in _amounts(spec):
        if amount > most:
            raise BadSpec(key, f"this is past the limit of {most:,}. Give fewer.")
    per_optimizer = sum(1 if mode == "default" else len(spec.strategies) for mode in spec.modes)
    searches = len(spec.data) * len(spec.models) * len(spec.optimizers) * per_optimizer * len(spec.search_seeds)
    if searches > SEARCHES:
        raise BadSpec(
            "",
            f"data × models × optimizers × modes × strategies × seeds make {searches:,} searches, past the limit of "
            f"{SEARCHES:,}. Run them as several experiments, which `raybench report` merges.",
        )
    for entry in spec.optimizers:
        ranges = [values for key, values in (spec.search.space | entry.space).items() if key.startswith("model.")]
        if math.prod(values.size for values in ranges if values.scale == "choice") > MODELS:
            raise BadSpec("search.space", f"its choices make more models than the limit of {MODELS:,}. Give fewer.")


def _amounts(spec: "ExperimentSpec") -> Iterator[tuple[str, float, int]]:
    """Yields each limited key, with its amount in this spec and its limit."""
    for key, most in MOST.items():
        value: Any = spec
        for name in key.split("."):
            value = getattr(value, name, None)
        amount = len(value) if isinstance(value, list) else value
        yield key, amount or 0, most
    for index, entry in enumerate(spec.optimizers):
        if entry.sweep:
            yield f"optimizers.{index}.sweep.points", entry.sweep.points, MOST["search.sweep.points"]
