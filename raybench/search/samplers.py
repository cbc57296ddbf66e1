"""Samplers choose configurations, and may learn from the results."""

from typing import Any

from raybench.search.ledger import Trial
from raybench.search.problem import Problem
from raybench.spec.base import Params
from raybench.spec.space import Range

# What a sampler is told of a diverged trial. NaN would be dropped, and the region tried again.
PENALTY = 1e9


class Sampler:
    """Draws from the seed's stream, and learns nothing."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def ask(self, number: int) -> Params:
        return self.problem.draw(number)

    def tell(self, trial: Trial) -> None:
        pass


def random_start(problem: Problem) -> int:
    """How many trials TPE draws at random: a third of the budget, from 2 to 10, and never all of it.

    Optuna's own 10 would make a budget of 10 a random search.
    """
    trainings = problem.budget // problem.full
    return max(1, min(max(2, round(trainings / 3)), 10, trainings - 1))


class Tpe(Sampler):
    """Ray Tune's `OptunaSearch`. Its random start is the first draws of the seed's stream."""

    def __init__(self, problem: Problem) -> None:
        import optuna
        from ray.tune.search.optuna import OptunaSearch

        super().__init__(problem)
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        start = max(random_start(problem), problem.parallel)  # trials that begin together have nothing to learn from
        self._searcher = OptunaSearch(
            {key: _distribution(values) for key, values in problem.space.items()},
            metric="loss",
            mode="min",
            sampler=optuna.samplers.TPESampler(n_startup_trials=0, seed=problem.seed),
            points_to_evaluate=[problem.draw(number) for number in range(start)],
        )

    def ask(self, number: int) -> Params:
        suggestion = self._searcher.suggest(str(number))
        assert isinstance(suggestion, dict)
        return {key: suggestion[key] for key in self.problem.space}

    def tell(self, trial: Trial) -> None:
        self._searcher.on_trial_complete(str(trial.number), {"loss": min(trial.loss, PENALTY)})


def _distribution(values: Range) -> Any:
    from optuna import distributions

    if values.scale == "choice":
        return distributions.CategoricalDistribution(values.values)
    low, high = values.bounds
    if values.scale == "int":
        return distributions.IntDistribution(int(low), int(high))
    return distributions.FloatDistribution(low, high, log=values.scale == "log")
