"""What each optimizer starts from and what each mode tunes: the table's row, with the spec's changes."""

import logging
from dataclasses import dataclass

from raybench.errors import BadSpec, unknown
from raybench.optimizers import own
from raybench.optimizers.registry import OPTIMIZERS, OptimizerInfo, optimizer_info
from raybench.spec.base import Mode, Params, Value
from raybench.spec.experiment import ExperimentSpec, Optimizer, Sweep, TrainConfig
from raybench.spec.model import METHOD_KEYS, VOCABULARY_FILES, Generate
from raybench.spec.space import Range, Space

# These set what a budget means, or which other keys exist.
_FIXED = ("train.steps", "train.epochs", "train.evals", "model.family", "model.tokenizer")
_UNSEARCHABLE = (*_FIXED, *(f"model.{key}" for key in VOCABULARY_FILES))
# These decide which tokens the loss is measured on.
_CHANGES_THE_LOSS = ("model.vocabulary", "model.vocabulary_size", "model.max_target_tokens")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OptimizerEntry:
    """One of the spec's optimizers."""

    entry: Optimizer
    key: str  # of its entry in the spec
    row: str  # its name in the table
    method: OptimizerInfo
    whole_space: Space
    sweep: Sweep | None

    @property
    def untuned(self) -> Params:
        return self.method.defaults | {key: _typed(self.method, key, value) for key, value in self.entry.fixed.items()}

    def space(self, mode: Mode) -> Space:
        return {
            key: values for key, values in self.whole_space.items() if mode == "full" or (mode, key) == ("basic", "lr")
        }

    def where(self, key: str) -> str:
        """The spec's key that gave this one its range."""
        return f"{self.key}.space.{key}" if key in self.entry.space else f"search.space.{key}"


def _typed(method: OptimizerInfo, key: str, value: Value) -> Value:
    """1 and 1.0 are one rate, and must give one key."""
    return float(value) if type(value) is int and isinstance(method.defaults.get(key), float) else value


def optimizer_entries(spec: ExperimentSpec, *, load_classes: bool = True) -> list[OptimizerEntry]:
    """Without `load_classes`, a class of the user's own is taken to have every hyperparameter that the spec names."""
    found = [
        _contender(spec, entry, f"optimizers.{index}", load_classes) for index, entry in enumerate(spec.optimizers)
    ]
    anyones = [*{key: None for optimizer in found for key in optimizer.method.defaults}, *_section_keys(spec)]
    for key in spec.search.space:
        _check_key(spec, f"search.space.{key}", key, "hyperparameter of these optimizers", anyones)
    return found


def _contender(spec: ExperimentSpec, entry: Optimizer, where: str, load_class: bool) -> OptimizerEntry:
    _check_name(entry, where)
    if entry.constructor is None or load_class:
        row = _row(entry, where, spec.resources.hang_after)
        method = optimizer_info(row)
    else:
        row = entry.name
        named = [key for key in (*entry.fixed, *entry.space, *spec.search.space) if "." not in key]
        method = OptimizerInfo("Not loaded", entry.constructor, dict.fromkeys(named), {})
    for key in entry.fixed:
        if key not in method.defaults:
            raise BadSpec(f"{where}.fixed.{key}", unknown(f"hyperparameter of {entry.name}", key, method.defaults))
        if key in entry.space:
            raise BadSpec(f"{where}.fixed.{key}", f"{entry.name} has {key} in both fixed and space. Remove one.")
    for key in entry.space:
        valid = [*method.defaults, *_section_keys(spec)]
        _check_key(spec, f"{where}.space.{key}", key, f"hyperparameter of {entry.name}", valid)

    # The optimizer's own ranges come before the search's, and those before the table's.
    shared = {key: values for key, values in spec.search.space.items() if key in method.defaults or "." in key}
    space = {
        key: Range.model_validate({"choice": [_typed(method, key, value) for value in values.values]})
        if values.scale == "choice"
        else values
        for key, values in (method.space | shared | entry.space).items()
        if key not in entry.fixed
    }
    return OptimizerEntry(entry, where, row, method, space, entry.sweep or spec.search.sweep)


def _check_name(entry: Optimizer, where: str) -> None:
    if entry.constructor is None:
        if entry.name not in OPTIMIZERS:
            raise BadSpec(where, f"{unknown('optimizer', entry.name, OPTIMIZERS)} For your own, add `class`.")
    elif entry.name in OPTIMIZERS or entry.name == "untrained":
        raise BadSpec(f"{where}.name", f"{entry.name} is taken by a built-in. Give your class another name.")


def _row(entry: Optimizer, where: str, hang_after: float) -> str:
    if entry.constructor is None:
        return entry.name
    mentioned = [key for key in (*entry.fixed, *entry.space) if "." not in key]
    try:
        return own.register(entry.constructor, mentioned, hang_after=hang_after)
    except ValueError as error:
        raise BadSpec(f"{where}.class", f"{error}.") from None


def _section_keys(spec: ExperimentSpec) -> list[str]:
    sections = {"model": spec.model.valid_keys(), "train": TrainConfig.valid_keys(), "generate": Generate.valid_keys()}
    return [f"{name}.{key}" for name, keys in sections.items() for key in keys if f"{name}.{key}" not in _UNSEARCHABLE]


def _check_key(spec: ExperimentSpec, where: str, key: str, kind: str, valid: list[str]) -> None:
    if key in _UNSEARCHABLE:
        raise BadSpec(where, f"{key} must be the same for all trials. Run an experiment for each value.")
    if key not in valid:
        alike = [name for name in valid if ("." in name) == ("." in key) or name.endswith(f".{key}")]
        raise BadSpec(where, unknown("key" if "." in key else kind, key, alike))
    if key in _CHANGES_THE_LOSS and spec.search.objective == "loss":
        raise BadSpec(
            where, "this changes what the loss is measured on. Set search.objective to a metric such as bleu."
        )


def check_decoding(spec: ExperimentSpec, entries: list[OptimizerEntry]) -> None:
    """Warns of `generate` keys that nothing will read."""
    searched = {key for optimizer in entries for mode in spec.modes for key in optimizer.space(mode)}
    if "generate.method" not in searched:
        idle = spec.generate.idle | {
            key: method
            for method, keys in METHOD_KEYS.items()
            for key in keys
            if f"generate.{key}" in searched and method != spec.generate.method
        }
        for key, method in idle.items():
            log.warning("generate.%s has no effect unless generate.method is %s.", key, method)
    attends = getattr(spec.model, "attention", "none") != "none" or "model.attention" in searched
    if not attends and (spec.generate.coverage_penalty or "generate.coverage_penalty" in searched):
        log.warning("generate.coverage_penalty has no effect, since it needs an LSTM with attention.")


def check_modes(spec: ExperimentSpec, entries: list[OptimizerEntry]) -> None:
    for optimizer in entries:
        for mode in spec.modes:
            if mode != "default" and not optimizer.space(mode):
                remedy = "Free lr" if "lr" in optimizer.entry.fixed else "Give it `space: {lr: {log: [low, high]}}`"
                raise BadSpec(
                    optimizer.key,
                    f"this leaves mode {mode} nothing to tune in {optimizer.entry.name}. "
                    f"{remedy}, or use `modes: [default]`.",
                )


def warn_of_ranges(spec: ExperimentSpec, entries: list[OptimizerEntry]) -> None:
    """Warns of ranges that no search uses, or that make a comparison unfair."""
    given = {key for space in (spec.search.space, *(entry.space for entry in spec.optimizers)) for key in space}
    tuned = {key for optimizer in entries for mode in spec.modes for key in optimizer.space(mode)}
    if idle := sorted(given - tuned):
        log.warning("No search tunes %s. Mode basic tunes lr alone, and mode full the rest.", ", ".join(idle))
    for key in spec.search.space.keys() & tuned:
        if all(key in optimizer.entry.space for optimizer in entries if key in optimizer.whole_space):
            log.warning("search.space.%s has no effect, since each optimizer's own range comes before it.", key)
    if spec.search.objective == "loss":
        if any(key.startswith("generate.") for key in tuned):
            log.warning(
                "Decoding is searched, but can't change the loss. Set search.objective to a metric such as bleu."
            )
        if "model.pretrained" in tuned:
            log.warning("Losses can be compared only if these pretrained models share their vocabulary.")
    if "train.batch_size" in tuned and spec.train.steps is not None:
        log.warning(
            "With train.steps, a trial with a larger train.batch_size reads more data for the same price. "
            "Give train.epochs to have all read the same."
        )
