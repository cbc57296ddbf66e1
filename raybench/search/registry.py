"""The registry of search strategies. The listing, the error messages, the report and the contract tests read it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from raybench.params import AUTO, Params
from raybench.search import grid, halving
from raybench.search.auto import auto
from raybench.search.optuna_sampler import own_sampler
from raybench.search.problem import Problem
from raybench.search.samplers import HyperOpt, PrunedTpe, Sampler, Tpe, learning_caveat
from raybench.search.sequential import AshaPruner, Pruner, sequential
from raybench.search.study import Strategy

PLAIN_RANDOM = "random"  # the strategy that the others are measured against


@dataclass(frozen=True)
class StrategyInfo:
    """A strategy, and what the report must know in order to read its trials."""

    about: str  # for `raybench list`
    strategy: Strategy
    learns: bool = False  # it chooses configurations by earlier results, so they are no fair sample of the space
    draws_at_random: bool = True  # every configuration comes from `Problem.draw`, so replay needs no space for it
    has_random_start: bool = False  # it learns only after `samplers.random_start` trials
    prunes: bool = False  # it ends some trials early
    halves: bool = False  # at `Problem.rungs`, it keeps only the best 1/eta
    restarts: bool = False  # it trains in rounds, each of which starts the best trials again
    revisits: bool = False  # it trains a trial further after it has paid for later ones
    caveat: Callable[[Problem], str | None] = lambda problem: None  # returns a warning to give before it runs


def _sequential(sampler: type[Sampler], pruner: type[Pruner]) -> Strategy:
    return partial(sequential, make_sampler=sampler, make_pruner=pruner)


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
    AUTO: StrategyInfo(
        "Brackets the learning rate from a measured prior, and stops when more trials can't gain the margin",
        auto,
        learns=True,
        draws_at_random=False,
        prunes=True,
    ),
    PLAIN_RANDOM: StrategyInfo("Random configurations, each trained to the end", _sequential(Sampler, Pruner)),
    "grid": StrategyInfo(
        "The finest grid that the budget pays for", grid.grid, draws_at_random=False, caveat=grid.grid_caveat
    ),
    "tpe": StrategyInfo(
        "Optuna's tree-structured Parzen estimator",
        _sequential(Tpe, Pruner),
        learns=True,
        draws_at_random=False,
        has_random_start=True,
        caveat=learning_caveat,
    ),
    "hyperopt": StrategyInfo(
        "HyperOpt's tree-structured Parzen estimator",
        _sequential(HyperOpt, Pruner),
        learns=True,
        draws_at_random=False,
        has_random_start=True,
        caveat=learning_caveat,
    ),
    "asha": StrategyInfo(
        "Random configurations, stopped early when they trail those before",
        _sequential(Sampler, AshaPruner),
        prunes=True,
        halves=True,
        caveat=_asha_caveat,
    ),
    "tpe_asha": StrategyInfo(
        "Optuna's configurations, stopped early as in asha",
        _sequential(PrunedTpe, AshaPruner),
        learns=True,
        draws_at_random=False,
        has_random_start=True,
        prunes=True,
        halves=True,
        caveat=_asha_caveat,
    ),
    "successive_halving": StrategyInfo(
        "Many short trials, of which each rung's best go on",
        halving.successive_halving,
        prunes=True,
        halves=True,
        revisits=True,
        caveat=_rung_caveat,
    ),
    "hyperband": StrategyInfo(
        "Brackets of successive halving, from bold to cautious",
        halving.hyperband,
        prunes=True,
        halves=True,
        revisits=True,
        caveat=halving.hyperband_caveat,
    ),
    "restart_halving": StrategyInfo(
        "The better half of each round starts again, for twice as long",
        halving.restart_halving,
        prunes=True,
        restarts=True,
        caveat=halving.restart_caveat,
    ),
}

# The strategies whose trials are whole learning curves, and a fair sample of their space.
UNBIASED = tuple(name for name, info in STRATEGIES.items() if not (info.prunes or info.learns))


def of_sampler(sampler: type, options: Params) -> StrategyInfo:
    """Returns the strategy that trains the configurations of an Optuna sampler, each to the end."""
    make_sampler = partial(own_sampler, sampler_type=sampler, options=options)
    strategy = partial(sequential, make_sampler=make_sampler, make_pruner=Pruner)
    return StrategyInfo("An Optuna sampler", strategy, learns=True, draws_at_random=False)


def described(name: str) -> StrategyInfo:
    """Tells how to read a recorded search. A name that isn't built in is a user's sampler, which is never imported."""
    return STRATEGIES.get(name) or of_sampler(object, {})
