"""Every search strategy."""

from dataclasses import dataclass
from functools import partial

from raybench.search.halving import successive_halving
from raybench.search.ledger import Strategy
from raybench.search.samplers import Sampler, Tpe
from raybench.search.sequential import sequential
from raybench.search.stoppers import Asha, Stopper


@dataclass(frozen=True)
class Entry:
    about: str
    strategy: Strategy


def _pair(sampler: type[Sampler], stopper: type[Stopper]) -> Strategy:
    return partial(sequential, sampler_type=sampler, stopper_type=stopper)


STRATEGIES: dict[str, Entry] = {
    "random": Entry("Random configurations, each trained to the end", _pair(Sampler, Stopper)),
    "tpe": Entry("Optuna's tree-structured Parzen estimator", _pair(Tpe, Stopper)),
    "asha": Entry("Random configurations, stopped early when they trail those before", _pair(Sampler, Asha)),
    "successive_halving": Entry("Many short trials, of which each rung's best go on", successive_halving),
}
