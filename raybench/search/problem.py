"""What a strategy is given: a space, a budget, and the steps at which a trial can be judged."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from raybench.params import Params, Value
from raybench.spec.space import Space, in_effect, plain


@dataclass(frozen=True)
class Problem:
    """One search's space, seed, budget and evaluation steps."""

    space: Space
    seed: int
    grid: list[int]  # the steps at which a full training is evaluated
    budget: int  # in optimizer steps
    eta: int = 3
    parallel: int = 1
    first_rung: int = 1  # as an evaluation's number
    # Says whether a model can be built with these values. At least one combination must pass.
    can_exist: Callable[[Params], bool] = lambda params: True

    @property
    def full(self) -> int:
        """The steps of a full training."""
        return self.grid[-1]

    @cached_property
    def rungs(self) -> list[int]:
        """The steps of evaluations `max(1, round(R / eta^k))`, for k from `floor(log_eta R)` down to 0."""
        evaluations = len(self.grid)
        depth = 1  # at least one early rung, if there is an early evaluation
        while self.eta ** (depth + 1) <= evaluations:
            depth += 1
        numbers = {max(1, round(evaluations / self.eta**k)) for k in range(depth + 1)}
        return [self.grid[number - 1] for number in sorted(numbers) if number >= min(self.first_rung, evaluations)]

    def lattice(self, key: str, count: int) -> list[Value]:
        """Returns the centres of `count` equal cells of a key's range.

        An integer that no model can have, such as some depths, is replaced by a neighbour.
        """
        values = self.space[key]
        centres = [values.at((index + 0.5) / count) for index in range(count)]
        if not (of_model(key) and values.scale == "int"):
            return centres
        others = [self.draw(number) for number in range(16)]
        low, high = values.bounds

        def nearest(centre: int) -> int:
            near = (value for value in (centre, centre + 1, centre - 1) if low <= value <= high)
            return next((value for value in near if any(self.allows(p | {key: value}) for p in others)), centre)

        return list(dict.fromkeys(nearest(centre) for centre in centres if isinstance(centre, int)))

    def draw(self, number: int) -> Params:
        """Returns the seed's random configuration with this number.

        Each key has a random stream of its own. So all searches with one seed have the same luck: they try the same
        learning rates whatever else they tune, and optimizers with different ranges try the same quantiles. A model
        that can't be built is drawn again, so the others keep their relative odds.
        """
        params = {key: values.at(quantile(self.seed, number, plain(key))) for key, values in self.space.items()}
        attempt = 0
        while not self.allows(params):
            attempt += 1
            for key in filter(of_model, self.space):
                params[key] = self.space[key].at(quantile(self.seed, number, f"{plain(key)} {attempt}"))
        return params

    def allows(self, params: Params) -> bool:
        """Returns whether a model can be built with this configuration."""
        return self.can_exist(in_effect(params))


def of_model(key: str) -> bool:
    """Returns whether the key belongs to the spec's `model` section."""
    return plain(key).startswith("model.")


def quantile(seed: int, number: int, key: str) -> float:
    """Returns a uniform number in [0, 1) that depends on the arguments alone."""
    bits = hashlib.blake2b(f"{seed} {number} {key}".encode(), digest_size=6).digest()
    return int.from_bytes(bits) / 2**48
