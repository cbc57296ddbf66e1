"""What a strategy is given: a space, a budget, and the steps at which a trial can be judged."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from raybench.params import Params, Value
from raybench.results.rows import Prior
from raybench.search.learning_rate import RateSpace, rate_space
from raybench.spec.space import OPTIMIZER, Space, counts_for, in_effect, plain

ONLY_OPTIMIZER = ""  # stands for the optimizer of a search that is not joint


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

    # What is known before the first trial, by optimizer. Only `auto` reads these.
    priors: Mapping[str, Prior] = field(default_factory=dict)
    defaults: Mapping[str, Params] = field(default_factory=dict)  # the untuned values, under their plain keys
    margin: float = 0.01  # a gain in the objective that is not worth a trial
    decays: bool = False  # the learning rate changes during a training, so trials may change places late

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

    def rate_spaces(self) -> list[RateSpace]:
        """Returns the learning rates of each optimizer whose rate is tuned, with all else at its default."""
        return [space for space in map(self.rate_space_of, self._optimizers) if space]

    def defaults_without_rate(self) -> list[Params]:
        """Returns the untuned configuration of each optimizer that has no learning rate to tune."""
        return [self._untuned(name) for name in self._optimizers if self.rate_space_of(name) is None]

    @property
    def _optimizers(self) -> list[str]:
        return list(map(str, self.space[OPTIMIZER].values)) if OPTIMIZER in self.space else [ONLY_OPTIMIZER]

    def rate_space_of(self, optimizer: str) -> RateSpace | None:
        key = next((key for key in self.space if plain(key) == "lr" and counts_for(key, optimizer)), None)
        return rate_space(key, self.space[key], self.priors.get(optimizer), self._untuned(optimizer)) if key else None

    def _untuned(self, optimizer: str) -> Params:
        """Returns an optimizer's defaults. A range that leaves out its key's default starts from its middle."""
        defaults = self.defaults.get(optimizer, {}) | {OPTIMIZER: optimizer}
        params: Params = {}
        for key, values in self.space.items():
            if counts_for(key, optimizer):
                has_default = plain(key) in defaults and values.holds(defaults[plain(key)])
                params[key] = defaults[plain(key)] if has_default else values.at(0.5)
        number = 0
        while not self.allows(params):
            params |= {key: value for key, value in self.draw(number).items() if of_model(key) and key in params}
            number += 1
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
