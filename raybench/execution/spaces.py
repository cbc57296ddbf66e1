"""What each optimizer starts from and what each mode tunes: the table's row, with the spec's changes."""

import logging
from collections.abc import Iterator

from raybench.errors import BadSpec, unknown
from raybench.optimizers.table import OPTIMIZERS
from raybench.spec.base import Params
from raybench.spec.experiment import Experiment, Mode, Optimizer
from raybench.spec.space import Space

log = logging.getLogger(__name__)


def untuned(optimizer: Optimizer) -> Params:
    defaults = OPTIMIZERS[optimizer.name].defaults
    # 1 and 1.0 are one rate, and must give one key.
    return defaults | {
        key: float(value) if type(value) is int and isinstance(defaults[key], float) else value
        for key, value in optimizer.fixed.items()
    }


def space_for(spec: Experiment, optimizer: Optimizer, mode: Mode) -> Space:
    """The optimizer's own ranges come before the search's, and those before the table's."""
    method = OPTIMIZERS[optimizer.name]
    shared = {key: values for key, values in spec.search.space.items() if key in method.defaults}
    whole = {
        key: values for key, values in (method.space | shared | optimizer.space).items() if key not in optimizer.fixed
    }
    return {key: values for key, values in whole.items() if mode == "full" or (mode, key) == ("basic", "lr")}


def check_keys(spec: Experiment) -> None:
    for index, optimizer in enumerate(spec.optimizers):
        valid = OPTIMIZERS[optimizer.name].defaults
        for part, keys in (("fixed", optimizer.fixed), ("space", optimizer.space)):
            for key in keys:
                where = f"optimizers.{index}.{part}.{key}"
                if key not in valid:
                    raise BadSpec(where, unknown(f"hyperparameter of {optimizer.name}", key, valid))
                if key in optimizer.fixed and key in optimizer.space:
                    raise BadSpec(where, f"{key} is both fixed and searched. Remove one.")
    anyones = {key: None for optimizer in spec.optimizers for key in OPTIMIZERS[optimizer.name].defaults}
    for key in spec.search.space:
        if key not in anyones:
            raise BadSpec(f"search.space.{key}", unknown("hyperparameter of these optimizers", key, anyones))


def check_modes(spec: Experiment) -> None:
    for index, optimizer in enumerate(spec.optimizers):
        for mode in spec.modes:
            if mode != "default" and not space_for(spec, optimizer, mode):
                raise BadSpec(
                    f"optimizers.{index}.fixed",
                    f"this leaves mode {mode} nothing to tune in {optimizer.name}. Free lr, or use `modes: [default]`.",
                )
    given = {key for space in (spec.search.space, *(o.space for o in spec.optimizers)) for key in space}
    tuned = {key for optimizer in spec.optimizers for mode in spec.modes for key in space_for(spec, optimizer, mode)}
    if idle := sorted(given - tuned):
        log.warning("No search tunes %s. Mode basic tunes lr alone, and mode full the rest.", ", ".join(idle))


def extremes(spec: Experiment, optimizer: Optimizer) -> Iterator[tuple[str, Params]]:
    """Each end of each range, and each fixed value, with the key that set it."""
    index = spec.optimizers.index(optimizer)
    for key, value in untuned(optimizer).items():
        if key in optimizer.fixed:
            yield f"optimizers.{index}.fixed.{key}", {key: value}
    for key, values in space_for(spec, optimizer, "full").items():
        where = f"optimizers.{index}.space.{key}" if key in optimizer.space else f"search.space.{key}"
        for value in values.values:
            yield where, {key: value}
