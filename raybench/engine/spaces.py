"""Works out each optimizer's hyperparameters and search space, from its registry entry and the spec's changes."""

from collections.abc import Iterator
from dataclasses import dataclass

from raybench.errors import BadSpec, unknown
from raybench.models.config import FromPretrainedConfig, Lora
from raybench.optimizers import own
from raybench.optimizers.registry import OPTIMIZERS, OptimizerInfo, optimizer_info
from raybench.params import Params, Value
from raybench.spec.base import Mode
from raybench.spec.experiment import ExperimentSpec, Optimizer, Sweep
from raybench.spec.huggingface_keys import in_our_terms
from raybench.spec.model import METHOD_KEYS, Generate
from raybench.spec.space import Range, Space
from raybench.spec.train import TrainConfig

# These keys define what a budget means, so no search may vary them.
_BUDGET_KEYS = ("train.steps", "train.epochs", "train.evals")
_AROUND_DEFAULT = 100  # how far to either side of its default rate the range of a user's optimizer reaches


@dataclass(frozen=True)
class OptimizerEntry:
    """One of the spec's optimizers, merged with what the registry knows about it."""

    entry: Optimizer  # as the spec has it
    spec_key: str  # where the spec has it, as in "optimizers.0"
    row: str  # its name in the registry. For a user's class, the name holds a fingerprint of the code
    info: OptimizerInfo
    whole_space: Space  # what mode `full` tunes
    sweep: Sweep | None
    given_keys: frozenset[str]  # those whose range is the spec's own

    @property
    def untuned(self) -> Params:
        """The hyperparameters of mode `default`: the registry's defaults, with the spec's fixed values."""
        return self.info.defaults | {key: _typed(self.info, key, value) for key, value in self.entry.fixed.items()}

    def space(self, mode: Mode) -> Space:
        """Returns the ranges that a mode tunes."""
        if mode == "full":
            return dict(self.whole_space)
        if mode == "basic" and "lr" in self.whole_space:
            return {"lr": self.whole_space["lr"]}
        return {}

    def range_key(self, key: str) -> str:
        """Returns the spec's key that gives `key` its range, for an error message."""
        return f"{self.spec_key}.space.{key}" if key in self.entry.space else f"search.space.{key}"


def _typed(info: OptimizerInfo, key: str, value: Value) -> Value:
    """Turns an int into a float where the default is one, so that `lr: 1` and `lr: 1.0` give the same stored key."""
    return float(value) if type(value) is int and isinstance(info.defaults.get(key), float) else value


def with_searched_adapter(spec: ExperimentSpec) -> ExperimentSpec:
    """Turns LoRA on if its keys are searched and no model has it, so that all modes and the priors are of LoRA."""
    keys = [key for space in (spec.search.space, *(entry.space for entry in spec.optimizers)) for key in space]
    is_searched = "full" in spec.modes and any(key.startswith("model.lora.") for key in keys)
    if not is_searched or any(model.adapter for model in spec.models.values()):
        return spec
    models = {
        name: model.model_copy(update={"lora": Lora()}) if isinstance(model, FromPretrainedConfig) else model
        for name, model in spec.models.items()
    }
    return spec.model_copy(update={"models": models})


def optimizer_entries(spec: ExperimentSpec, *, load_classes: bool = True) -> list[OptimizerEntry]:
    """Checks the spec's optimizers and search spaces, and returns an entry for each optimizer.

    Without `load_classes`, a user's class is not imported, and is taken to have every hyperparameter in the spec.
    """
    optimizers = [
        _optimizer_entry(spec, entry, f"optimizers.{index}", load_classes)
        for index, entry in enumerate(spec.optimizers)
    ]
    hyperparameters = dict.fromkeys(key for optimizer in optimizers for key in optimizer.info.defaults)
    valid = [*hyperparameters, *_section_keys(spec)]
    for key in spec.search.space:
        _check_key(spec, f"search.space.{key}", key, "hyperparameter of these optimizers", valid)
    return optimizers


def _optimizer_entry(spec: ExperimentSpec, entry: Optimizer, where: str, load_class: bool) -> OptimizerEntry:
    _check_name(entry, where)
    if entry.constructor is None or load_class:
        registry_name = _registry_name(entry, where, spec.resources.hang_after)
        info = optimizer_info(registry_name)
    else:
        registry_name = entry.name
        named = [key for key in (*entry.fixed, *entry.space, *spec.search.space) if "." not in key]
        default_rate: Params = {"lr": 1.0}  # only the class can show that it has none
        info = OptimizerInfo("Not loaded", entry.constructor, dict.fromkeys(named) | default_rate, {})
    for key in entry.fixed:
        if key not in info.defaults:
            problem = in_our_terms(key) or unknown(f"hyperparameter of {entry.name}", key, info.defaults)
            raise BadSpec(f"{where}.fixed.{key}", problem)
        if key in entry.space:
            raise BadSpec(f"{where}.fixed.{key}", f"{entry.name} has {key} in both fixed and space. Remove one.")
    for key in entry.space:
        valid = [*info.defaults, *_section_keys(spec)]
        _check_key(spec, f"{where}.space.{key}", key, f"hyperparameter of {entry.name}", valid)

    # The optimizer's own ranges come before the search's, and those before the registry's.
    shared = {key: values for key, values in spec.search.space.items() if key in info.defaults or "." in key}
    given = shared | entry.space
    space = {}
    for key, values in (_usual_space(spec, entry, info, given) | given).items():
        if key in entry.fixed:
            continue
        if values.scale == "choice":
            values = Range.model_validate({"choice": [_typed(info, key, value) for value in values.values]})
        space[key] = values
    _check_start(entry, where, space.get("lr") if "lr" in given else None)
    return OptimizerEntry(entry, where, registry_name, info, space, entry.sweep or spec.search.sweep, frozenset(given))


def _usual_space(spec: ExperimentSpec, entry: Optimizer, info: OptimizerInfo, given: Space) -> Space:
    """Returns the registry's ranges. A user's class with a `start_lr`, or no range, gets one around its start."""
    if entry.constructor is None:
        decays = info.weight_decays if spec.search.tune_weight_decay else None
        return info.space | ({"weight_decay": decays} if decays else {})
    rate = entry.start_lr or info.defaults.get("lr")
    if (given and not entry.start_lr) or not isinstance(rate, int | float) or rate <= 0:
        return {}
    return {"lr": Range.model_validate({"log": [rate / _AROUND_DEFAULT, rate * _AROUND_DEFAULT]})}


def _check_start(entry: Optimizer, where: str, given: Range | None) -> None:
    if entry.start_lr is None:
        return
    if "lr" in entry.fixed:
        raise BadSpec(f"{where}.start_lr", f"{entry.name} has a fixed lr, so no search starts anywhere. Remove one.")
    if given and given.scale != "choice" and not given.holds(entry.start_lr):
        raise BadSpec(f"{where}.start_lr", f"this is outside the range of lr, {given}. Change one of them.")


def _check_name(entry: Optimizer, where: str) -> None:
    if entry.constructor is None:
        if entry.name not in OPTIMIZERS:
            raise BadSpec(where, f"{unknown('optimizer', entry.name, OPTIMIZERS)} For your own, add `class`.")
    elif entry.name in OPTIMIZERS or entry.name == "untrained":
        raise BadSpec(f"{where}.name", f"{entry.name} is taken by a built-in. Give your class another name.")


def _registry_name(entry: Optimizer, where: str, hang_after: float) -> str:
    """Returns an optimizer's name in the registry. A user's class is imported and registered first."""
    if entry.constructor is None:
        return entry.name
    mentioned = [key for key in (*entry.fixed, *entry.space) if "." not in key]
    try:
        return own.register(entry.constructor, mentioned, hang_after=hang_after)
    except ValueError as error:
        raise BadSpec(f"{where}.class", f"{error}.") from None


def _section_keys(spec: ExperimentSpec) -> list[str]:
    """Returns the dotted keys of `model`, `train` and `generate` that a search may vary."""
    keys = [f"model.{key}" for key in spec.model.searchable_keys()]
    keys += [f"train.{key}" for key in TrainConfig.valid_keys()]
    keys += [f"generate.{key}" for key in Generate.valid_keys()]
    return [key for key in keys if key not in _BUDGET_KEYS]


def _check_key(spec: ExperimentSpec, where: str, key: str, kind: str, valid: list[str]) -> None:
    model_key = key.removeprefix("model.") if key.startswith("model.") else None
    if key in _BUDGET_KEYS or model_key in spec.model.fixed_keys():
        raise BadSpec(where, f"{key} must be the same for all trials. Run an experiment for each value.")
    if key not in valid and not (model_key and spec.model.takes_any_key):
        alike = [name for name in valid if ("." in name) == ("." in key) or name.endswith(f".{key}")]
        raise BadSpec(
            where, in_our_terms(key, in_section="." in key) or unknown("key" if "." in key else kind, key, alike)
        )
    if model_key in spec.model.loss_changing_keys and spec.search.objective == "loss":
        raise BadSpec(
            where, "this changes what the loss is measured on. Set search.objective to a metric such as bleu."
        )


def decoding_caveats(spec: ExperimentSpec, entries: list[OptimizerEntry]) -> Iterator[str]:
    """Yields a warning for each `generate` key that nothing will read."""
    searched = {key for optimizer in entries for mode in spec.modes for key in optimizer.space(mode)}
    if "generate.method" not in searched:
        unused = spec.generate.ignored_keys | {
            key: method
            for method, keys in METHOD_KEYS.items()
            for key in keys
            if f"generate.{key}" in searched and method != spec.generate.method
        }
        for key, method in unused.items():
            yield f"generate.{key} has no effect unless generate.method is {method}."
    model_keys = [key.removeprefix("model.") for key in searched if key.startswith("model.")]
    attends = spec.model.may_report_attention(model_keys)
    if not attends and (spec.generate.coverage_penalty or "generate.coverage_penalty" in searched):
        yield f"generate.coverage_penalty has no effect, since {spec.model.description} reports no attention weights."


def check_modes(spec: ExperimentSpec, entries: list[OptimizerEntry]) -> None:
    """Refuses a mode that has nothing to tune in some optimizer."""
    for optimizer in entries:
        for mode in spec.modes:
            if mode != "default" and not optimizer.space(mode):
                remedy = "Free lr" if "lr" in optimizer.entry.fixed else "Give it `space: {lr: {log: [low, high]}}`"
                raise BadSpec(
                    optimizer.spec_key,
                    f"this leaves mode {mode} nothing to tune in {optimizer.entry.name}. "
                    f"{remedy}, or use `modes: [default]`.",
                )


def range_caveats(spec: ExperimentSpec, entries: list[OptimizerEntry]) -> Iterator[str]:
    """Yields a warning for each range that no search uses, or that makes a comparison unfair."""
    given = {key for space in (spec.search.space, *(entry.space for entry in spec.optimizers)) for key in space}
    tuned = {key for optimizer in entries for mode in spec.modes for key in optimizer.space(mode)}
    unused = sorted(given - tuned)
    if unused:
        yield f"No search tunes {', '.join(unused)}. Mode basic tunes lr alone, and mode full the rest."
    for key in spec.search.space.keys() & tuned:
        if all(key in optimizer.entry.space for optimizer in entries if key in optimizer.whole_space):
            yield f"search.space.{key} has no effect, since each optimizer's own range comes before it."
    if spec.search.objective == "loss":
        if any(key.startswith("generate.") for key in tuned):
            yield ("Decoding is searched, but can't change the loss. Set search.objective to a metric such as bleu.")
        if f"model.{spec.model.weights_key}" in tuned:
            yield ("Losses can be compared only if these pretrained models share their vocabulary.")
    if "train.batch_size" in tuned and spec.train.steps is not None:
        yield (
            "With train.steps, a trial with a larger train.batch_size reads more data for the same price. "
            "Give train.epochs to have all read the same."
        )
