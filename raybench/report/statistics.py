"""The statistics behind the report, as pure functions. tests/test_statistics.py checks them by simulation."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist, fmean
from typing import Literal, NamedTuple

import numpy as np
import numpy.typing as npt

Verdict = Literal["better", "worse", "equivalent", "undecided"]
Reading = Literal["anytime", "once"]  # whether intervals may be read after every seed, or at a number fixed beforehand

CONFIDENCE = 0.95
MAX_SEEDS = 1000  # `more_seeds` looks no further
BOOTSTRAP_SAMPLES = 2000
MIN_PAIRS = 6  # five text pairs all favour the same side in 6% of studies of two equals
_LARGEST_LEVEL = 0.008


class Interval(NamedTuple):
    """A mean and its confidence interval."""

    mean: float
    low: float
    high: float

    def __neg__(self) -> "Interval":
        return Interval(-self.mean, -self.high, -self.low)


def level(seeds: int, reading: Reading = "anytime") -> float:
    """Returns the two-sided significance level of the interval at this number of seeds.

    For `anytime`, it was set by simulation so that, on normal differences, the chance that any interval of the whole
    endless sequence misses is under 5%. It is highest from 8 to 12 seeds, where most close races end, and then falls
    fast enough for the errors of all later readings to add up to little.
    """
    if reading == "once":
        return 1 - CONFIDENCE
    return _LARGEST_LEVEL * min(seeds / 8, 1, (12 / seeds) ** 2)


def paired_interval(differences: Sequence[float], family: int = 1, reading: Reading = "anytime") -> Interval:
    """Returns Student's t interval for the mean of two or more paired differences.

    For `anytime`, it is widened on the side to which the differences are skewed. For `once`, it is the textbook's.
    `family` is the number of comparisons that must hold at once, by Bonferroni's correction. Each pair has its own
    variance, so a noisy optimizer doesn't blur the others. A bootstrap would be far too narrow at three seeds, and a
    sign or permutation test could never decide with fewer than nine.
    """
    return _interval(_Moments.of(differences), len(differences), family, reading)


class _Moments(NamedTuple):
    mean: float
    deviation: float
    skewness: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "_Moments":
        count = len(values)
        mean = fmean(values)
        spread = math.sqrt(fmean([(value - mean) ** 2 for value in values]))
        skewness = fmean([((value - mean) / spread) ** 3 for value in values]) if spread else 0.0
        return cls(mean, spread * math.sqrt(count / (count - 1)), skewness)


def _interval(moments: _Moments, seeds: int, family: int, reading: Reading) -> Interval:
    quantile = 1 - level(seeds, reading) / (2 * family)
    t = _t_quantile(seeds - 1, quantile)
    shift = 0.0
    if reading == "anytime":
        # The first term of the Cornish-Fisher expansion of the t statistic (Johnson 1978). It only ever widens a side.
        z = NormalDist().inv_cdf(quantile)
        shift = moments.skewness * (2 * z**2 + 1) / (6 * math.sqrt(seeds))
    error = moments.deviation / math.sqrt(seeds)
    mean = moments.mean
    return Interval(mean, mean - error * (t + max(-shift, 0)), mean + error * (t + max(shift, 0)))


@cache
def _t_quantile(degrees_of_freedom: int, quantile: float) -> float:
    from scipy.special import stdtrit  # SciPy is slow to import, and a report on one seed has no intervals

    return float(stdtrit(degrees_of_freedom, quantile))


def bootstrap_interval(gap: float, groups: Sequence[Sequence[float]]) -> Interval:
    """Returns the 95% interval of a gap that is a mean over datasets, by a paired bootstrap over their text pairs.

    A group has one dataset's differences, one for each pair or block of pairs. An empty group adds no uncertainty.
    Each side reaches to the percentile or to Student's t on the bootstrap's standard error, whichever is farther.
    Percentiles alone are too narrow for few pairs, and end at 0 if a single pair holds all of the gap.
    """
    fewest = min(len(group) for group in groups if group)
    if fewest < MIN_PAIRS:
        return Interval(gap, -math.inf, math.inf)
    errors = np.zeros(BOOTSTRAP_SAMPLES)
    for index, group in enumerate(filter(None, groups)):
        errors += _resampling_weights(len(group), index) @ group - fmean(group)
    errors /= len(groups)
    tail = (1 - CONFIDENCE) / 2
    low, high = map(float, np.quantile(errors, [tail, 1 - tail]))
    width = _t_quantile(fewest - 1, 1 - tail) * float(errors.std()) * math.sqrt(fewest / (fewest - 1))
    return Interval(gap, gap + min(low, -width), gap + max(high, width))


@cache
def _resampling_weights(size: int, seed: int) -> npt.NDArray[np.float64]:
    """Returns each of `size` values' share in each resample, with the shape (`BOOTSTRAP_SAMPLES`, `size`)."""
    return np.random.default_rng(seed).multinomial(size, [1 / size] * size, BOOTSTRAP_SAMPLES) / size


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


def more_seeds(
    differences: Sequence[float], margin: float, family: int = 1, reading: Reading = "anytime"
) -> int | None:
    """Returns how many more seeds would bring a verdict, if the differences' mean and shape stayed as they are.

    Returns None if even `MAX_SEEDS` in all would not.
    """
    moments = _Moments.of(differences)

    def decides(seeds: int) -> bool:
        return judge(_interval(moments, seeds, family, reading), margin) != "undecided"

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
