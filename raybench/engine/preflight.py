"""Tries the ends of every range before training starts, so that no trial is the first to meet an invalid value."""

import itertools
import math
from collections.abc import Iterator

from pydantic import ValidationError

from raybench.engine.spaces import OptimizerEntry
from raybench.errors import BadSpec, first_line, unknown
from raybench.models.config import Impossible
from raybench.optimizers.registry import OPTIMIZERS
from raybench.params import Params, Value
from raybench.patching import environment
from raybench.spec.recipe import Recipe
from raybench.spec.space import Range
from raybench.spec.validation_errors import explain
from raybench.training.schedules import SCHEDULES
from raybench.user_code.watchdog import Hung, call_with_timeout


def _values_to_try(values: Range) -> list[Value]:
    """Returns every choice, or else both ends and a value between them. For `int`, that is the lowest plus 1."""
    if values.scale == "choice":
        return values.values
    return [*values.values, values.bounds[0] + 1 if values.scale == "int" else values.at(1 / math.pi)]


def check_sections(optimizer: OptimizerEntry, recipe: Recipe) -> Iterator[str]:
    """Tries the ranges of `model`, `train` and `generate` keys, and yields a warning for each unusable choice.

    The model's keys depend on one another, so they are tried in every combination.
    """
    keys = [key for key in optimizer.whole_space if "." in key]
    model_keys = [key for key in keys if key.startswith("model.")]
    groups = [[key] for key in keys if key not in model_keys]
    if model_keys:
        groups.insert(0, model_keys)
    for group in groups:
        axes = {key: _values_to_try(optimizer.whole_space[key]) for key in group}
        points = [dict(zip(group, values, strict=True)) for values in itertools.product(*axes.values())]
        tried = [(params, _conflict(optimizer, recipe, params)) for params in points]
        if all(conflict for _, conflict in tried):
            raise BadSpec(optimizer.range_key(group[0]), f"no model of this space can exist: {tried[0][1]}")
        choice_keys = [key for key in group if optimizer.whole_space[key].scale == "choice"]
        for key in choice_keys:
            for value in axes[key]:
                conflicts = [conflict for params, conflict in tried if params[key] == value]
                if all(conflicts):
                    yield f"No trial will have {key} = {value}: {conflicts[0]}"


def _conflict(optimizer: OptimizerEntry, recipe: Recipe, params: Params) -> str | None:
    """Returns why these values can't go together, or None. A value that is invalid by itself raises BadSpec."""
    try:
        train = recipe.with_params(params).train
    except ValidationError as error:
        cause = explain(error)
        if isinstance(error.errors()[0].get("ctx", {}).get("error"), Impossible):
            return cause.problem
        where = optimizer.range_key(cause.key if cause.key in params else next(iter(params)))
        drawn = ", ".join(f"{key} = {value!r}" for key, value in params.items())
        whole = " Use int or choice for whole numbers." if "fractional" in cause.problem else ""
        raise BadSpec(where, f"a trial could draw {drawn}: {cause.problem}{whole}") from None
    if train.schedule not in SCHEDULES:
        raise BadSpec(optimizer.range_key("train.schedule"), unknown("schedule", train.schedule, SCHEDULES))
    train.check_warmup(recipe.steps, optimizer.range_key("train.warmup_steps"))
    return None


@environment({"PYTHONBREAKPOINT": "0"})  # a breakpoint in the user's optimizer is meant for real training
def check_optimizer(optimizer: OptimizerEntry, *, untuned: bool, hang_after: float = math.inf) -> float:
    """Steps the optimizer with each value to try, and returns its state's size as a multiple of the weights' size.

    `untuned` says whether it will also be used with none of its ranges.
    A class of the user's own may take `hang_after` seconds for each attempt.
    """
    from raybench.training.probe import OptimizerProbe, resumes_exactly

    info = optimizer.info
    name = optimizer.entry.name
    ranged = {key: values for key, values in optimizer.whole_space.items() if "." not in key}
    # A user's class may have no default for what is searched.
    baseline = info.defaults | {key: values.at(0.5) for key, values in ranged.items() if info.defaults[key] is None}
    baseline |= {key: value for key, value in optimizer.entry.fixed.items() if info.defaults[key] is None}

    what = f"Trying {name} on two small tensors"
    if optimizer.row in OPTIMIZERS:
        hang_after = math.inf
    else:
        # torch spends seconds on imports at its first optimizer step, which must not count as the user's hang.
        OptimizerProbe(OPTIMIZERS["sgd"], OPTIMIZERS["sgd"].defaults).steps(1)

    def attempt(where: str, values: Params, complaint: str, steps: int = 1) -> "OptimizerProbe":
        try:
            return call_with_timeout(lambda: OptimizerProbe(info, values).steps(*range(1, steps + 1)), what, hang_after)
        except (Exception, SystemExit) as error:
            raise BadSpec(where, f"{name} {complaint}: {first_line(error)}.") from None

    attempt(optimizer.spec_key, baseline, "can't take a step")
    for where, key, value in _hyperparameter_values(optimizer, ranged):
        # A user's class may have an int as the default of a float, as in `weight_decay=0`.
        int_kinds = (int,) if optimizer.row in OPTIMIZERS else (int, float)
        kinds = {float: (int, float), int: int_kinds, bool: (bool,)}.get(type(info.defaults[key]))
        if (kinds and type(value) not in kinds) or (isinstance(value, float) and not math.isfinite(value)):
            kind = "a whole number, from an int range" if kinds == (int,) else f"a number like {baseline[key]!r}"
            raise BadSpec(where, f"{name} can't have {key} = {value!r}: it must be {kind}.")
        probe = attempt(where, baseline | {key: value}, f"can't have {key} = {value!r}")
        is_finite = all(weight.isfinite().all() for weight in probe.weights)
        if key != "lr" and not is_finite:  # a high learning rate is allowed to diverge
            raise BadSpec(where, f"{name} can't have {key} = {value!r}: its first step gives NaN.")
    if untuned:
        attempt(optimizer.spec_key, optimizer.untuned, "can't run untuned. Fix what it has no default for")

    values = baseline | {key: optimizer.untuned[key] for key in optimizer.entry.fixed}
    if optimizer.row not in OPTIMIZERS:
        attempt(optimizer.spec_key, values, "fails within its first steps", steps=6)  # as many as `resumes_exactly`
        try:
            exact = call_with_timeout(lambda: resumes_exactly(info, values), what, hang_after)
        except (Hung, SystemExit) as error:
            raise BadSpec(
                f"{optimizer.spec_key}.class", f"{name} can't save and resume: {first_line(error)}."
            ) from None
        except Exception:  # as when it keeps a buffer on `self`, or a state that is no tensor
            exact = False
        if not exact:
            raise BadSpec(
                f"{optimizer.spec_key}.class",
                f"{name} doesn't resume exactly from its state_dict(), so a paused trial would go wrong. "
                "Keep all that it remembers in self.state or self.param_groups, as tensors, numbers and lists.",
            )
    return attempt(optimizer.spec_key, values, "can't take a step").state_per_weight()


def _hyperparameter_values(optimizer: OptimizerEntry, ranged: dict[str, Range]) -> Iterator[tuple[str, str, Value]]:
    """Yields each value to try, as the spec's key to blame, the hyperparameter's name and the value."""
    for key in optimizer.entry.fixed:
        yield f"{optimizer.spec_key}.fixed.{key}", key, optimizer.untuned[key]
    for key, values in ranged.items():
        for value in _values_to_try(values):
            yield optimizer.range_key(key), key, value
    if optimizer.sweep:
        where = f"{optimizer.spec_key}.sweep" if optimizer.entry.sweep else "search.sweep"
        if "lr" not in optimizer.info.defaults or "lr" in optimizer.entry.fixed:
            raise BadSpec(where, f"{optimizer.entry.name} has no free lr to sweep. Put `sweep` in the others' entries.")
        for value in optimizer.sweep.lr.values:
            yield where, "lr", value
