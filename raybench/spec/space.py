"""Search spaces: a range for each key."""

import math
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, model_serializer, model_validator

from raybench.params import Params, Value
from raybench.spec.base import Many, refuse_unknown

Scale = Literal["log", "linear", "int", "choice"]
SCALES: tuple[Scale, ...] = get_args(Scale)


class Range(BaseModel):
    """The values of one key, written as `{log: [low, high]}`, or with `linear` or `int`, or as `{choice: [a, b]}`."""

    model_config = ConfigDict(frozen=True)

    scale: Scale
    values: Many[Value]

    @model_validator(mode="before")
    @classmethod
    def _from_one_key(cls, value: Any) -> Any:
        if not isinstance(value, dict) or len(value) != 1:
            raise ValueError("write a range as {log: [low, high]}, or with linear, int or choice")
        [(scale, values)] = value.items()
        if scale not in SCALES:
            raise refuse_unknown("scale", scale, SCALES, at=str(scale))
        return {"scale": scale, "values": values}

    @model_serializer
    def _to_one_key(self) -> dict[str, list[Value]]:
        return {self.scale: self.values}

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if any(isinstance(value, float) and not math.isfinite(value) for value in self.values):
            raise ValueError(f"{self.values} must be finite")
        if self.scale == "choice":
            if not self.values or len(set(self.values)) < len(self.values):
                raise ValueError(f"a choice needs at least one value, and each only once, not {self.values}")
            return self
        kinds = (int,) if self.scale == "int" else (int, float)
        if len(self.values) != 2 or any(type(value) not in kinds for value in self.values):
            numbers = "whole numbers" if self.scale == "int" else "numbers"
            raise ValueError(f"{self.scale} needs two {numbers}, [low, high], not {self.values}")
        low, high = self.bounds
        if low >= high:
            raise ValueError(f"the range {self.values} is empty: its first number must be below its second")
        if self.scale == "log" and low <= 0:
            raise ValueError(f"a log range can't start at {low:g}: start above 0, or use linear")
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = self.values
        assert isinstance(low, int | float) and isinstance(high, int | float)
        return low, high

    def __str__(self) -> str:
        shown = [f"{value:g}" if isinstance(value, float) else str(value) for value in self.values]
        return "/".join(shown) if self.scale == "choice" else " to ".join(shown)

    @property
    def size(self) -> float:
        """The number of values, which is infinite for a continuous range."""
        if self.scale == "choice":
            return len(self.values)
        return self.bounds[1] - self.bounds[0] + 1 if self.scale == "int" else math.inf

    def holds(self, value: object) -> bool:
        if self.scale == "choice":
            return value in self.values
        low, high = self.bounds
        return isinstance(value, int | float) and low <= value <= high

    def at(self, quantile: float) -> Value:
        """Returns the value at a quantile from 0 to 1. Uniform quantiles give the range's own distribution."""
        if self.scale == "choice":
            return self.values[min(int(quantile * len(self.values)), len(self.values) - 1)]
        low, high = self.bounds
        if self.scale == "int":
            return int(min(low + int(quantile * (high - low + 1)), high))
        value = low * (high / low) ** quantile if self.scale == "log" else low + quantile * (high - low)
        return float(min(max(value, low), high))


Space = dict[str, Range]

# In a joint search, this key chooses one of the spec's optimizers, and `sgd:lr` counts only where sgd is chosen.
OPTIMIZER = "optimizer"


def joined(spaces: dict[str, Space]) -> Space:
    """Merges the optimizers' spaces for a joint search. A key becomes `name:key` unless all give it the same range."""
    space = {OPTIMIZER: Range.model_validate({"choice": list(spaces)})}
    for name, own in spaces.items():
        for key, values in own.items():
            shared = all(other.get(key) == values for other in spaces.values())
            space[key if shared else f"{name}:{key}"] = values
    return space


def plain(key: str) -> str:
    """Returns a joint search's key without its optimizer: `lr` for `sgd:lr`."""
    return key.rpartition(":")[2]


def counts_for(key: str, optimizer: Value) -> bool:
    """Tells whether a joint search's key applies when this optimizer is chosen."""
    return key.rpartition(":")[0] in ("", optimizer)


def in_effect(params: Params) -> Params:
    """Returns the values that apply to the chosen optimizer, under their plain keys."""
    return {plain(key): value for key, value in params.items() if counts_for(key, params.get(OPTIMIZER))}


def log(low: float, high: float) -> Range:
    return Range.model_validate({"log": [low, high]})


def linear(low: float, high: float) -> Range:
    return Range.model_validate({"linear": [low, high]})
