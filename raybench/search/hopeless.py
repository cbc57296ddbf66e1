"""Stops a trial early only where the curves so far show that it can't win."""

from collections.abc import Callable, Mapping
from functools import partial

from raybench.search.problem import Problem
from raybench.search.sequential import Pruner
from raybench.search.study import Trial

COMEBACK_FACTOR = 2.0  # a trial may make up this many times what any other has
LEADER_SHARE = 0.5  # it may also gain this much more than the leader still did
LEADER_SHARE_UNDER_DECAY = 2.0  # a high rate does much of its gaining when it decays
LEVELLED_OFF = 0.1  # a leader has levelled off if all that it still gains is under this share of its latest gain

Losses = Mapping[int, float]  # by step


def stops_of(problem: Problem) -> list[int]:
    """Returns the steps at which a trial is looked at: after about a ninth, a third, two thirds and all of it.

    A trial can end at any but the first. None comes before `search.first_rung`.
    """
    evaluations = len(problem.grid)
    earliest = min(problem.first_rung, evaluations)
    numbers = {max(round(evaluations * share), earliest) for share in (1 / 9, 1 / 3, 2 / 3, 1)}
    return [problem.grid[number - 1] for number in sorted(numbers)] if len(numbers) > 2 else [problem.full]


class HopelessPruner(Pruner):
    """Measures how far a trial lags behind the leader, which is the best full-length trial, at the same step.

    It stops the trial if no generous guess at its comeback would bring it within the margin. That takes a trend, so
    no trial ends at the first stop.
    """

    def __init__(self, problem: Problem) -> None:
        self.stops = stops_of(problem)
        self._margin = problem.margin
        self._leader_share = LEADER_SHARE_UNDER_DECAY if problem.decays else LEADER_SHARE
        self._completed: list[Trial] = []

    def tell(self, trial: Trial) -> None:
        if trial.status == "completed":
            self._completed.append(trial)

    def current_rule(self) -> Callable[[Trial], bool] | None:
        if not self._completed:
            return None
        leader = min(self._completed, key=lambda trial: trial.rank).losses
        return partial(self._may_win, leader, {stop: self._largest_comeback(stop) for stop in self.stops})

    def _largest_comeback(self, step: int) -> float:
        """Returns the largest lag at this step from which one full-length trial has overtaken another."""
        by_end = sorted(self._completed, key=lambda trial: trial.rank)
        largest = 0.0
        worst_of_better = by_end[0].losses[step]
        for trial in by_end:
            largest = max(largest, worst_of_better - trial.losses[step])
            worst_of_better = max(worst_of_better, trial.losses[step])
        return largest

    def _may_win(self, leader: Losses, comebacks: Losses, trial: Trial) -> bool:
        now, end = trial.step, self.stops[-1]
        if now == self.stops[0]:
            return True
        before = self.stops[self.stops.index(now) - 1]
        lag = trial.losses[now] - leader[now]
        closed = trial.losses[before] - leader[before] - lag
        leader_gain = leader[now] - leader[end]
        if leader_gain < LEVELLED_OFF * (leader[before] - leader[now]):
            closed = max(closed, trial.losses[before] - trial.losses[now])  # the leader will pull away no further
        guesses = (
            closed * (end - now) / (now - before),  # it goes on closing in at its latest pace
            COMEBACK_FACTOR * comebacks[now],
            self._leader_share * leader_gain,
        )
        overfitting = max(0.0, leader[end] - leader[now])  # the leader comes to meet it
        return lag <= self._margin + overfitting + max(guesses)


def expected_end(trial: Trial, leader: Trial | None) -> float:
    """Returns a trial's last loss. A pruned one is taken to end as far behind the leader as it was."""
    if trial.status != "pruned" or leader is None:
        return trial.loss
    return leader.loss + trial.loss - min(leader.losses[trial.step], trial.loss)
