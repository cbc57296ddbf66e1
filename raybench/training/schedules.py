"""Learning-rate schedules. Each is a function of the step, so a resumed training needs no state for it."""

import math
from collections.abc import Callable

from raybench.spec.experiment import Train

# (steps taken since the warm-up, steps from the warm-up's end to the training's) -> share of the rate
SCHEDULES: dict[str, Callable[[int, int], float]] = {
    "constant": lambda step, length: 1.0,
    "linear": lambda step, length: 1 - step / length,
    "cosine": lambda step, length: (1 + math.cos(math.pi * step / length)) / 2,
}


def share_of_rate(train: Train, step: int, length: int) -> float:
    """For the update that follows `step` earlier ones."""
    warmup = train.warmup_steps
    if step < warmup:
        return (step + 1) / warmup
    return SCHEDULES[train.schedule](step - warmup, length - warmup)
