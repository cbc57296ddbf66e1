"""Samplers choose configurations, and may learn from the results."""

from typing import Any

from raybench.params import Params, Value
from raybench.search.distributions import for_hyperopt, for_optuna
from raybench.search.problem import Problem
from raybench.search.study import Trial
from raybench.spec.space import Range

# The loss that a sampler is given for a diverged trial. Optuna would drop a NaN, and HyperOpt would be drawn to it.
PENALTY = 1e30

MAX_ATTEMPTS = 20  # at a configuration whose model can be built


class Sampler:
    """The random sampler, and the base of the others. It draws from the seed's stream, and learns nothing."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def ask(self, number: int) -> Params | None:
        """Returns the configuration of the trial with this number, or None if it has nothing to try for now."""
        return self.problem.draw(number)

    def parallel(self, number: int) -> int:
        """Returns how many trials may be running once this one has started."""
        return self.problem.parallel

    def tell(self, trial: Trial) -> None:
        """Takes in the result of a finished trial."""
        pass


def random_start(problem: Problem) -> int:
    """Returns how many trials are drawn at random: a third of the budget, from 2 to 10, and never all of it.

    Optuna's own 10, or HyperOpt's 20, would make a budget of 10 a random search. Trials that begin together have
    nothing to learn from, so there are at least `parallel`.
    """
    trainings = problem.budget // problem.full
    return max(problem.parallel, min(max(2, round(trainings / 3)), 10, trainings - 1))


def learning_caveat(problem: Problem) -> str | None:
    """Returns a warning if the budget leaves TPE fewer than two trials to choose."""
    learned = problem.budget // problem.full - random_start(problem)
    if learned >= 2:
        return None
    return "TPE can choose at most one trial at this budget and search.parallel, so it is close to random search."


class _TuneSampler(Sampler):
    """Wraps one of Ray Tune's searchers, whose first trials are the first draws of the seed's stream."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._initial = [problem.draw(number) for number in range(random_start(problem))]
        self._names: dict[int, str] = {}  # by trial number: the searcher's id for each unfinished trial that it chose
        self._searcher = self._create([{key: params[key] for key in problem.space} for params in self._initial])

    def _create(self, initial: list[Params]) -> Any:
        """Returns the searcher, set to suggest the `initial` configurations first."""
        raise NotImplementedError

    def _to_value(self, values: Range, suggested: Any) -> Value:
        return suggested  # type: ignore[no-any-return]

    def ask(self, number: int) -> Params:
        """Returns the searcher's next suggestion.

        A model that can't be built is reported as the worst of results, at no charge, and another is asked for.
        """
        for attempt in range(MAX_ATTEMPTS):
            name = self._names[number] = f"{number} {attempt}"
            suggestion = self._searcher.suggest(name)
            if number < len(self._initial):
                return self._initial[number]
            params = {key: self._to_value(values, suggestion[key]) for key, values in self.problem.space.items()}
            if self.problem.allows(params):
                return params
            self._tell_broken(self._names.pop(number))
        return self.problem.draw(number)

    def tell(self, trial: Trial) -> None:
        name = self._names.pop(trial.number, None)
        if name:
            if trial.broken:
                self._tell_broken(name)
            else:
                self._tell(name, trial)

    def _tell(self, name: str, trial: Trial) -> None:
        self._searcher.on_trial_complete(name, {"loss": min(trial.loss, PENALTY)})

    def _tell_broken(self, name: str) -> None:
        self._searcher.on_trial_complete(name, {"loss": PENALTY})


class Tpe(_TuneSampler):
    """Optuna's TPE."""

    def _create(self, initial: list[Params]) -> Any:
        import optuna
        from ray.tune.search.optuna import OptunaSearch

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        return OptunaSearch(
            {key: for_optuna(values) for key, values in self.problem.space.items()},
            metric="loss",
            mode="min",
            sampler=optuna.samplers.TPESampler(n_startup_trials=0, seed=self.problem.seed),
            points_to_evaluate=initial,
        )


class PrunedTpe(Tpe):
    """Optuna's TPE for a search that stops trials early.

    Losses at different rungs can't be compared, so Optuna ranks a pruned trial by its rung, and only then by its loss.
    """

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


class HyperOpt(_TuneSampler):
    """HyperOpt's TPE."""

    def _create(self, initial: list[Params]) -> Any:
        from ray.tune.search.hyperopt import HyperOptSearch

        space = {key: for_hyperopt(key, values) for key, values in self.problem.space.items()}
        return HyperOptSearch(space, "loss", "min", initial, n_initial_points=0, random_state_seed=self.problem.seed)

    def _to_value(self, values: Range, suggested: Any) -> Value:
        if values.scale == "choice":
            return super()._to_value(values, suggested)
        low, high = values.bounds
        clamped = min(max(suggested, low), high)
        return int(clamped) if values.scale == "int" else float(clamped)
