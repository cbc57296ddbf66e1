"""Every search strategy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from raybench.search import grid, halving
from raybench.search.problem import Problem
from raybench.search.pruners import AshaPruner, Pruner
from raybench.search.samplers import HyperOpt, PrunedTpe, Sampler, Tpe, learning_caveat
from raybench.search.sequential import sequential
from raybench.search.study import Strategy


@dataclass(frozen=True)
class StrategyInfo:
    about: str
    strategy: Strategy
    draws_at_random: bool  # every configuration comes from the seed's stream
    caveat: Callable[[Problem], str | None] = lambda problem: None  # what a user should hear before it runs


def _pair(sampler: type[Sampler], stopper: type[Pruner]) -> Strategy:
    return partial(sequential, sampler_type=sampler, stopper_type=stopper)


def _rung_caveat(problem: Problem) -> str | None:
    if len(problem.rungs) < 2:
        return "There is no rung before the last evaluation, so no trial is stopped early."
    if problem.budget < 1.5 * problem.full:
        return "At a budget under 1.5, there is next to nothing for early stopping to choose from."
    return None


def _asha_caveat(problem: Problem) -> str | None:
    if problem.parallel > 1 and 3 * problem.parallel * problem.full > problem.budget:
        return (
            f"ASHA can't stop its first {problem.parallel} trials, which start together and take over a third of "
            "its budget. Lower search.parallel, or it will look like random search."
        )
    return _rung_caveat(problem)


STRATEGIES: dict[str, StrategyInfo] = {
    "random": StrategyInfo("Random configurations, each trained to the end", _pair(Sampler, Pruner), True),
    "grid": StrategyInfo("The finest grid that the budget pays for", grid.grid, False, grid.grid_caveat),
    "tpe": StrategyInfo("Optuna's tree-structured Parzen estimator", _pair(Tpe, Pruner), False, learning_caveat),
    "hyperopt": StrategyInfo(
        "HyperOpt's tree-structured Parzen estimator", _pair(HyperOpt, Pruner), False, learning_caveat
    ),
    "asha": StrategyInfo(
        "Random configurations, stopped early when they trail those before",
        _pair(Sampler, AshaPruner),
        True,
        _asha_caveat,
    ),
    "tpe_asha": StrategyInfo(
        "Optuna's configurations, stopped early as in asha", _pair(PrunedTpe, AshaPruner), False, _asha_caveat
    ),
    "successive_halving": StrategyInfo(
        "Many short trials, of which each rung's best go on", halving.successive_halving, True, _rung_caveat
    ),
    "hyperband": StrategyInfo(
        "Brackets of successive halving, from bold to cautious", halving.hyperband, True, halving.hyperband_caveat
    ),
    "restart_halving": StrategyInfo(
        "The better half of each round starts again, for twice as long",
        halving.restart_halving,
        True,
        halving.restart_caveat,
    ),
}
