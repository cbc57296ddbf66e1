"""Compares models, optimizers, modes and strategies by their test scores, paired by seed.

A comparison has a scope: either one dataset, or the mean over all of them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from statistics import fmean
from typing import NamedTuple

from raybench.report.evidence import Arm, Evidence, distinct
from raybench.report.standing import standing
from raybench.report.statistics import Interval, Verdict, bootstrap_interval, judge, more_seeds, paired_interval
from raybench.report.text import listed

QUESTIONS = ("model", "optimizer", "mode", "strategy")
_OPPOSITE: dict[Verdict | None, Verdict] = {"better": "worse", "worse": "better"}


class Contrast(NamedTuple):
    """The two sides of a comparison. A seed's difference is the mean over `pairs`, and over the scope's datasets."""

    a: str
    b: str
    at: str  # what both sides share, such as `full random` for two optimizers
    pairs: list[tuple[Arm, Arm]]  # (a's arm, b's arm)


@dataclass(frozen=True)
class Comparison:
    """The result of one contrast in one scope."""

    question: str
    scope: str
    contrast: Contrast
    seeds: int  # how many seeds have scores for both sides
    interval: Interval | None = None  # of a - b, in the metric's own units. It takes two seeds
    verdict: Verdict | None = None  # on side a
    more_seeds: int | None = None
    search_pairs: int = 0  # how many pairs of searches were compared
    identical_pairs: int = 0  # how many of those pairs chose the same configuration
    without_model: tuple[int, int] = (0, 0)  # how many searches of each side gave no model
    lacks_pairs: bool = False  # the seeds agree, but the test pairs are too few for their verdict
    left_out: tuple[str, ...] = ()  # the scope's datasets on which the two sides have no seed in common
    contrary: tuple[tuple[str, Verdict], ...] = ()  # the datasets whose own verdict the mean over datasets hides
    model: str = ""  # the listed model that both sides have. It is empty between models, and where there is no list

    def mirrored(self) -> "Comparison":
        """Returns the same comparison with its two sides swapped."""
        a, b, at, pairs = self.contrast
        return replace(
            self,
            contrast=Contrast(b, a, at, [(second, first) for first, second in pairs]),
            interval=-self.interval if self.interval else None,
            verdict=_OPPOSITE.get(self.verdict, self.verdict),
            without_model=self.without_model[::-1],
            contrary=tuple((dataset, _OPPOSITE[verdict]) for dataset, verdict in self.contrary),
        )

    @property
    def sides(self) -> tuple[str, str]:
        return self.contrast.a, self.contrast.b

    @property
    def always_identical(self) -> bool:
        """Whether the two sides chose the same configuration in every pair of searches."""
        return self.search_pairs > 0 and self.identical_pairs == self.search_pairs

    @property
    def note(self) -> str:
        """The text of the `note` column in the verdicts' tables."""
        remarks = self.caveats
        if self.identical_pairs:
            remarks.insert(0, f"same configuration in {self.identical_pairs} of {self.search_pairs}")
        return "; ".join(remarks)

    @property
    def caveats(self) -> list[str]:
        """Phrases for what the verdict leaves out or hides."""
        caveats = []
        for side, count in zip(self.sides, self.without_model, strict=True):
            if count:
                caveats.append(f"{side} gave no model in {count}")
        if self.lacks_pairs:
            caveats.append("the seeds agree, but the test pairs are too few to tell")
        if self.left_out:
            caveats.append(f"not counting {listed(self.left_out)}")
        for verdict in ("better", "worse"):
            datasets = [dataset for dataset, own_verdict in self.contrary if own_verdict == verdict]
            if datasets:
                caveats.append(f"{verdict} on {listed(datasets)}")
        return caveats


def scopes(evidence: Evidence) -> dict[str, list[str]]:
    """Maps each scope's name to its datasets: each dataset alone, and then `all` if there are several."""
    by_name = {dataset: [dataset] for dataset in evidence.datasets}
    if len(evidence.datasets) > 1:
        name_for_all = "(all)" if "all" in evidence.datasets else "all"
        by_name[name_for_all] = evidence.datasets
    return by_name


def verdicts(evidence: Evidence, questions: Sequence[str] = QUESTIONS) -> list[Comparison]:
    """Returns every comparison of these questions, in every scope."""
    contrasts_of = {"optimizer": _optimizer_contrasts, "mode": _mode_contrasts, "strategy": _strategy_contrasts}
    comparisons = []
    for scope in scopes(evidence):
        if "model" in questions:
            comparisons += compare(evidence, "model", scope, list(_model_contrasts(evidence, scope)))
        for model, own in evidence.for_model.items():
            for question in [each for each in questions if each != "model" and scope in scopes(own)]:
                found = compare(own, question, scope, list(contrasts_of[question](own)))
                comparisons += [replace(each, model=model) for each in found]
    return [each if each.scope in evidence.datasets else _with_contrary(each, comparisons) for each in comparisons]


def within(model: str, comparisons: Iterable[Comparison]) -> list[Comparison]:
    """Returns the comparisons within one listed model. An empty name gives all the others."""
    return [comparison for comparison in comparisons if comparison.model == model]


def _with_contrary(overall: Comparison, comparisons: list[Comparison]) -> Comparison:
    """Adds the datasets whose verdict differs from that on the mean, in which a gain and a setback can cancel."""
    contrary = tuple(
        (each.scope, each.verdict)
        for each in within(overall.model, comparisons)
        if (each.question, each.sides) == (overall.question, overall.sides)
        and each.verdict in ("better", "worse")
        and each.verdict != overall.verdict
    )
    return replace(overall, contrary=contrary)


def optimizer_contrast(evidence: Evidence, a: str, b: str, mode: str | None = None) -> Contrast:
    """Contrasts two optimizers, in the given mode or else in the report's."""
    arm_a = evidence.arm(a, mode)
    arm_b = evidence.arm(b, mode)
    return Contrast(a, b, str(arm_a).removeprefix(f"{a} "), [(arm_a, arm_b)])


def mode_contrast(evidence: Evidence, optimizer: str, a: str, b: str) -> Contrast:
    """Contrasts two modes of one optimizer."""
    pair = evidence.arm(optimizer, a), evidence.arm(optimizer, b)
    return Contrast(f"{optimizer} {a}", f"{optimizer} {b}", evidence.strategy, [pair])


def best_arms(evidence: Evidence, scope: str) -> dict[str, Arm]:
    """Returns the arm that stands for each listed model: its best on validation, or its first if none has a model."""
    datasets = scopes(evidence)[scope]
    best = {}
    for model in evidence.models:
        arms = [arm for arm in evidence.arms if arm.model == model]
        if len(datasets) > 1:
            leader = evidence.leader({arm: [(dataset, arm) for dataset in datasets] for arm in arms})
        else:
            now = standing(evidence.for_model[model], scope)
            leader = now.choice._replace(model=model) if now else None
        best[model] = leader or arms[0]
    overall = standing(evidence, scope) if evidence.models and len(datasets) == 1 else None
    return best | ({overall.choice.model: overall.choice} if overall else {})


def _model_contrasts(evidence: Evidence, scope: str) -> Iterator[Contrast]:
    for a, b in combinations(best_arms(evidence, scope).values(), 2):
        yield Contrast(a.model, b.model, "each at its best", [(a, b)])


def _optimizer_contrasts(evidence: Evidence) -> Iterator[Contrast]:
    for a, b in combinations(evidence.optimizers_in(evidence.mode), 2):
        yield optimizer_contrast(evidence, a, b)


def _mode_contrasts(evidence: Evidence) -> Iterator[Contrast]:
    for less_tuned, more_tuned in pairwise(evidence.modes):
        for optimizer in evidence.optimizers_in(more_tuned):
            if optimizer in evidence.optimizers_in(less_tuned):
                yield mode_contrast(evidence, optimizer, more_tuned, less_tuned)


def _strategy_contrasts(evidence: Evidence) -> Iterator[Contrast]:
    if evidence.is_raced():  # a race repeats one search's winner, which says nothing of the strategy's luck
        return
    for a, b in combinations(evidence.strategies, 2):
        arms_a = evidence.strategy_arms(a)
        arms_b = evidence.strategy_arms(b)
        optimizers = "mean over optimizers" if len(arms_a) > 1 else arms_a[0].optimizer
        yield Contrast(a, b, f"{evidence.tuned_mode}, {optimizers}", list(zip(arms_a, arms_b, strict=True)))


def compare(evidence: Evidence, question: str, scope: str, contrasts: Sequence[Contrast]) -> list[Comparison]:
    """Compares each contrast. Bonferroni's correction counts them all, also those that have no results yet."""
    return [_compare(evidence, question, scope, contrast, len(contrasts)) for contrast in contrasts]


class _Matchup(NamedTuple):
    """One pair of a contrast's arms, on one dataset."""

    dataset: str
    a: Arm
    b: Arm


def _compare(evidence: Evidence, question: str, scope: str, contrast: Contrast, family: int) -> Comparison:
    datasets = scopes(evidence)[scope]
    matchups = [_Matchup(dataset, a, b) for dataset in datasets for a, b in contrast.pairs]

    # A seed counts only if every matchup has a difference for it. A matchup that has finished without any is ignored.
    differences_of = {}
    for matchup in matchups:
        by_seed = _differences_by_seed(evidence, matchup)
        if by_seed or _is_unfinished(evidence, matchup):
            differences_of[matchup] = by_seed
    seeds: list[int] = []
    left_out: list[str] = []
    if differences_of:
        seeds = [seed for seed in evidence.seeds if all(seed in by_seed for by_seed in differences_of.values())]
        counted_datasets = {matchup.dataset for matchup in differences_of}
        left_out = [dataset for dataset in datasets if dataset not in counted_datasets]

    search_pairs = [
        (evidence.searches(dataset, a)[seed], evidence.searches(dataset, b)[seed])
        for dataset, a, b in differences_of
        for seed in seeds
    ]
    no_model_a = {(each, seed) for each in matchups for seed in evidence.seeds_without_model(each.dataset, each.a)}
    no_model_b = {(each, seed) for each in matchups for seed in evidence.seeds_without_model(each.dataset, each.b)}
    comparison = Comparison(
        question,
        scope,
        contrast,
        len(seeds),
        search_pairs=len(search_pairs),
        identical_pairs=sum(a.final == b.final for a, b in search_pairs),
        without_model=(len(no_model_a), len(no_model_b)),
        left_out=tuple(left_out),
    )
    if len(seeds) < 2:
        return comparison

    differences = [fmean(by_seed[seed] for by_seed in differences_of.values()) for seed in seeds]
    interval = paired_interval(differences, family, evidence.reading)
    verdict = judge(interval if evidence.sign > 0 else -interval, evidence.margin)
    more = None
    if verdict == "undecided" and no_model_a == no_model_b:
        more = more_seeds(differences, evidence.margin, family, evidence.reading)
    # A side that gave no model on some seeds looks too good on the rest, so it can only be found worse.
    if no_model_a - no_model_b and verdict != "worse":
        verdict = "undecided"
    if no_model_b - no_model_a and verdict != "better":
        verdict = "undecided"
    if evidence.agree_by_luck(search_pairs):
        verdict = "undecided"
    lacks_pairs = verdict != "undecided" and not _holds_over_pairs(
        evidence, list(differences_of), seeds, interval, verdict
    )
    if lacks_pairs:
        verdict = "undecided"
    return replace(comparison, interval=interval, verdict=verdict, more_seeds=more, lacks_pairs=lacks_pairs)


def _holds_over_pairs(
    evidence: Evidence, matchups: list[_Matchup], seeds: list[int], interval: Interval, verdict: Verdict
) -> bool:
    """Returns whether a paired bootstrap over the test pairs bears the verdict out, where the seeds share them."""
    groups = []
    for dataset in distinct(matchup.dataset for matchup in matchups):
        pairs_of_arms = [(a, b) for name, a, b in matchups if name == dataset]
        groups.append(evidence.differences_by_pair(dataset, pairs_of_arms, seeds, "test"))
    if not any(groups):
        return True
    over_pairs = bootstrap_interval(interval.mean, groups)
    if verdict == "equivalent":
        return judge(over_pairs, evidence.margin) == "equivalent"
    return over_pairs.low > 0 or over_pairs.high < 0


def _differences_by_seed(evidence: Evidence, matchup: _Matchup) -> dict[int, float]:
    scores_a = evidence.scores(matchup.dataset, matchup.a)
    scores_b = evidence.scores(matchup.dataset, matchup.b)
    return {seed: scores_a[seed] - scores_b[seed] for seed in scores_a.keys() & scores_b.keys()}


def _is_unfinished(evidence: Evidence, matchup: _Matchup) -> bool:
    dataset, a, b = matchup
    return any(len(evidence.searches(dataset, arm)) < len(evidence.cells(dataset, arm)) for arm in (a, b))
