"""Looks up a spec's built-in strategies, and imports and tries the user's samplers."""

from dataclasses import replace

from raybench.errors import BadSpec, first_line, unknown
from raybench.search.problem import Problem, quantile
from raybench.search.registry import STRATEGIES, StrategyInfo, of_sampler
from raybench.search.search import Search
from raybench.spec.experiment import ExperimentSpec
from raybench.user_code.loading import load

_TRIALS_TO_TRY = 4  # enough for a sampler to get past its random start


def check_strategy_names(spec: ExperimentSpec) -> None:
    """Refuses an unknown strategy, and a sampler under a name that is taken. It imports no code."""
    for index, entry in enumerate(spec.strategies):
        where = f"strategies.{index}"
        if entry.sampler is not None:
            if entry.name in (*STRATEGIES, "none"):
                raise BadSpec(f"{where}.name", f"{entry.name} is taken by a built-in. Give your sampler another name.")
        elif entry.name not in STRATEGIES:
            raise BadSpec(where, f"{unknown('strategy', entry.name, STRATEGIES)} For one of Optuna's, add `sampler`.")
        elif entry.options:
            raise BadSpec(f"{where}.options", f"only a sampler takes options, and {entry.name} is built in.")


def load_strategies(spec: ExperimentSpec) -> dict[str, StrategyInfo]:
    """Returns the spec's strategies by name."""
    check_strategy_names(spec)
    strategies = {}
    for index, entry in enumerate(spec.strategies):
        if entry.sampler is None:
            strategies[entry.name] = STRATEGIES[entry.name]
        else:
            sampler = _sampler_type(entry.sampler, f"strategies.{index}.sampler", spec.resources.hang_after)
            strategies[entry.name] = of_sampler(sampler, entry.options)
    return strategies


def _sampler_type(given: str | type, where: str, hang_after: float) -> type:
    from optuna.samplers import BaseSampler

    try:
        found = load(given, hang_after) if isinstance(given, str) else given
    except ValueError as error:
        raise BadSpec(where, f"{error}.") from None
    if not (isinstance(found, type) and issubclass(found, BaseSampler)):
        raise BadSpec(where, f"{given} is not a subclass of optuna.samplers.BaseSampler.")
    return found


def try_sampler(where: str, info: StrategyInfo, problem: Problem) -> None:
    """Runs a short search twice on made-up losses, and refuses a sampler that raises or doesn't repeat itself."""
    short = replace(problem, budget=_TRIALS_TO_TRY * problem.full, parallel=1)
    tried = []
    for _ in range(2):
        try:
            search = Search(info.strategy, short)
            search.advance(lambda trial: quantile(0, trial.number, "loss"))
        except Exception as error:
            problem_text = f"{type(error).__name__}: {first_line(error).removesuffix('.')}"
            raise BadSpec(where, f"its sampler failed in a test search ({problem_text}). Check its options.") from None
        tried.append([trial.params for trial in search.study.trials])
    if tried[0] != tried[1]:
        raise BadSpec(
            where,
            "its sampler proposed other trials when it was run again, so a search could not be resumed. "
            "Give its constructor an argument `seed`, and draw from that alone.",
        )
