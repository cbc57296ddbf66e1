"""The three questions, each answered by comparing test scores in pairs by seed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from statistics import fmean
from typing import NamedTuple

from raybench.report.evidence import Arm, Evidence
from raybench.report.statistics import Interval, Verdict, judge, more_seeds, paired_interval
from raybench.report.text import listed
from raybench.results.rows import SearchRecord

QUESTIONS = ("optimizer", "mode", "strategy")
_MIRRORED: dict[Verdict | None, Verdict] = {"better": "worse", "worse": "better"}


class Contrast(NamedTuple):
    """Two sides. A seed's difference is the mean over these pairs of arms, and over the datasets in question."""

    a: str
    b: str
    at: str  # what both sides share
    pairs: list[tuple[Arm, Arm]]


@dataclass(frozen=True)
class Comparison:
    question: str
    dataset: str
    contrast: Contrast
    seeds: int
    interval: Interval | None = None  # of a - b, in the metric's own units. One seed gives none
    verdict: Verdict | None = None  # on a
    more_seeds: int | None = None
    searches: int = 0  # the pairs of them that were compared
    same: int = 0  # those pairs that chose one configuration
    lost: tuple[int, int] = (0, 0)  # each side's searches that gave no model
    left_out: tuple[str, ...] = ()  # datasets in question on which the two sides never met
    contrary: tuple[tuple[str, Verdict], ...] = ()  # datasets whose own verdicts a mean over datasets would hide

    def mirrored(self) -> "Comparison":
        """The same, seen from b."""
        a, b, at, pairs = self.contrast
        return replace(
            self,
            contrast=Contrast(b, a, at, [(second, first) for first, second in pairs]),
            interval=-self.interval if self.interval else None,
            verdict=_MIRRORED.get(self.verdict, self.verdict),
            lost=self.lost[::-1],
            contrary=tuple((dataset, _MIRRORED[verdict]) for dataset, verdict in self.contrary),
        )

    @property
    def note(self) -> str:
        return "; ".join([f"same configuration in {self.same} of {self.searches}"] * bool(self.same) + self.caveats)

    @property
    def caveats(self) -> list[str]:
        sides = zip(self.contrast[:2], self.lost, strict=True)
        return [
            *(f"{side} gave no model in {count}" for side, count in sides if count),
            *[f"not counting {listed(self.left_out)}"] * bool(self.left_out),
            *(
                f"{verdict} on {listed(names)}"
                for verdict in ("better", "worse")
                if (names := [dataset for dataset, own in self.contrary if own == verdict])
            ),
        ]


def scopes(evidence: Evidence) -> dict[str, list[str]]:
    """Each dataset alone, and then all of them, by the name that stands in the `dataset` column."""
    datasets = evidence.datasets
    each = {dataset: [dataset] for dataset in datasets}
    return each | ({"(all)" if "all" in each else "all": datasets} if len(datasets) > 1 else {})


def verdicts(evidence: Evidence, questions: Sequence[str] = QUESTIONS) -> list[Comparison]:
    contrasts = {"optimizer": _optimizers, "mode": _modes, "strategy": _strategies}
    found = [
        comparison
        for scope in scopes(evidence)
        for question in questions
        for comparison in compare(evidence, question, scope, list(contrasts[question](evidence)))
    ]
    return [each if each.dataset in evidence.datasets else _with_contrary(each, found) for each in found]


def _with_contrary(overall: Comparison, found: list[Comparison]) -> Comparison:
    """A gain on one dataset and a setback on another can cancel in the mean."""
    contrary = tuple(
        (each.dataset, each.verdict)
        for each in found
        if each.contrast == overall.contrast and each.verdict in ("better", "worse") and each.verdict != overall.verdict
    )
    return replace(overall, contrary=contrary)


def optimizer_contrast(evidence: Evidence, a: str, b: str, mode: str | None = None) -> Contrast:
    first, second = evidence.arm(a, mode), evidence.arm(b, mode)
    return Contrast(a, b, str(first).removeprefix(f"{a} "), [(first, second)])


def mode_contrast(evidence: Evidence, optimizer: str, a: str, b: str) -> Contrast:
    pair = evidence.arm(optimizer, a), evidence.arm(optimizer, b)
    return Contrast(f"{optimizer} {a}", f"{optimizer} {b}", evidence.strategy, [pair])


def _optimizers(evidence: Evidence) -> Iterator[Contrast]:
    return (optimizer_contrast(evidence, a, b) for a, b in combinations(evidence.rivals(), 2))


def _modes(evidence: Evidence) -> Iterator[Contrast]:
    for less, more in pairwise(evidence.modes):
        both = [optimizer for optimizer in evidence.rivals(more) if optimizer in evidence.rivals(less)]
        yield from (mode_contrast(evidence, optimizer, more, less) for optimizer in both)


def strategy_arms(evidence: Evidence, strategy: str) -> list[Arm]:
    """Strategies meet on every optimizer at once. A comparison for each would leave too few seeds to decide any."""
    return [Arm(optimizer, evidence.tuned_mode, strategy) for optimizer in evidence.rivals(evidence.tuned_mode)]


def _strategies(evidence: Evidence) -> Iterator[Contrast]:
    for a, b in combinations(evidence.strategies, 2):
        pairs = list(zip(strategy_arms(evidence, a), strategy_arms(evidence, b), strict=True))
        first = pairs[0][0]
        yield Contrast(a, b, f"{first.mode}, {'mean over optimizers' if len(pairs) > 1 else first.optimizer}", pairs)


def compare(evidence: Evidence, question: str, scope: str, contrasts: Sequence[Contrast]) -> list[Comparison]:
    """The contrasts are one family, whether or not each has its results yet."""
    return [_compare(evidence, question, scope, contrast, len(contrasts)) for contrast in contrasts]


def _compare(evidence: Evidence, question: str, scope: str, contrast: Contrast, family: int) -> Comparison:
    meetings = [(dataset, a, b) for dataset in scopes(evidence)[scope] for a, b in contrast.pairs]
    # Where the two sides never both gave a model, there is nothing to wait for. Elsewhere a seed needs all its scores.
    gaps = {m: found for m in meetings if (found := _gaps(evidence, *m)) or _is_awaited(evidence, *m)}
    seeds = [seed for seed in evidence.seeds if gaps and all(seed in found for found in gaps.values())]
    pairs = [(evidence.searches(d, a)[seed], evidence.searches(d, b)[seed]) for d, a, b in gaps for seed in seeds]
    same = sum(first.final == second.final for first, second in pairs)
    lost_a = {(d, i, seed) for i, (d, a, _) in enumerate(meetings) for seed in evidence.lost(d, a)}
    lost_b = {(d, i, seed) for i, (d, _, b) in enumerate(meetings) for seed in evidence.lost(d, b)}
    lost = len(lost_a), len(lost_b)
    left_out = tuple(d for d in scopes(evidence)[scope] if gaps and not any(d == met for met, _, _ in gaps))
    comparison = Comparison(
        question, scope, contrast, len(seeds), searches=len(pairs), same=same, lost=lost, left_out=left_out
    )
    if len(seeds) < 2:
        return comparison

    differences = [fmean(found[seed] for found in gaps.values()) for seed in seeds]
    interval = paired_interval(differences, family)
    verdict = judge(interval if evidence.sign > 0 else -interval, evidence.margin)
    can_be_decided = verdict == "undecided" and lost_a == lost_b
    more = more_seeds(differences, evidence.margin, family) if can_be_decided else None
    # The seeds that are left flatter a side that lost the others. It can be found worse on them, and nothing more.
    if (lost_a - lost_b and verdict != "worse") or (lost_b - lost_a and verdict != "better"):
        verdict = "undecided"
    # A few seeds on which different searches happened to agree say nothing of the seeds on which they wouldn't.
    if same == len(pairs) and any(_tried(evidence, first) != _tried(evidence, second) for first, second in pairs):
        verdict = "undecided"
    return replace(comparison, interval=interval, verdict=verdict, more_seeds=more)


def _tried(evidence: Evidence, search: SearchRecord) -> set[tuple[str, str, int]]:
    return {(trial.training, trial.decoding, trial.steps) for trial in evidence.records.trials_of(search.cell)}


def _gaps(evidence: Evidence, dataset: str, a: Arm, b: Arm) -> dict[int, float]:
    first, second = evidence.scores(dataset, a), evidence.scores(dataset, b)
    return {seed: first[seed] - second[seed] for seed in first.keys() & second.keys()}


def _is_awaited(evidence: Evidence, dataset: str, *arms: Arm) -> bool:
    return any(len(evidence.searches(dataset, arm)) < len(evidence.cells(dataset, arm)) for arm in arms)
