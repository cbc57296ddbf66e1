"""The statistics, against SciPy, brute force and seeded simulations."""

from itertools import combinations

import numpy as np
import pytest
import verdict_errors as errors
from scipy import stats

from raybench.report.statistics import (
    Interval,
    average_ranks,
    bootstrap_interval,
    expected_lowest,
    judge,
    more_seeds,
    paired_interval,
)

REPEATS = 2000


@pytest.mark.parametrize("family", [1, 10])
def test_an_interval_that_is_read_once_is_scipys_at_bonferronis_level(family):
    a, b = [27.1, 26.4, 29.9, 27.0], [26.2, 26.1, 26.5, 26.9]
    expected = stats.ttest_rel(a, b).confidence_interval(1 - 0.05 / family)
    assert paired_interval(np.subtract(a, b).tolist(), family, "once")[1:] == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("seeds", "level"), [(4, 0.004), (10, 0.008), (24, 0.002)])
def test_an_anytime_interval_is_scipys_at_its_level_but_for_the_skewed_side(seeds, level):
    differences = np.arange(seeds) ** 3.0
    low, high = stats.ttest_1samp(differences, 0).confidence_interval(1 - level)
    interval = paired_interval(differences.tolist())
    assert interval.low == pytest.approx(low) and interval.high > 1.01 * high
    assert paired_interval((-differences).tolist()) == pytest.approx(tuple(-interval))


@pytest.mark.parametrize("seeds", [3, 4, 8])
@pytest.mark.parametrize("deviations", [(1, 1), (0.1, 5)])
def test_intervals_cover_the_truth(seeds, deviations):
    random = np.random.default_rng(seeds)
    luck = random.normal(0, 10, (REPEATS, seeds))  # of a seed, which both sides share
    a, b = (luck + random.normal(mean, sd, luck.shape) for mean, sd in zip((0.7, 0), deviations, strict=True))
    intervals = [paired_interval(differences, reading="once") for differences in (a - b).tolist()]
    assert 0.93 <= np.mean([low <= 0.7 <= high for _, low, high in intervals]) <= 0.97


@pytest.mark.parametrize("noise", [errors.normal, errors.exponential])
@pytest.mark.parametrize("seeds", [4, 12])
def test_one_anytime_interval_covers_the_truth_under_skew_too(noise, seeds):
    assert errors.covered(noise, seeds, "anytime", REPEATS) >= 0.95


@pytest.mark.parametrize("rule", [errors.read_after_each_seed, errors.race])
@pytest.mark.parametrize(
    ("name", "repeats", "least", "most"),
    [
        ("FIVE_EQUAL", 100, 0, 0.05),
        ("TWO_EQUAL", 1000, 0.01, 0.05),
        ("CHEAPER_AT_THE_MARGIN", 200, 0, 0.05),
        ("ALL_SKEWED", 100, 0, 0.05),
        ("ONE_SKEWED", 100, 0, 0.05),
        ("ALL_DIVERGE", 20, 0, 0.05),
        ("LEAD_OF_5", 300, 0.9, 1),
        ("LEAD_OF_2", 300, 0.7, 1),
    ],
)
def test_how_often_the_answer_names_a_winner(name, repeats, least, most, rule):
    assert least <= getattr(errors, name).share(rule, repeats) <= most


def test_reading_far_past_the_most_seeds_of_a_race_adds_little_error():
    assert errors.TWO_EQUAL._replace(seeds=500).share(errors.read_after_each_seed, 1000) <= 0.05


def test_the_table_of_all_pairs_may_be_read_after_every_seed():
    assert errors.false_verdict_in_table(1000) <= 0.05


@pytest.mark.parametrize("rule", [errors.read_after_each_seed, errors.race])
def test_the_simulation_skips_no_reading_that_matters(rule, monkeypatch):
    studies = list(errors.studies([errors.shifted(-1), errors.normal, errors.exponential], 15, 30))
    with_skipping = [rule(scores, 0.7) for scores in studies]
    monkeypatch.setattr(errors, "worth_reading", lambda *_: range(2, 16))
    assert [rule(scores, 0.7) for scores in studies] == with_skipping and any(with_skipping)


@pytest.mark.parametrize("pairs", [8, 50])
def test_the_bootstrap_covers_the_truth(pairs):
    assert 0.93 <= errors.covered_over_pairs(errors.normal, pairs, 1000) <= 0.97


def test_the_bootstrap_over_datasets_adds_their_variances():
    groups = np.random.default_rng(0).normal(0, [[1], [3]], (2, 50))
    _, low, high = bootstrap_interval(0.0, [*groups.tolist(), []])
    assert (high - low) / 2 == pytest.approx(2.01 * np.hypot(*stats.sem(groups, axis=1)) / 3, rel=0.06)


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


@pytest.mark.parametrize("differences", [[0.9, 0.1, 1.7], [0.6, -0.5, 0.05]])
@pytest.mark.parametrize("reading", ["anytime", "once"])
def test_more_seeds_is_the_fewest_that_would_decide(differences, reading):
    def verdict_with(seeds):
        alike = stats.zscore(np.arange(seeds), ddof=1) * np.std(differences, ddof=1) + np.mean(differences)
        return judge(paired_interval(alike.tolist(), 3, reading), 0.5)

    needed = len(differences) + more_seeds(differences, 0.5, 3, reading)
    assert verdict_with(needed - 1) == "undecided" != verdict_with(needed)
    assert more_seeds([100, -100], 0.5) is None


def test_the_expected_lowest_is_the_mean_over_all_subsets():
    losses = [2.5, 0.4, 7.0, 0.4, 1.1, 3.0]
    brute = [np.mean([min(subset) for subset in combinations(losses, size)]) for size in range(1, 7)]
    assert expected_lowest(losses) == pytest.approx(brute)


@pytest.mark.parametrize("losses", [[0.5], [3, 1, 2], [2, 1, 2, 2, 0], [np.inf, -1.5, np.inf, -1.5]])
def test_average_ranks_are_scipys(losses):
    assert average_ranks(losses) == stats.rankdata(losses).tolist()
