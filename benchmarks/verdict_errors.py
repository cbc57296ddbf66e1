"""How often the answer and the verdicts are right, on simulated scores whose truth is known.

python benchmarks/verdict_errors.py

Scores are drawn in deviations of one rival's score, with 0 as the best true mean. The report's own `standing` reads
them, and names who goes on in a race.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from scipy import stats

from raybench.params import MIN_RACE_SEEDS
from raybench.report.evidence import BASELINE, Arm, Evidence
from raybench.report.standing import standing
from raybench.report.statistics import Reading, bootstrap_interval, judge, level, paired_interval
from raybench.report.text import table

Scores = npt.NDArray[np.float64]  # with the shape (rivals, seeds). Higher is better, and NaN is a divergence
Noise = Callable[[np.random.Generator, int], Scores]  # one rival's scores on that many seeds, with a mean of 0

NEGLIGIBLE = 1e-9
UNTRAINED = -20.0  # the score of the untrained model


def normal(random: np.random.Generator, seeds: int) -> Scores:
    return random.normal(size=seeds)


def exponential(random: np.random.Generator, seeds: int) -> Scores:
    """Has a long tail of bad scores, with a skewness of 2."""
    return 1 - random.exponential(size=seeds)


def log_normal(random: np.random.Generator, seeds: int) -> Scores:
    """Has a longer tail of bad scores, with a skewness of 6."""
    return np.asarray((np.exp(0.5) - random.lognormal(size=seeds)) / np.sqrt(np.e * (np.e - 1)))


def constant(random: np.random.Generator, seeds: int) -> Scores:
    return np.zeros(seeds)


def diverging(random: np.random.Generator, seeds: int) -> Scores:
    """Diverges on a tenth of the seeds, and is so much better on the rest that its mean is still 0."""
    return np.where(random.random(seeds) < 0.1, np.nan, random.normal(-UNTRAINED / 9, 1, seeds))


def shifted(gain: float, noise: Noise = normal) -> Noise:
    return lambda random, seeds: noise(random, seeds) + gain


class DrawnEvidence(Evidence):
    """Looks scores up in an array, since a journal for each study would be too slow. Earlier rivals are cheaper."""

    sign = 1
    reading = "anytime"

    def __init__(self, scores: Scores, margin: float, *, raced: bool) -> None:
        self.margin = margin
        self.arms = [Arm(str(index), "default", "none") for index in range(len(scores))]
        self._raced_datasets = {"drawn"} if raced else set()
        self._drawn = dict(zip(self.arms, scores.tolist(), strict=True))
        self._scores: dict[Arm, dict[int, float]] = {arm: {} for arm in self.arms}
        self._scores[BASELINE] = dict.fromkeys(range(scores.shape[1]), UNTRAINED)
        self._diverged: dict[Arm, set[int]] = {arm: set() for arm in self.arms}

    def train(self, arms: Sequence[Arm], seeds: int) -> None:
        """Gives each of these arms its results on the first `seeds` seeds."""
        for arm in arms:
            for seed in range(len(self.cells("drawn", arm)), seeds):
                score = self._drawn[arm][seed]
                if np.isnan(score):
                    self._diverged[arm].add(seed)
                else:
                    self._scores[arm][seed] = score

    def cells(self, dataset: str, arm: Arm) -> Any:
        return range(len(self._scores[arm]) + len(self._diverged[arm]))

    def searches(self, dataset: str, arm: Arm) -> Any:
        return self.cells(dataset, arm)

    def scores(self, dataset: str, arm: Arm, metric: str | None = None, *, split: str = "test") -> dict[int, float]:
        return self._scores[arm]

    def seeds_without_model(self, dataset: str, arm: Arm) -> set[int]:
        return self._diverged[arm]

    def differences_by_pair(self, *_: Any, **__: Any) -> list[float]:
        return []

    def expense(self, dataset: str, arm: Arm) -> tuple[int, float, float]:
        return int(arm.optimizer), 0, 0


def studies(rivals: Sequence[Noise], seeds: int, repeats: int) -> Iterator[Scores]:
    random = np.random.default_rng(0)
    for _ in range(repeats):
        yield np.array([noise(random, seeds) for noise in rivals])


def worth_reading(scores: Scores, margin: float, family: int = 1) -> list[int]:
    """Returns the numbers of seeds at which a verdict is possible, since reading all the others would take hours.

    A plain t interval must then lie beyond the margin for some pair of rivals. The report's is never narrower.
    """
    seeds = np.arange(2, scores.shape[1] + 1)
    if np.isnan(scores).any():
        return list(map(int, seeds))
    differences = np.array([a - b for a, b in combinations(scores, 2)])
    means = differences.cumsum(axis=1)[:, 1:] / seeds
    variances = ((differences**2).cumsum(axis=1)[:, 1:] - seeds * means**2) / (seeds - 1)
    widths = _quantiles(len(seeds), family) * np.sqrt(variances / seeds)
    return list(map(int, seeds[(abs(means) + margin > widths).any(axis=0)]))


@cache
def _quantiles(readings: int, family: int) -> Scores:
    seeds = np.arange(2, readings + 2)
    return np.asarray(stats.t.isf([level(int(count)) / (2 * family) for count in seeds], seeds - 1))


class Decision(NamedTuple):
    choice: int  # the rival's position
    seeds: int


def read_after_each_seed(scores: Scores, margin: float = NEGLIGIBLE) -> Decision | None:
    """Adds a seed for all rivals until the answer is decided, as a user with a list of seeds may."""
    evidence = DrawnEvidence(scores, margin, raced=False)
    for seeds in worth_reading(scores, margin):
        evidence.train(evidence.arms, seeds)
        now = standing(evidence, "drawn")
        if now and now.decided:
            return Decision(evidence.arms.index(now.choice), seeds)
    return None


def race(scores: Scores, margin: float = NEGLIGIBLE) -> Decision | None:
    """Runs the rounds of `seeds: auto`, in which rivals are retired and may come back."""
    evidence = DrawnEvidence(scores, margin, raced=True)
    running: Sequence[Arm] = evidence.arms
    readings = worth_reading(scores, margin)
    for seeds in range(MIN_RACE_SEEDS, scores.shape[1] + 1):
        if len(running) == len(scores) and seeds not in readings:
            continue
        evidence.train(running, seeds)
        now = standing(evidence, "drawn")
        assert now is not None
        if now.decided:
            return Decision(evidence.arms.index(now.choice), seeds)
        running = now.in_next_round
    return None


class Scenario(NamedTuple):
    rivals: list[Noise]
    seeds: int = 30  # the most
    margin: float = NEGLIGIBLE
    counted: Sequence[int] = range(5)  # the positions of the rivals whose naming is counted

    def share(self, rule: Callable[[Scores, float], Decision | None], repeats: int) -> float:
        """Returns the share of studies that end decided on a counted rival."""
        decisions = filter(None, (rule(scores, self.margin) for scores in studies(self.rivals, self.seeds, repeats)))
        return sum(decision.choice in self.counted for decision in decisions) / repeats


FIVE_EQUAL = Scenario([normal] * 5)
TWO_EQUAL = Scenario([normal] * 2)
LEAD_OF_5 = Scenario([*[shifted(-5)] * 4, normal], seeds=6, counted=[4])
LEAD_OF_2 = Scenario([*[shifted(-2)] * 4, normal], seeds=12, counted=[4])
CHEAPER_AT_THE_MARGIN = Scenario([shifted(-1), normal], margin=1, counted=[0])
FOUR_CHEAPER_AT_THE_MARGIN = Scenario([*[shifted(-1)] * 4, normal], margin=1, counted=range(4))
ALL_SKEWED = Scenario([log_normal] * 5)
ONE_SKEWED = Scenario([log_normal, normal, normal, normal, normal])
ALL_DIVERGE = Scenario([diverging] * 5)

SCENARIOS = {  # each with its number of studies
    "Five equal: one is named": (FIVE_EQUAL, 2000),
    "One of five leads by 5: named within 6 seeds": (LEAD_OF_5, 2000),
    "One of five leads by 2: named within 12 seeds": (LEAD_OF_2, 2000),
    "Two equal: one is named": (TWO_EQUAL, 10_000),
    "Two equal, up to 1,000 seeds: one is named": (Scenario([normal] * 2, seeds=1000), 10_000),
    "A cheaper one is one margin behind: it is named": (CHEAPER_AT_THE_MARGIN, 2000),
    "Four cheaper ones are one margin behind: one of them is named": (FOUR_CHEAPER_AT_THE_MARGIN, 1000),
    "Five equal, all log-normal: one is named": (ALL_SKEWED, 1000),
    "Five equal, one log-normal: one is named": (ONE_SKEWED, 1000),
    "Two equal, one exponential: one is named": (Scenario([exponential, normal]), 10_000),
    "Two equal, one log-normal: one is named": (Scenario([log_normal, normal]), 10_000),
    "Two equal, one exponential and one constant: one is named": (Scenario([exponential, constant]), 10_000),
    "Two equal, one log-normal and one constant: one is named": (Scenario([log_normal, constant]), 10_000),
    "Five equal, all diverge on a tenth of seeds: one is named": (ALL_DIVERGE, 500),
    "Two equal, one diverges on a tenth of seeds: one is named": (Scenario([diverging, normal]), 1000),
}


def false_verdict_in_table(repeats: int, seeds: int = 30) -> float:
    """Returns how often any of the ten pairs of five equal rivals is ever found better or worse."""

    def has_false_verdict(scores: Scores) -> bool:
        return any(
            judge(paired_interval((a - b)[:count].tolist(), 10), NEGLIGIBLE) != "undecided"
            for count in worth_reading(scores, NEGLIGIBLE, 10)
            for a, b in combinations(scores, 2)
        )

    return sum(map(has_false_verdict, studies([normal] * 5, seeds, repeats))) / repeats


def covered(noise: Noise, seeds: int, reading: Reading, repeats: int) -> float:
    """Returns how often one interval, on differences that follow `noise`, holds their true mean."""
    intervals = (paired_interval(scores[0].tolist(), 1, reading) for scores in studies([noise], seeds, repeats))
    return sum(interval.low <= 0 <= interval.high for interval in intervals) / repeats


def covered_over_pairs(noise: Noise, pairs: int, repeats: int) -> float:
    """Returns how often the bootstrap over that many text pairs holds their true mean."""
    intervals = (bootstrap_interval(scores.mean(), scores.tolist()) for scores in studies([noise], pairs, repeats))
    return sum(interval.low <= 0 <= interval.high for interval in intervals) / repeats


def main() -> None:
    rows = [
        [name, *(f"{scenario.share(rule, repeats):.1%}" for rule in (read_after_each_seed, race)), f"{repeats:,}"]
        for name, (scenario, repeats) in SCENARIOS.items()
    ]
    rows.append(
        ["Five equal: any of the ten pairs has a winner", f"{false_verdict_in_table(10_000):.1%}", "", "10,000"]
    )
    print(table(["", "List of seeds", "Race", "Studies"], rows, left=1), end="\n\n")

    noises = {"normal": normal, "exponential": exponential, "log-normal": log_normal}
    rows = []
    for reading in ("anytime", "once"):
        for seeds in (4, 12):
            shares = [covered(noise, seeds, reading, 10_000) for noise in noises.values()]
            rows.append([f"`{reading}`, {seeds} seeds", *(f"{share:.1%}" for share in shares)])
    for pairs in (6, 50):
        shares = [covered_over_pairs(noise, pairs, 2000) for noise in noises.values()]
        rows.append([f"Bootstrap, {pairs} pairs", *(f"{share:.1%}" for share in shares)])
    print(table(["Coverage of one interval", *noises], rows, left=1))


if __name__ == "__main__":
    main()
