"""Which changes to a spec extend an experiment, and which would make it another."""

from collections.abc import Iterator
from typing import Any

from raybench.spec.experiment import Experiment

# These say where things are, and how they run. What the data, weights and code are is checked by fingerprint.
_FREE = {
    "resources": True,
    "tracking": True,
    "model": {"pretrained": True, "source_vocabulary": {"path"}, "target_vocabulary": {"path"}},
    "data": {"__all__": {"path", "splits", "hub", "config", "revision", "encoding", "columns"}},
    "optimizers": {"__all__": {"constructor"}},
}
_GROWING = ("data", "optimizers", "modes", "strategies", "seeds", "metrics")


def conflicts(old: Experiment, new: Experiment) -> Iterator[str]:
    """Each difference that isn't an addition, in words."""
    before, after = (spec.model_dump(mode="json", exclude=_FREE) for spec in (old, new))  # type: ignore[arg-type]
    for key in _GROWING:
        entries, now = _by_name(before.pop(key)), _by_name(after.pop(key))
        for name, entry in entries.items():
            if name in now:
                yield from _differences(f"{key}.{name}", entry, now[name])
            else:
                yield f"{key} had {name!r}, which is now left out"
    for key in before:
        yield from _differences(key, before[key], after[key])


def _by_name(entries: list[Any]) -> dict[Any, Any]:
    return {entry["name"] if isinstance(entry, dict) else entry: entry for entry in entries}


def _differences(key: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(f"{key}.{name}", old.get(name), new.get(name))
    elif old != new:
        yield f"{key} was {_show(old)}, and is now {_show(new)}"


def _show(value: Any) -> str:
    return "not set" if value is None else repr(value)
