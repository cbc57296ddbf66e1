"""Tries every range at its ends, so that no trial is the first to meet a value that can't be."""

import itertools
import math
from collections.abc import Iterator

from pydantic import ValidationError

from raybench.engine.spaces import OptimizerEntry
from raybench.errors import BadSpec, first_line, unknown
from raybench.optimizers.registry import OPTIMIZERS
from raybench.optimizers.watchdog import Hung, call_with_timeout
from raybench.patching import environment
from raybench.spec.base import Params, Value
from raybench.spec.model import Impossible
from raybench.spec.recipe import Recipe
from raybench.spec.space import Range
from raybench.spec.validation_errors import explain
from raybench.training.schedules import SCHEDULES


def landmarks(values: Range) -> list[Value]:
    """Every choice. Or else the ends, and a value between them, which for `int` is of the other parity."""
    if values.scale == "choice":
        return values.values
    return [*values.values, values.bounds[0] + 1 if values.scale == "int" else values.at(1 / math.pi)]


def check_sections(optimizer: OptimizerEntry, recipe: Recipe) -> Iterator[str]:
    """The model's keys depend on one another, so they are tried in every combination. Yields what to warn of."""
    keys = [key for key in optimizer.whole_space if "." in key]
    together = [key for key in keys if key.startswith("model.")]
    for group in filter(None, [together, *([key] for key in keys if key not in together)]):
        axes = {key: landmarks(optimizer.whole_space[key]) for key in group}
        points = [dict(zip(group, values, strict=True)) for values in itertools.product(*axes.values())]
        tried = [(params, _obstacle(optimizer, recipe, params)) for params in points]
        if all(obstacle for _, obstacle in tried):
            raise BadSpec(optimizer.where(group[0]), f"no model of this space can exist: {tried[0][1]}")
        for key in (name for name in group if optimizer.whole_space[name].scale == "choice"):
            for value in axes[key]:
                obstacles = [obstacle for params, obstacle in tried if params[key] == value]
                if all(obstacles):
                    yield f"No trial will have {key} = {value}: {obstacles[0]}"


def _obstacle(optimizer: OptimizerEntry, recipe: Recipe, params: Params) -> str | None:
    """Why these values can't go together, if they can't. One that is bad by itself is refused."""
    try:
        train = recipe.with_params(params).train
    except ValidationError as error:
        cause = explain(error)
        if isinstance(error.errors()[0].get("ctx", {}).get("error"), Impossible):
            return cause.problem
        where = optimizer.where(cause.key if cause.key in params else next(iter(params)))
        drawn = ", ".join(f"{key} = {value!r}" for key, value in params.items())
        whole = " Use int or choice for whole numbers." if "fractional" in cause.problem else ""
        raise BadSpec(where, f"a trial could draw {drawn}: {cause.problem}{whole}") from None
    if train.schedule not in SCHEDULES:
        raise BadSpec(optimizer.where("train.schedule"), unknown("schedule", train.schedule, SCHEDULES))
    train.check_warmup(recipe.steps, optimizer.where("train.warmup_steps"))
    return None


@environment({"PYTHONBREAKPOINT": "0"})  # one in the user's optimizer is meant for a training
def check_optimizer(optimizer: OptimizerEntry, *, untuned: bool, hang_after: float = math.inf) -> float:
    """Lets the optimizer itself judge its values. Returns the size of its state, as a multiple of the weights'.

    `untuned` says whether it will also be used with none of its ranges.
    A class of the user's own may take `hang_after` seconds for each attempt.
    """
    from raybench.training.probe import OptimizerProbe, resumes_exactly

    method, name = optimizer.method, optimizer.entry.name
    ranged = {key: values for key, values in optimizer.whole_space.items() if "." not in key}
    # A class of one's own may have no default for what is searched.
    usual = method.defaults | {key: values.at(0.5) for key, values in ranged.items() if method.defaults[key] is None}
    usual |= {key: value for key, value in optimizer.entry.fixed.items() if method.defaults[key] is None}

    what = f"Trying {name} on two small tensors"
    if optimizer.row in OPTIMIZERS:
        hang_after = math.inf
    else:
        OptimizerProbe(OPTIMIZERS["sgd"], OPTIMIZERS["sgd"].defaults).steps(1)  # torch's first step imports for seconds

    def attempt(where: str, values: Params, complaint: str, steps: int = 1) -> "OptimizerProbe":
        try:
            return call_with_timeout(
                lambda: OptimizerProbe(method, values).steps(*range(1, steps + 1)), what, hang_after
            )
        except (Exception, SystemExit) as error:
            raise BadSpec(where, f"{name} {complaint}: {first_line(error)}.") from None

    attempt(optimizer.key, usual, "can't take a step")
    for where, key, value in _values(optimizer, ranged):
        whole = (int,) if optimizer.row in OPTIMIZERS else (int, float)  # others write `weight_decay=0`
        kinds = {float: (int, float), int: whole, bool: (bool,)}.get(type(method.defaults[key]))
        if (kinds and type(value) not in kinds) or (isinstance(value, float) and not math.isfinite(value)):
            kind = "a whole number, from an int range" if kinds == (int,) else f"a number like {usual[key]!r}"
            raise BadSpec(where, f"{name} can't have {key} = {value!r}: it must be {kind}.")
        probe = attempt(where, usual | {key: value}, f"can't have {key} = {value!r}")
        if key != "lr" and not all(weight.isfinite().all() for weight in probe.weights):  # a rate may just diverge
            raise BadSpec(where, f"{name} can't have {key} = {value!r}: its first step gives NaN.")
    if untuned:
        attempt(optimizer.key, optimizer.untuned, "can't run untuned. Fix what it has no default for")

    values = usual | {key: optimizer.untuned[key] for key in optimizer.entry.fixed}
    if optimizer.row not in OPTIMIZERS:
        attempt(optimizer.key, values, "fails within its first steps", steps=6)  # those that the next check takes
        try:
            exact = call_with_timeout(lambda: resumes_exactly(method, values), what, hang_after)
        except (Hung, SystemExit) as error:
            raise BadSpec(f"{optimizer.key}.class", f"{name} can't save and resume: {first_line(error)}.") from None
        except Exception:  # as when it keeps a buffer on `self`, or a state that is no tensor
            exact = False
        if not exact:
            raise BadSpec(
                f"{optimizer.key}.class",
                f"{name} doesn't resume exactly from its state_dict(), so a paused trial would go wrong. "
                "Keep all that it remembers in self.state or self.param_groups, as tensors, numbers and lists.",
            )
    return attempt(optimizer.key, values, "can't take a step").state_per_weight()


def _values(optimizer: OptimizerEntry, ranged: dict[str, Range]) -> Iterator[tuple[str, str, Value]]:
    for key in optimizer.entry.fixed:
        yield f"{optimizer.key}.fixed.{key}", key, optimizer.untuned[key]
    for key, values in ranged.items():
        for value in landmarks(values):
            yield optimizer.where(key), key, value
    if optimizer.sweep:
        where = f"{optimizer.key}.sweep" if optimizer.entry.sweep else "search.sweep"
        if "lr" not in optimizer.method.defaults or "lr" in optimizer.entry.fixed:
            raise BadSpec(where, f"{optimizer.entry.name} has no free lr to sweep. Put `sweep` in the others' entries.")
        for value in optimizer.sweep.lr.values:
            yield where, "lr", value
