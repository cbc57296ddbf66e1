"""The default strategy: tunes the learning rate from a prior, and then any other keys with Optuna's TPE."""

import math
import warnings
from dataclasses import replace

from raybench.params import Params
from raybench.search.hopeless import HopelessPruner, expected_end
from raybench.search.learning_rate import Bracket, RateSpace
from raybench.search.optuna_sampler import OptunaSampler
from raybench.search.problem import Problem
from raybench.search.samplers import Sampler
from raybench.search.sequential import sequential
from raybench.search.study import AwaitedTrials, Study, Trial
from raybench.spec.space import OPTIMIZER, Space, log

RATE_TRIALS = 5  # after these, a rate that is bracketed gives way to the other keys
RATE_REACH = 3  # how many times above and below the tuned rate the other keys may move it
RANDOM_START = 3  # with no rate to tune, TPE takes over after this many trials
FLAT_TRIALS = 6  # a search of all keys is flat once this many in a row have ended within the margin of the best


def auto(study: Study) -> AwaitedTrials:
    yield from sequential(study, AutoSampler, HopelessPruner)
    study.is_flat = study.remaining >= study.problem.full and study.winner is not None


class _RateSearch:
    """The search for one optimizer's rate."""

    def __init__(self, space: RateSpace, margin: float) -> None:
        self.space = space
        self.losses: dict[float, float] = {}  # by rate. That of a pruned trial is an estimate
        self.running: dict[int, float] = {}  # the rates, by trial number
        self._margin = margin

    @property
    def bracket(self) -> Bracket:
        return Bracket(self.space, self.losses, self._margin)

    @property
    def priority(self) -> tuple[bool, float]:
        """Sorts the optimizers of a joint search: they take turns until each is bracketed, and then the best leads."""
        if self.bracket.is_closed:
            return True, min(self.losses.values())
        return False, len(self.losses) + len(self.running)


class AutoSampler(Sampler):
    """It never reads the budget. An optimizer whose rate is fixed begins with one trial at its defaults."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._rates = [_RateSearch(space, problem.margin) for space in problem.rate_spaces()]
        self._untuned = problem.defaults_without_rate()  # the first trials
        self._untuned_losses: list[float] = []
        rate_keys = {OPTIMIZER, *(search.space.key for search in self._rates)}
        self._has_other_keys = not self._rates or bool(problem.space.keys() - rate_keys)
        self._tpe: OptunaSampler | None = None
        self._tpe_losses: list[float] = []
        self._leader: Trial | None = None

    def parallel(self, number: int) -> int:
        """A bracket needs its first two rates whatever their results, so they may fill two slots."""
        return max(self.problem.parallel, 2 if self._rates and number < 2 else 1)

    def ask(self, number: int) -> Params | None:
        if number < len(self._untuned):
            return self._untuned[number]
        if self._tpe is None:
            params = self._next_rate(number)
            if params or not self._has_other_keys or any(search.running for search in self._rates):
                return params
            self._tpe = self._start_tpe()
        return None if self._is_flat() else self._tpe.ask(number)

    def _next_rate(self, number: int) -> Params | None:
        for search in sorted(self._rates, key=lambda search: search.priority):
            bracket = search.bracket
            has_had_enough = bracket.is_closed and len(search.losses) + len(search.running) >= RATE_TRIALS
            rate = None if self._has_other_keys and has_had_enough else bracket.next_rate(search.running.values())
            if rate:
                search.running[number] = rate
                return search.space.params(rate)
        return None

    def _start_tpe(self) -> OptunaSampler:
        from optuna.samplers import TPESampler

        problem = self.problem
        with warnings.catch_warnings(action="ignore"):
            sampler = TPESampler(n_startup_trials=0, multivariate=True, seed=problem.seed)
        random_trials = 0 if self._rates else max(RANDOM_START, problem.parallel)
        tpe = OptunaSampler(replace(problem, space=problem.space | self._near_tuned_rates()), sampler, random_trials)
        for params, loss in zip(self._untuned, self._untuned_losses, strict=False):  # some may still be running
            tpe.add(params, loss)
        for search in self._rates:
            for rate, loss in search.losses.items():
                tpe.add(search.space.params(rate), loss)
        return tpe

    def _near_tuned_rates(self) -> Space:
        """Returns a narrow range for each learning rate. Optimizers that share its key get one that covers them all."""
        ends: dict[str, list[float]] = {}
        for search in self._rates:
            space = search.space
            if not space.choices and min(search.losses.values(), default=math.inf) < math.inf:
                tuned = min(search.losses, key=search.losses.__getitem__)
                reach = (tuned / RATE_REACH, tuned * RATE_REACH)
                ends.setdefault(space.key, []).extend(space.nearest(math.log10(rate)) for rate in reach)
        return {key: log(min(rates), max(rates)) for key, rates in ends.items()}

    def _is_flat(self) -> bool:
        latest = self._tpe_losses[-FLAT_TRIALS:]
        if self._leader is None or len(latest) < FLAT_TRIALS:
            return False
        return max(latest) <= self._leader.loss + self.problem.margin

    def tell(self, trial: Trial) -> None:
        loss = expected_end(trial, self._leader)
        if trial.status == "completed" and (self._leader is None or trial.rank < self._leader.rank):
            self._leader = trial
        for search in self._rates:
            if trial.number in search.running:
                search.losses[search.running.pop(trial.number)] = loss
        if trial.number < len(self._untuned):
            self._untuned_losses.append(loss)
            if self._tpe:
                self._tpe.add(trial.params, loss)
        elif self._tpe:
            self._tpe.tell_loss(trial.number, loss)
            self._tpe_losses.append(loss)
