"""Judges whether early stopping is safe, which it is if the models that end best already lead at the rungs."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from raybench.search.curves import CurveSet

# A first rung is safe if halving from it loses at most this share of the top-5% models, and its ranking
# agrees at least this well with the final one. Without the second, a few curves would often pass by luck.
TOLERATED_LOSS = 0.25
LEAST_CORRELATION = 0.5
ENOUGH_CURVES = 40  # with fewer, the answer is only a hint


class Rung(NamedTuple):
    """How well the ranking at one rung predicts the final one."""

    evaluation: int  # counted from 1
    step: int
    correlation: float  # Spearman's, between the ranking here and the final one. NaN if either is all ties
    stopped: float  # the share of the top-5% models that are outside the best 1/eta here
    lost: float  # the share that halving loses, at this rung or a later one, if it starts here


def examine(task: CurveSet, grid: list[int], rungs: list[int], eta: int) -> list[Rung]:
    """Returns the statistics of each rung before the last."""
    finals = np.array([curve.final for curve in task.curves])
    top = finals <= task.target
    losses = [np.array([curve.at(step) for curve in task.curves]) for step in rungs[:-1]]
    # Ties are broken at random. By position, a file sorted by its results would look safer than it is.
    shuffled = np.random.default_rng(0).permutation(len(finals))

    def lost_at(rounds: list[np.ndarray]) -> float:
        survivors = shuffled
        for at_rung in rounds:
            survivors = survivors[np.argsort(at_rung[survivors], kind="stable")][
                : max(len(survivors) // eta, top.sum())
            ]
        return float(1 - top[survivors].sum() / top.sum())

    def correlation(at_rung: np.ndarray) -> float:
        varied = len(set(at_rung)) > 1 and len(set(finals)) > 1
        return float(stats.spearmanr(at_rung, finals).statistic) if varied else math.nan

    return [
        Rung(
            evaluation=grid.index(step) + 1,
            step=step,
            correlation=correlation(losses[index]),
            stopped=lost_at(losses[index : index + 1]),
            lost=lost_at(losses[index:]),
        )
        for index, step in enumerate(rungs[:-1])
    ]


def first_safe(rungs: list[Rung]) -> Rung | None:
    """Returns the earliest rung from which halving is safe, or None."""
    return next((rung for rung in rungs if rung.lost <= TOLERATED_LOSS and rung.correlation >= LEAST_CORRELATION), None)
