"""Compares two specs, to tell whether one may grow into the other and whether their results may be pooled."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raybench.params import MIN_RACE_SEEDS
from raybench.spec.experiment import ExperimentSpec

# These keys only say where things are and how they run. The data, weights and code are compared by fingerprint.
_IGNORED = {
    "resources": True,
    "tracking": True,
    "report": True,
    "data": {"__all__": {"path", "splits", "hub", "config", "revision", "encoding", "columns"}},
    "optimizers": {"__all__": {"constructor"}},
    "search": {"warm_start"},
}
_EXTENDABLE = ("data", "model", "optimizers", "modes", "strategies", "seeds", "metrics")
_IRRELEVANT_TO_POOLING = ("name", "search.test_trials")  # these change no result


def conflicts(old: ExperimentSpec, new: ExperimentSpec) -> Iterator[str]:
    """Describes each difference that keeps `new` from going on in the results folder of `old`."""
    name = name_in_list(old, new)
    if name:
        old = old.model_copy(update={"models": {name: old.model}})
    if old.lists_models != new.lists_models:
        yield f"model was {_models_in_words(old)}, and is now {_models_in_words(new)}"
        return
    before, after = _settings(_without_search_plans(old)), _settings(_without_search_plans(new))
    for key in _EXTENDABLE:
        if key != "seeds" or not new.races:
            yield from (f"{key} had {name!r}, which is now left out" for name in before[key] if name not in after[key])
    if new.search.budget < old.search.budget:
        yield f"search.budget was {old.search.budget:g}, and is now only {new.search.budget:g}"
    yield from (f"{key} was {was}, and is now {now}" for key, was, now in _shared_differences(before, after))


def name_in_list(old: ExperimentSpec, new: ExperimentSpec) -> str:
    """Returns the name under which `new` lists the one model of `old`, or "" if it doesn't."""
    if old.lists_models:
        return ""
    same = old.model.weights_name, old.model.without_paths()
    return next((name for name, model in new.models.items() if (model.weights_name, model.without_paths()) == same), "")


def _models_in_words(spec: ExperimentSpec) -> str:
    return f"a list of {', '.join(spec.models)}" if spec.lists_models else f"{spec.model.description} alone"


def _without_search_plans(spec: ExperimentSpec) -> ExperimentSpec:
    """Blanks the keys that choose which trainings are tried. They change the result of no training."""
    no_ranges: dict[str, Any] = {"space": {}, "sweep": None}
    optimizers = [optimizer.model_copy(update=no_ranges | {"start_lr": None}) for optimizer in spec.optimizers]
    blank = {"budget": 1.0, "min_seeds": MIN_RACE_SEEDS, "max_seeds": MIN_RACE_SEEDS, "tune_weight_decay": True}
    search = spec.search.model_copy(update=no_ranges | blank)
    return spec.model_copy(update={"optimizers": optimizers, "search": search})


def disagreements(one: ExperimentSpec, other: ExperimentSpec) -> Iterator[str]:
    """Describes each difference that keeps two experiments from being pooled. Their lists may differ."""
    if one.lists_models != other.lists_models:
        yield f"model is {_models_in_words(one)} in the first, and {_models_in_words(other)} in the second"
        return
    irrelevant = list(_IRRELEVANT_TO_POOLING)
    if not ("full" in one.modes and "full" in other.modes):
        irrelevant.append("search.tune_weight_decay")
    for key, first, second in _shared_differences(_settings(one), _settings(other)):
        if key not in irrelevant:
            yield f"{key} is {first} in the first, and {second} in the second"


def _settings(spec: ExperimentSpec) -> dict[str, Any]:
    """Returns the keys that are compared, with each extendable list as a mapping by name."""
    settings = spec.model_dump(mode="json", exclude=_IGNORED)  # type: ignore[arg-type]
    settings["model"] = [{"name": name} | model.without_paths() for name, model in spec.models.items()]
    if spec.lists_models:  # each has its own default
        del settings["train"]["clip"]
        for entry in settings["model"]:
            entry["train.clip"] = spec.for_model(entry["name"]).train.clip
    settings["metrics"] = [metric.portable for metric in spec.metrics or []]
    for entry in settings["strategies"]:
        if isinstance(entry, dict) and entry["sampler"]:  # an edit to its file shows when it decides otherwise
            entry["sampler"] = Path(entry["sampler"]).name
    settings["seeds"] = [] if spec.races else spec.seeds
    return settings | {key: _by_name(settings[key]) for key in _EXTENDABLE}


def _by_name(entries: list[Any]) -> dict[Any, Any]:
    return {entry["name"] if isinstance(entry, dict) else entry: entry for entry in entries}


def _shared_differences(one: dict[str, Any], other: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yields each key that differs, with both values. List entries that only one side has are skipped."""
    for key in one:
        if key in _EXTENDABLE:
            for name in [name for name in one[key] if name in other[key]]:
                yield from _differences(f"{key}.{name}".rstrip("."), one[key][name], other[key][name])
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
