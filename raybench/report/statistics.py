"""The statistics behind the verdicts, as pure functions. tests/test_statistics.py checks them by simulation."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal, NamedTuple

import numpy as np
import numpy.typing as npt
from scipy import special

Verdict = Literal["better", "worse", "equivalent", "undecided"]

CONFIDENCE = 0.95
MOST_SEEDS = 1000  # that `more_seeds` considers


class Interval(NamedTuple):
    mean: float
    low: float
    high: float

    def __neg__(self) -> "Interval":
        return Interval(-self.mean, -self.high, -self.low)


def paired_interval(differences: Sequence[float], family: int = 1) -> Interval:
    """Student's interval for the mean of two or more differences.

    With Bonferroni's correction, the `family` intervals of one question all hold at once, however they depend on
    one another. Each pair has its own variance, so a noisy optimizer doesn't blur the others. A bootstrap would be
    far too narrow at three seeds, and a sign or permutation test could never decide with fewer than six.
    """
    return _interval(fmean(differences), stdev(differences), len(differences), family)


def _interval(mean: float, deviation: float, seeds: int, family: int) -> Interval:
    quantile = special.stdtrit(seeds - 1, 1 - (1 - CONFIDENCE) / (2 * family))
    half = float(quantile * deviation / math.sqrt(seeds))
    return Interval(mean, mean - half, mean + half)


def judge(gain: Interval, margin: float) -> Verdict:
    """A difference that is real, but surely within the margin, is no reason to choose: it is `equivalent`."""
    if -margin < gain.low and gain.high < margin:
        return "equivalent"
    return "better" if gain.low > 0 else "worse" if gain.high < 0 else "undecided"


def more_seeds(differences: Sequence[float], margin: float, family: int = 1) -> int | None:
    """How many more seeds would bring a verdict, if the mean and the deviation stayed as they are."""
    mean, deviation = fmean(differences), stdev(differences)
    counts = range(len(differences), MOST_SEEDS + 1)
    more = bisect_left(counts, True, key=lambda n: judge(_interval(mean, deviation, n, family), margin) != "undecided")
    return more if more < len(counts) else None


def expected_lowest(losses: Sequence[float]) -> npt.NDArray[np.float64]:
    """The expected lowest of 1, 2, ... n random draws: the mean over all subsets of each size, which is unbiased."""
    ordered, count = np.sort(losses), len(losses)
    above = np.arange(count - 1, -1, -1)
    chances = np.full(count, 1 / count)  # that each is a subset's lowest: C(above, size - 1) / C(count, size)
    expected = np.empty(count)
    for size in range(1, count + 1):
        expected[size - 1] = chances @ ordered
        chances *= np.maximum(above - size + 1, 0) * (size + 1) / (size * max(count - size, 1))
    return expected
