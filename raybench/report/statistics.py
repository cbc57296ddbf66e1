"""The statistics behind the report, as pure functions. tests/test_statistics.py checks them by simulation."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal, NamedTuple

import numpy as np
import numpy.typing as npt

Verdict = Literal["better", "worse", "equivalent", "undecided"]

CONFIDENCE = 0.95
MAX_SEEDS = 1000  # `more_seeds` looks no further


class Interval(NamedTuple):
    """A mean and its confidence interval."""

    mean: float
    low: float
    high: float

    def __neg__(self) -> "Interval":
        return Interval(-self.mean, -self.high, -self.low)


def paired_interval(differences: Sequence[float], family: int = 1) -> Interval:
    """Returns Student's t interval for the mean of two or more paired differences.

    `family` is the number of comparisons in the question. With Bonferroni's correction, all their intervals hold at
    once, however they depend on one another. Each pair has its own variance, so a noisy optimizer doesn't blur the
    others. A bootstrap would be far too narrow at three seeds, and a sign or permutation test could never decide with
    fewer than six.
    """
    return _interval(fmean(differences), stdev(differences), len(differences), family)


def _interval(mean: float, deviation: float, seeds: int, family: int) -> Interval:
    from scipy.special import stdtrit  # SciPy is slow to import, and a report on one seed has no intervals

    t_quantile = stdtrit(seeds - 1, 1 - (1 - CONFIDENCE) / (2 * family))
    half_width = float(t_quantile * deviation / math.sqrt(seeds))
    return Interval(mean, mean - half_width, mean + half_width)


def judge(gain: Interval, margin: float) -> Verdict:
    """Returns the verdict on an interval in which above 0 is better.

    An interval within the margin is `equivalent` even if it excludes 0: so small a gain is no reason to choose.
    """
    if -margin < gain.low and gain.high < margin:
        return "equivalent"
    if gain.low > 0:
        return "better"
    if gain.high < 0:
        return "worse"
    return "undecided"


def more_seeds(differences: Sequence[float], margin: float, family: int = 1) -> int | None:
    """Returns how many more seeds would bring a verdict, if the mean and the deviation stayed as they are.

    Returns None if even `MAX_SEEDS` in all would not.
    """
    mean = fmean(differences)
    deviation = stdev(differences)

    def decides(seeds: int) -> bool:
        return judge(_interval(mean, deviation, seeds, family), margin) != "undecided"

    totals = range(len(differences), MAX_SEEDS + 1)
    more = bisect_left(totals, True, key=decides)
    return more if more < len(totals) else None


def average_ranks(losses: Sequence[float]) -> list[float]:
    """Returns each loss's rank, with 1 for the lowest. Equal losses share the mean of their ranks.

    This is `scipy.stats.rankdata`, whose import would take longer than all of a small report's tables.
    """
    return [sum(other < loss for other in losses) + (losses.count(loss) + 1) / 2 for loss in losses]


def expected_lowest(losses: Sequence[float]) -> npt.NDArray[np.float64]:
    """Returns the expected lowest loss of 1, 2, ... n random draws from these n losses.

    Each is the mean over all subsets of that size, which is an unbiased estimate.
    """
    ordered = np.sort(losses)
    count = len(losses)
    above = np.arange(count - 1, -1, -1)  # for each loss, how many come after it
    # The chance that each loss is the lowest of a subset is C(above, size - 1) / C(count, size).
    chances = np.full(count, 1 / count)
    expected = np.empty(count)
    for size in range(1, count + 1):
        expected[size - 1] = chances @ ordered
        chances *= np.maximum(above - size + 1, 0) * (size + 1) / (size * max(count - size, 1))
    return expected
