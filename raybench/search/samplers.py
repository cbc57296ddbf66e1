"""Samplers choose configurations, and may learn from the results."""

from typing import Any

from raybench.search.distributions import for_hyperopt, for_optuna
from raybench.search.problem import Problem
from raybench.search.study import Trial
from raybench.spec.base import Params, Value
from raybench.spec.space import Range

# What a sampler is told of a diverged trial. Optuna would drop a NaN, and HyperOpt would be drawn to it.
PENALTY = 1e30

_MOST_REFUSALS = 20


class Sampler:
    """Draws from the seed's stream, and learns nothing."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def ask(self, number: int) -> Params:
        return self.problem.draw(number)

    def tell(self, trial: Trial) -> None:
        pass


def random_start(problem: Problem) -> int:
    """How many trials are drawn at random: a third of the budget, from 2 to 10, and never all of it.

    Optuna's own 10, or HyperOpt's 20, would make a budget of 10 a random search. Trials that begin together
    have nothing to learn from, so there are at least `parallel`.
    """
    trainings = problem.budget // problem.full
    return max(problem.parallel, min(max(2, round(trainings / 3)), 10, trainings - 1))


def learning_caveat(problem: Problem) -> str | None:
    learned = problem.budget // problem.full - random_start(problem)
    if learned >= 2:
        return None
    return "TPE can choose at most one trial at this budget and search.parallel, so it is close to random search."


class _Learner(Sampler):
    """One of Ray Tune's searchers, whose random start is the first draws of the seed's stream."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._start = [problem.draw(number) for number in range(random_start(problem))]
        self._names: dict[int, str] = {}  # under which the searcher knows each open trial that it chose
        self._searcher = self._create([{key: params[key] for key in problem.space} for params in self._start])

    def _create(self, start: list[Params]) -> Any:
        raise NotImplementedError

    def _read(self, values: Range, suggested: Any) -> Value:
        return suggested  # type: ignore[no-any-return]

    def ask(self, number: int) -> Params:
        """A model that can't exist is reported as the worst of results, at no charge, and another is asked for."""
        for attempt in range(_MOST_REFUSALS):
            name = self._names[number] = f"{number} {attempt}"
            suggestion = self._searcher.suggest(name)
            if number < len(self._start):
                return self._start[number]
            params = {key: self._read(values, suggestion[key]) for key, values in self.problem.space.items()}
            if self.problem.allows(params):
                return params
            self._tell_broken(self._names.pop(number))
        return self.problem.draw(number)

    def tell(self, trial: Trial) -> None:
        if name := self._names.pop(trial.number, None):
            if trial.broken:
                self._tell_broken(name)
            else:
                self._tell(name, trial)

    def _tell(self, name: str, trial: Trial) -> None:
        self._searcher.on_trial_complete(name, {"loss": min(trial.loss, PENALTY)})

    def _tell_broken(self, name: str) -> None:
        self._searcher.on_trial_complete(name, {"loss": PENALTY})


class Tpe(_Learner):
    def _create(self, start: list[Params]) -> Any:
        import optuna
        from ray.tune.search.optuna import OptunaSearch

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        return OptunaSearch(
            {key: for_optuna(values) for key, values in self.problem.space.items()},
            metric="loss",
            mode="min",
            sampler=optuna.samplers.TPESampler(n_startup_trials=0, seed=self.problem.seed),
            points_to_evaluate=start,
        )


class PrunedTpe(Tpe):
    """Losses at different rungs can't be compared. Optuna ranks a pruned trial by its rung, and only then its loss."""

    def _tell(self, name: str, trial: Trial) -> None:
        if trial.status == "completed":
            super()._tell(name, trial)
        else:
            self._tell_pruned(name, trial.step, trial.loss)

    def _tell_broken(self, name: str) -> None:
        self._tell_pruned(name, 0, PENALTY)

    def _tell_pruned(self, name: str, rung: int, loss: float) -> None:
        self._searcher.on_trial_result(name, {"loss": loss, "training_iteration": rung})
        self._searcher.on_trial_complete(name)


class HyperOpt(_Learner):
    def _create(self, start: list[Params]) -> Any:
        from ray.tune.search.hyperopt import HyperOptSearch

        space = {key: for_hyperopt(key, values) for key, values in self.problem.space.items()}
        return HyperOptSearch(space, "loss", "min", start, n_initial_points=0, random_state_seed=self.problem.seed)

    def _read(self, values: Range, suggested: Any) -> Value:
        if values.scale == "choice":
            return super()._read(values, suggested)
        low, high = values.bounds
        return (int if values.scale == "int" else float)(min(max(suggested, low), high))
