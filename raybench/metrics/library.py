"""Any metric of the `evaluate` library, by its name on the hub or by its folder."""

import math
import numbers
import statistics
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import evaluate as library

from raybench.errors import unknown
from raybench.metrics.texts import Score, Texts


@cache
def _module(where: str) -> Any:
    library.disable_progress_bar()
    # In memory: on disk, two workers would share one file of predictions.
    return library.load(where, keep_in_memory=True)


def score(texts: Texts, evaluate: str, key: str | None = None, maximize: bool = True, **options: Any) -> Score:
    """Scores with the module `evaluate`. `key` picks one of its results, and other options go to its `compute`."""
    module = _module(evaluate)
    layouts = module.features if isinstance(module.features, list) else [module.features]
    takes_lists = [hasattr(layout.get("references"), "feature") for layout in layouts]
    several = max(map(len, texts.references)) > 1
    as_lists = any(takes_lists) if several else all(takes_lists)
    inputs: dict[str, Any] = {
        "predictions": list(texts.outputs),
        "references": [list(references) if as_lists else references[0] for references in texts.references],
        "sources": texts.sources,
    }
    if "sources" in layouts[0] and texts.sources is None:
        raise ValueError("it needs the sources too. Give --src")
    results = module.compute(**{name: inputs[name] for name in layouts[0] if name in inputs}, **options)

    values = {name: value for name, value in results.items() if _is_number(value) or _is_per_example(value, texts)}
    if key is None:
        key = _default_key(Path(evaluate).stem, list(values))
    if key not in values:
        raise ValueError(unknown("key", key, values))
    per_example = None if _is_number(values[key]) else list(map(float, values[key]))
    value = float(values[key]) if per_example is None else statistics.fmean(per_example)
    if not math.isfinite(value):
        raise ValueError(f"{evaluate} gave {value}")
    code = type(module).__module__.split(".")[-2][:12]  # the library files a script under its hash
    stated = "".join(f"|{name}:{option}" for name, option in options.items())
    used = "all" if as_lists or not several else "first"
    signature = f"{Path(evaluate).stem}|key:{key}{stated}|refs:{used}|code:{code}|evaluate:{version('evaluate')}"
    return Score(value, signature, None if per_example is None else lambda: per_example)


def _default_key(metric_name: str, keys: list[str]) -> str:
    for key in (metric_name, "score", "f1"):
        if key in keys:
            return key
    if len(keys) != 1:
        raise ValueError(f"which of its results counts? Add `key`, as one of: {', '.join(keys)}")
    return keys[0]


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def _is_per_example(value: Any, texts: Texts) -> bool:
    return isinstance(value, list) and len(value) == len(texts.outputs) and all(map(_is_number, value))
