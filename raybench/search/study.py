"""Trials, and the study that pays for them out of one search's budget.

A strategy is a generator function of a `Study`. It orders training, and yields each trial whose result it needs next:

    def one_random_trial(study: Study) -> AwaitedTrials:
        trial = study.new_trial(study.problem.draw(0))
        study.train(trial, [study.problem.full])
        yield from study.wait(trial)
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from raybench.params import Params
from raybench.results.rows import Status
from raybench.search.problem import Problem
from raybench.spec.space import in_effect


@dataclass(eq=False)
class Trial:
    """One configuration, as its strategy sees it. Steps are those of the spec's batch size."""

    number: int
    params: Params
    length: int  # the steps over which its learning-rate schedule runs
    in_sweep: bool = False  # it is charged to the learning-rate sweep, and not to the budget
    step: int = 0  # how far it has been trained
    losses: dict[int, float] = field(default_factory=dict)  # the objective by step, signed so that lower is better
    status: Status | None = None  # None while it can still be trained further
    stops: list[int] = field(default_factory=list)  # the steps ahead at which it is to be judged
    should_continue: Callable[["Trial"], bool] = lambda trial: True  # is asked at each stop but the last
    charged: int = 0  # steps

    @property
    def broken(self) -> bool:
        """Whether it diverged or failed."""
        return self.status in ("diverged", "failed")

    @property
    def loss(self) -> float:
        """Its latest loss, which is infinite if it is broken."""
        return float("inf") if self.broken else self.losses[self.step]

    @property
    def rank(self) -> tuple[float, int]:
        """A key that sorts the best trial first. A tie goes to the earlier trial."""
        return self.loss, self.number


AwaitedTrials = Generator[Trial, None, None]


class Study:
    """A search's trials and its budget. It is a strategy's only way to spend.

    Training is charged in full when it is ordered. What a trial didn't use is refunded when the strategy waits for it,
    and no sooner. So the remaining budget, and every decision, is the same in whatever order results arrive.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.trials: list[Trial] = []
        self.orders: list[Trial] = []  # the trial of each order to train or prune, in sequence
        self.charged = 0  # steps, to the budget
        self.swept = 0  # steps, to the learning-rate sweep
        self.remaining = problem.budget  # steps
        self.is_flat = False  # the strategy ended early, since more trials could not gain the margin
        self._in_sweep = False

    @property
    def winner(self) -> Trial | None:
        """The best trial that reached full length."""
        completed = [trial for trial in self.trials if trial.status == "completed"]
        return min(completed, key=lambda trial: trial.rank, default=None)

    def new_trial(self, params: Params, length: int | None = None) -> Trial:
        """Adds a trial, which costs nothing until it is trained. By default its schedule is a full training's."""
        trial = Trial(len(self.trials), in_effect(params), length or self.problem.full, self._in_sweep)
        self.trials.append(trial)
        return trial

    def train(self, trial: Trial, stops: Sequence[int], should_continue: Callable[[Trial], bool] | None = None) -> None:
        """Orders training up to each of these steps in turn. At all but the last, `should_continue` may prune it."""
        cost = stops[-1] - trial.charged
        assert trial.status is None, f"trial {trial.number} is {trial.status}, and can't be trained further"
        assert not trial.stops, f"trial {trial.number} is still being trained: wait for it first"
        assert 0 < cost <= self.remaining, f"this order costs {cost} steps, and {self.remaining} remain"
        self._charge(trial, cost)
        trial.stops = list(stops)
        self.orders.append(trial)
        if should_continue:
            trial.should_continue = should_continue

    def wait(self, *trials: Trial) -> AwaitedTrials:
        """Suspends the strategy, by `yield from`, until the training that was ordered for these trials has ended."""
        for trial in trials:
            yield trial
            self._charge(trial, trial.step - trial.charged)

    def prune(self, *trials: Trial) -> None:
        """Ends paused trials, which frees their checkpoints. Any that are left open end with the search."""
        for trial in trials:
            trial.status = trial.status or "pruned"
        self.orders += trials

    def begin_sweep(self, budget: int) -> None:
        """Charges all further trials to the learning-rate sweep, which may take `budget` steps."""
        self.remaining = budget
        self._in_sweep = True

    def _charge(self, trial: Trial, steps: int) -> None:
        trial.charged += steps
        self.remaining -= steps
        if trial.in_sweep:
            self.swept += steps
        else:
            self.charged += steps


Strategy = Callable[[Study], AwaitedTrials]
