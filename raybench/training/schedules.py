"""Learning-rate schedules. All but one are functions of the step, so a resumed training needs no state for them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from raybench.spec.train import TrainConfig

PLATEAU = "raise_on_plateau"


@dataclass(frozen=True)
class Schedule:
    """A learning-rate schedule, with the description that `raybench list` prints."""

    about: str
    factor: Callable[[int, int, int], float]  # multiplies the learning rate, given (step, warm-up steps, length)
    warm_up: float = 0.0  # as a fraction of the length, where the spec gives no warm-up


def _constant(step: int, warm_up: int, length: int) -> float:
    return 1.0


def _linear(step: int, warm_up: int, length: int) -> float:
    return (length - step) / (length - warm_up)


def _cosine(step: int, warm_up: int, length: int) -> float:
    return (1 - math.cos(math.pi * _linear(step, warm_up, length))) / 2


def _inverse_sqrt(step: int, warm_up: int, length: int) -> float:
    return math.sqrt(max(1, warm_up) / (step + 1))


def _luong(about: str, parts: int, times: int) -> Schedule:
    """Returns a schedule that is constant until the last of `parts` equal parts of the training.

    That part is cut into `times` intervals, and the learning rate halves after each.
    """

    def factor(step: int, warm_up: int, length: int) -> float:
        start = length * (parts - 1) // parts
        return 0.5 ** (max(0, step - start) * times // (length - start))

    return Schedule(about, factor)


SCHEDULES: dict[str, Schedule] = {
    "constant": Schedule("The same learning rate throughout", _constant),
    "warmup": Schedule("Constant, after a warm-up", _constant, warm_up=0.1),
    "linear": Schedule("Falls in a straight line to 0", _linear),
    "cosine": Schedule("Falls along half a cosine to 0", _cosine),
    "inverse_sqrt": Schedule("Falls with the square root of the step, after a warm-up", _inverse_sqrt, warm_up=0.1),
    "luong5": _luong("Halves after each fifth of the second half", 2, 5),
    "luong10": _luong("Halves after each tenth of the second half", 2, 10),
    "luong234": _luong("Halves after each quarter of the last third", 3, 4),
    PLATEAU: Schedule("Rises by a fixed amount whenever the validation loss stalls", _constant),
}


def learning_rate_factor(train: TrainConfig, step: int, length: int) -> float:
    """Returns what the learning rate is multiplied by, in the update that follows `step` earlier ones."""
    schedule = SCHEDULES[train.schedule]
    if train.warmup_steps is not None:
        warm_up = train.warmup_steps
    elif train.warmup_ratio is not None:
        warm_up = math.ceil(train.warmup_ratio * length)
    else:
        warm_up = int(schedule.warm_up * length)
    if step < warm_up:
        return (step + 1) / warm_up
    return schedule.factor(step, warm_up, length)


@dataclass
class Plateau:
    """Counts the times that the validation loss went `patience` evaluations without a new best."""

    best: float = math.inf
    stalls: int = 0
    raises: int = 0

    def observe(self, loss: float, patience: int) -> None:
        self.stalls = 0 if loss < self.best else self.stalls + 1
        self.best = min(self.best, loss)
        if self.stalls == patience:
            self.stalls = 0
            self.raises += 1
