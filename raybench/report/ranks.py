"""Average ranks, which compare across datasets whose scores have different scales."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from scipy.stats import rankdata

from raybench.report.evidence import Arm, Evidence
from raybench.report.table import Entry, Number, Table, spread
from raybench.report.verdicts import strategy_arms

Options = Mapping[str, list[Arm]]  # the arms at one position of these lists are ranked against one another


class Ranking(NamedTuple):
    means: dict[str, float]  # by option
    seeds: int


def rankings(evidence: Evidence, options: Options, split: str = "test") -> dict[str, Ranking]:
    """For each dataset with a seed on which all the options have finished, and some gave a model."""
    found = {}
    for dataset in evidence.datasets:
        contests, seeds = [], set()
        for arms in zip(*options.values(), strict=True):
            scores = [evidence.scores(dataset, arm, split=split) for arm in arms]
            for seed in evidence.seeds:
                losses = [-evidence.sign * each[seed] if seed in each else math.inf for each in scores]
                if min(losses) < math.inf and all(seed in evidence.searches(dataset, arm) for arm in arms):
                    contests.append(rankdata(losses).tolist())
                    seeds.add(seed)
        if contests:
            means = map(fmean, zip(*contests, strict=True))
            found[dataset] = Ranking(dict(zip(options, means, strict=True)), len(seeds))
    return found


def optimizers(evidence: Evidence) -> Table:
    options = {optimizer: [evidence.arm(optimizer)] for optimizer in evidence.rivals()}
    searched = f", as searched by {evidence.strategy}" * (evidence.mode != "default")
    return _table(evidence, "optimizer", options, f"in mode {evidence.mode}{searched}")


def strategies(evidence: Evidence) -> Table:
    options = {strategy: strategy_arms(evidence, strategy) for strategy in evidence.strategies}
    return _table(evidence, "strategy", options, f"for each optimizer in mode {evidence.tuned_mode}")


def _table(evidence: Evidence, kind: str, options: Options, at: str) -> Table:
    found = rankings(evidence, options) if len(options) > 1 else {}
    rows: list[list[Entry]] = []
    for name in options if found else []:
        each = [ranking.means[name] for ranking in found.values()]
        fewest = min(ranking.seeds for ranking in found.values())
        rows.append([name, *(Number(rank, ".2f") for rank in each), spread(each, ".2f"), fewest])
    about = (
        f"Ranks by test {evidence.metric} within each dataset and seed, {at}. 1 is best, ties share a rank, and a "
        "search without a model is last. A dataset's column is the mean over seeds. The average is the mean ± the "
        "sample standard deviation over datasets, and seeds is the fewest that any of them has."
    )
    header, signatures = [kind, *found, "average", "seeds"], evidence.signatures([evidence.metric])
    return evidence.table(f"{kind}_ranks", None, f"Average rank of each {kind}", header, rows, about, signatures)
