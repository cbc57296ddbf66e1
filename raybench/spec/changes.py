"""Which changes to a spec extend an experiment, and which would make it another, whose results must stay apart."""

from collections.abc import Iterator
from typing import Any

from raybench.spec.experiment import ExperimentSpec

# These say where things are, and how they run. What the data, weights and code are is checked by fingerprint.
_FREE = {
    "resources": True,
    "tracking": True,
    "model": {"pretrained": True, "source_vocabulary": {"path"}, "target_vocabulary": {"path"}},
    "report": True,
    "data": {"__all__": {"path", "splits", "hub", "config", "revision", "encoding", "columns"}},
    "optimizers": {"__all__": {"constructor"}},
}
_GROWING = ("data", "optimizers", "modes", "strategies", "seeds", "metrics")
_UNSEEN = ("name", "search.test_trials")  # these change no result


def conflicts(old: ExperimentSpec, new: ExperimentSpec) -> Iterator[str]:
    """Each difference that isn't an addition, in words."""
    before, after = _settings(old), _settings(new)
    for key in _GROWING:
        yield from (f"{key} had {name!r}, which is now left out" for name in before[key] if name not in after[key])
    yield from (f"{key} was {was}, and is now {now}" for key, was, now in _shared_differences(before, after))
    spaces = {"search": (before["search"], after["search"])}
    spaces |= {f"optimizers.{n}": (e, after["optimizers"].get(n, e)) for n, e in before["optimizers"].items()}
    for key, (was, now) in spaces.items() if "full" in old.modes else ():  # TPE and grids take keys in order
        if was["space"] == now["space"] and list(was["space"]) != list(now["space"]):
            yield f"{key}.space had its keys in the order {', '.join(was['space'])}, on which its draws depend"
    rivals = [list(settings["optimizers"]) for settings in (before, after)]
    if old.search.joint and old.modes != ["default"] and rivals[0] != rivals[1]:  # they are one search's choices
        yield f"the joint search was over {', '.join(rivals[0])}, and is now over {', '.join(rivals[1])}"


def disagreements(one: ExperimentSpec, other: ExperimentSpec) -> Iterator[str]:
    """Each difference that keeps two experiments from being pooled, in words. Their lists may differ."""
    found = _shared_differences(_settings(one), _settings(other))
    return (f"{key} is {a} in the first, and {b} in the second" for key, a, b in found if key not in _UNSEEN)


def _settings(spec: ExperimentSpec) -> dict[str, Any]:
    settings = spec.model_dump(mode="json", exclude=_FREE)  # type: ignore[arg-type]
    settings["metrics"] = [metric.portable for metric in spec.metrics or []]
    return settings | {key: _by_name(settings[key]) for key in _GROWING}


def _by_name(entries: list[Any]) -> dict[Any, Any]:
    return {entry["name"] if isinstance(entry, dict) else entry: entry for entry in entries}


def _shared_differences(one: dict[str, Any], other: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    for key in one:
        if key in _GROWING:
            for name in [name for name in one[key] if name in other[key]]:
                yield from _differences(f"{key}.{name}", one[key][name], other[key][name])
        else:
            yield from _differences(key, one[key], other[key])


def _differences(key: str, old: Any, new: Any) -> Iterator[tuple[str, str, str]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(f"{key}.{name}", old.get(name), new.get(name))
    elif old != new:
        yield key, _show(old), _show(new)


def _show(value: Any) -> str:
    return "not set" if value is None else repr(value)
