"""How a training's steps are counted.

A search counts *nominal* steps: those of the spec's batch size. Where the length is given in epochs, a trial with
another batch size takes its *own* number of optimizer steps through the same data, and costs the same.
"""

import math
from dataclasses import dataclass
from functools import cached_property


def steps_in(epochs: float, pairs: int, batch_size: int) -> int:
    """Returns the optimizer steps of that many epochs. An epoch may end on a short batch."""
    return max(1, round(epochs * math.ceil(pairs / batch_size)))


def evaluation_steps(steps: int, evals: int) -> list[int]:
    """Returns the steps at which a full training is evaluated: evenly spaced, and ending at its last."""
    count = min(evals, steps)
    return [steps * index // count for index in range(1, count + 1)]


@dataclass(frozen=True)
class StepScale:
    """Relates two counts of one full training, so that both fall at the same share of its data."""

    nominal: int
    own: int
    evals: int

    @cached_property
    def _evaluation_numbers(self) -> dict[int, int]:
        return {step: number for number, step in enumerate(evaluation_steps(self.nominal, self.evals), 1)}

    def own_step(self, nominal_step: int) -> int:
        """Converts a step. An evaluation falls on an evaluation, and several on one if the training is that short."""
        if nominal_step == 0:
            return 0
        number = self._evaluation_numbers.get(nominal_step)
        if number is None:
            return max(1, self.own * nominal_step // self.nominal)
        return max(1, self.own * number // len(self._evaluation_numbers))

    def evaluations(self, until: int) -> dict[int, int]:
        """Maps the nominal step of each evaluation to its own step, in a training that ends at nominal step `until`."""
        earlier = [step for step in self._evaluation_numbers if step < until]
        return {step: self.own_step(step) for step in [*earlier, until]}
