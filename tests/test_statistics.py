"""The statistics, against SciPy, brute force and seeded simulations."""

from itertools import combinations

import numpy as np
import pytest
from scipy import stats
from verdict_errors import false_winners, gap_found

from raybench.report.statistics import Interval, average_ranks, expected_lowest, judge, more_seeds, paired_interval

REPEATS = 2000


@pytest.mark.parametrize("family", [1, 10])
def test_the_interval_is_scipys_at_bonferronis_level(family):
    a, b = [27.1, 26.4, 27.9, 27.0], [26.2, 26.1, 26.5, 26.9]
    expected = stats.ttest_rel(a, b).confidence_interval(1 - 0.05 / family)
    assert paired_interval(np.subtract(a, b).tolist(), family)[1:] == pytest.approx(tuple(expected))


@pytest.mark.parametrize("seeds", [3, 4, 8])
@pytest.mark.parametrize("deviations", [(1, 1), (0.1, 5)])
def test_intervals_cover_the_truth(seeds, deviations):
    random = np.random.default_rng(seeds)
    luck = random.normal(0, 10, (REPEATS, seeds))  # of a seed, which both sides share
    a, b = (luck + random.normal(mean, sd, luck.shape) for mean, sd in zip((0.7, 0), deviations, strict=True))
    covered = np.mean([low <= 0.7 <= high for _, low, high in map(paired_interval, (a - b).tolist())])
    assert 0.93 <= covered <= 0.97


@pytest.mark.parametrize("seeds", [3, 4, 8])
def test_identical_optimizers_seldom_have_a_winner(seeds):
    assert false_winners(seeds, repeats=400) <= 0.06


def test_eight_seeds_find_a_gap_of_five_deviations():
    assert gap_found(8, repeats=100) >= 0.98


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.1, 2, "better"),
        (-2, -0.1, "worse"),
        (-0.4, 0.4, "equivalent"),
        (0.1, 0.4, "equivalent"),
        (-0.1, 0.6, "undecided"),
    ],
)
def test_a_verdict_follows_from_the_interval_and_the_margin(low, high, verdict):
    assert judge(Interval((low + high) / 2, low, high), margin=0.5) == verdict


@pytest.mark.parametrize("differences", [[0.9, 0.1, 1.7], [0.5, -0.6, 0.2]])
def test_more_seeds_is_the_fewest_that_would_decide(differences):
    def verdict_with(seeds):
        alike = stats.zscore(np.arange(seeds), ddof=1) * np.std(differences, ddof=1) + np.mean(differences)
        return judge(paired_interval(alike.tolist(), 3), 0.5)

    needed = len(differences) + more_seeds(differences, 0.5, 3)
    assert verdict_with(needed - 1) == "undecided" != verdict_with(needed)
    assert more_seeds([100, -100], 0.5) is None


def test_the_expected_lowest_is_the_mean_over_all_subsets():
    losses = [2.5, 0.4, 7.0, 0.4, 1.1, 3.0]
    brute = [np.mean([min(subset) for subset in combinations(losses, size)]) for size in range(1, 7)]
    assert expected_lowest(losses) == pytest.approx(brute)


@pytest.mark.parametrize("losses", [[0.5], [3, 1, 2], [2, 1, 2, 2, 0], [np.inf, -1.5, np.inf, -1.5]])
def test_average_ranks_are_scipys(losses):
    assert average_ranks(losses) == stats.rankdata(losses).tolist()
