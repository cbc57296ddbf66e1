"""Average ranks, which can be compared across datasets whose scores have different scales."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from raybench.report.evidence import Arm, Evidence
from raybench.report.formats import Column, Entry, Header, Number, Table, spread
from raybench.report.labels import metric_label
from raybench.report.statistics import average_ranks


class Ranking(NamedTuple):
    """The options' ranks on one dataset."""

    mean_ranks: dict[str, float]  # by option
    seeds: int  # how many seeds were ranked


def rankings(evidence: Evidence, options: Mapping[str, list[Arm]], split: str = "test") -> dict[str, Ranking]:
    """Ranks the options on each dataset. The arms at the same position of their lists are ranked against one another.

    A seed counts if all those arms have finished on it and one gave a model. A dataset with no such seed is left out.
    """
    by_dataset = {}
    for dataset in evidence.datasets:
        rank_lists = []
        ranked_seeds = set()
        for arms in zip(*options.values(), strict=True):
            scores = [evidence.scores(dataset, arm, split=split) for arm in arms]
            for seed in evidence.seeds:
                losses = [-evidence.sign * by_seed[seed] if seed in by_seed else math.inf for by_seed in scores]
                if min(losses) < math.inf and all(_has_ended(evidence, dataset, arm, seed) for arm in arms):
                    rank_lists.append(average_ranks(losses))
                    ranked_seeds.add(seed)
        if rank_lists:
            mean_ranks = {name: fmean(ranks[index] for ranks in rank_lists) for index, name in enumerate(options)}
            by_dataset[dataset] = Ranking(mean_ranks, len(ranked_seeds))
    return by_dataset


def _has_ended(evidence: Evidence, dataset: str, arm: Arm, seed: int) -> bool:
    """An arm whose search had no winner is not in its dataset's race, and is last on each of the race's seeds."""
    is_out_of_race = evidence.is_raced(dataset) and not evidence.cells(dataset, arm)
    return is_out_of_race or seed in evidence.searches(dataset, arm)


def optimizers(evidence: Evidence) -> Table:
    """Builds the table of each optimizer's average rank."""
    options = {optimizer: [evidence.arm(optimizer)] for optimizer in evidence.optimizers_in(evidence.mode)}
    conditions = f"in mode {evidence.mode}"
    if evidence.mode != "default":
        conditions += f", as searched by {evidence.strategy}"
    return _table(evidence, "optimizer", options, conditions)


def strategies(evidence: Evidence) -> Table:
    """Builds the table of each strategy's average rank."""
    evidence = evidence.tuning
    options = {strategy: evidence.strategy_arms(strategy) for strategy in evidence.strategies}
    return _table(evidence, "strategy", options, f"for each optimizer in mode {evidence.tuned_mode}")


def _table(evidence: Evidence, question: str, options: Mapping[str, list[Arm]], conditions: str) -> Table:
    by_dataset = rankings(evidence, options) if len(options) > 1 else {}
    rows: list[list[Entry]] = []
    if by_dataset:
        fewest_seeds = min(ranking.seeds for ranking in by_dataset.values())
        for name in options:
            ranks = [ranking.mean_ranks[name] for ranking in by_dataset.values()]
            rows.append([name, *(Number(rank, ".2f") for rank in ranks), spread(ranks, ".2f"), fewest_seeds])
    metric = metric_label(evidence).name
    note = (
        f"Ranks by test {metric} within each dataset and seed, {conditions}. 1 is best, ties share a rank, "
        "and a search without a model is last. A dataset's column is the mean over seeds. The average is the mean ± "
        "the sample standard deviation over datasets, and seeds is the fewest that any of them has."
    )
    header: Header = [question, *(Column(dataset, dataset) for dataset in by_dataset)]
    header += [Column("average", "Average ↓"), "seeds"]
    title = f"Average rank of each {question}"
    return evidence.table(f"{question}_ranks", None, title, header, rows, note, [evidence.metric])
