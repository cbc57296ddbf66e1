"""Drives any of Optuna's samplers, through Optuna's ask-and-tell interface."""

import inspect
import math
import warnings
from typing import TYPE_CHECKING

from raybench.params import Params
from raybench.search.distributions import for_optuna
from raybench.search.problem import Problem
from raybench.search.samplers import MAX_ATTEMPTS, Sampler, random_start
from raybench.search.study import Trial

if TYPE_CHECKING:
    import optuna


class OptunaSampler(Sampler):
    """Its first `random_trials` are draws of the seed's stream. Optuna hears of a broken trial as an infinite loss."""

    def __init__(self, problem: Problem, sampler: "optuna.samplers.BaseSampler", random_trials: int) -> None:
        import optuna

        super().__init__(problem)
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._distributions = {key: for_optuna(values) for key, values in problem.space.items()}
        self._random_trials = random_trials
        self._asked: dict[int, optuna.Trial] = {}  # by our number
        self._is_exhausted = False
        self._study = optuna.create_study(sampler=sampler)
        # A sampler that has tried everything calls this, which Optuna allows only inside its own loop.
        self._study.stop = self._stop  # type: ignore[method-assign]

    def _stop(self) -> None:
        self._is_exhausted = True

    def ask(self, number: int) -> Params | None:
        """A model that can't be built is reported as the worst of results, at no charge, and another is asked for."""
        for _ in range(MAX_ATTEMPTS):
            if self._is_exhausted:
                return None
            drawn = self.problem.draw(number) if number < self._random_trials else None
            if drawn:
                self._study.enqueue_trial({key: drawn[key] for key in self.problem.space})
            with warnings.catch_warnings(action="ignore"):  # of experimental features, and of infinite losses
                asked = self._study.ask(self._distributions)
                params = drawn or dict(asked.params)
                if self.problem.allows(params):
                    self._asked[number] = asked
                    return params
                self._study.tell(asked, math.inf)
        return self.problem.draw(number)

    def tell(self, trial: Trial) -> None:
        self.tell_loss(trial.number, trial.loss)

    def tell_loss(self, number: int, loss: float) -> None:
        if number in self._asked:
            with warnings.catch_warnings(action="ignore"):
                self._study.tell(self._asked.pop(number), loss)

    def add(self, params: Params, loss: float) -> None:
        """Tells it of a trial that it didn't choose, unless that lies outside its space."""
        import optuna

        if all(self.problem.space[key].holds(value) for key, value in params.items()):
            distributions = {key: self._distributions[key] for key in params}
            self._study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=loss))


def own_sampler(problem: Problem, sampler_type: type, options: Params) -> OptunaSampler:
    """Builds a user's sampler. One that has a seed or a random start gets the search's, unless `options` say else."""
    accepted = inspect.signature(sampler_type).parameters
    usual: Params = {"seed": problem.seed, "n_startup_trials": random_start(problem)}
    arguments = {key: value for key, value in usual.items() if key in accepted} | options
    with warnings.catch_warnings(action="ignore"):
        sampler = sampler_type(**arguments)
    return OptunaSampler(problem, sampler, random_trials=int(arguments.get("n_startup_trials") or 0))
