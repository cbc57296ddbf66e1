"""Trials, and the budget that pays for them."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from raybench.results.rows import Status
from raybench.search.problem import Problem
from raybench.spec.base import Params
from raybench.spec.space import in_effect


@dataclass(eq=False)
class Trial:
    number: int
    params: Params
    length: int
    sweeps: bool = False  # it belongs to the rate sweep, not to the budget
    step: int = 0
    losses: dict[int, float] = field(default_factory=dict)  # the objective at each stop, signed so that lower is better
    status: Status | None = None  # None while it can still be trained further
    stops: list[int] = field(default_factory=list)  # the decision points that it is on its way to
    goes_on: Callable[["Trial"], bool] = lambda trial: True
    charged: int = 0

    @property
    def broken(self) -> bool:
        return self.status in ("diverged", "failed")

    @property
    def loss(self) -> float:
        return float("inf") if self.broken else self.losses[self.step]

    @property
    def rank(self) -> tuple[float, int]:
        """Sorts the best first. A tie goes to the earlier trial."""
        return self.loss, self.number


# A strategy yields each trial whose result it needs next, and is resumed once that trial is at rest.
Waits = Generator[Trial, None, None]


class Study:
    """A strategy's only way to spend.

    Training is charged in full when it is ordered. What a trial didn't use comes back when the strategy waits
    for it, and no sooner. So the balance, and every decision, is the same in whatever order results arrive.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.trials: list[Trial] = []
        self.orders: list[Trial] = []  # a trial for each order to train or prune, so that no one has to look for them
        self.charged = 0
        self.swept = 0
        self.balance = problem.budget
        self._sweeping = False

    @property
    def winner(self) -> Trial | None:
        completed = [trial for trial in self.trials if trial.status == "completed"]
        return min(completed, key=lambda trial: trial.rank, default=None)

    def begin_sweep(self, budget: int) -> None:
        self.balance, self._sweeping = budget, True

    def new(self, params: Params, length: int | None = None) -> Trial:
        self.trials.append(Trial(len(self.trials), in_effect(params), length or self.problem.full, self._sweeping))
        return self.trials[-1]

    def train(self, trial: Trial, stops: Sequence[int], goes_on: Callable[[Trial], bool] | None = None) -> None:
        """Orders training to each stop in turn. At all but the last, `goes_on` may prune the trial."""
        cost = stops[-1] - trial.charged
        assert trial.status is None and not trial.stops and 0 < cost <= self.balance
        self._charge(trial, cost)
        trial.stops = list(stops)
        self.orders.append(trial)
        if goes_on:
            trial.goes_on = goes_on

    def wait(self, *trials: Trial) -> Waits:
        for trial in trials:
            yield trial
            self._charge(trial, trial.step - trial.charged)

    def prune(self, *trials: Trial) -> None:
        for trial in trials:
            trial.status = trial.status or "pruned"
        self.orders += trials

    def _charge(self, trial: Trial, steps: int) -> None:
        trial.charged += steps
        self.balance -= steps
        if trial.sweeps:
            self.swept += steps
        else:
            self.charged += steps


Strategy = Callable[[Study], Waits]
