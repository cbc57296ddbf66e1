"""Which arm to use on a dataset, and whether that is decided. The answer, the race and the saved model all follow it.

The main claim is that the choice beats every rival, or is within the margin of it. For a wrong arm to be named, it must
pass its comparison with the best one, so this claim needs no correction for the number of rivals.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations
from statistics import fmean

from raybench.report.evidence import BASELINE, Arm, Evidence
from raybench.report.statistics import bootstrap_interval, paired_interval
from raybench.results.rows import Final, SearchRecord
from raybench.results.selection import best_of


@dataclass(frozen=True)
class Standing:
    """The state of the main claim on one dataset."""

    choice: Arm  # on validation alone
    split: str  # on which the claim is tested: validation in a race, and otherwise test
    seeds: int  # that the choice has run
    left: tuple[Arm, ...]  # the rivals that may still be better than the choice by more than the margin
    equivalent: tuple[Arm, ...]  # the rivals that are shown to be as good, and are no cheaper
    lack_pairs: tuple[Arm, ...]  # those of `left` on which the seeds agree, while the text pairs are too few
    most_lost: float  # by a wrong pick among the choice and `left`, in the metric's units. It may be infinite

    @property
    def decided(self) -> bool:
        return not self.left


def standing(evidence: Evidence, dataset: str) -> Standing | None:
    """Returns None if no arm has a model yet."""
    choice_and_leader = _choose(evidence, dataset)
    if choice_and_leader is None:
        return None
    choice, leader = choice_and_leader
    # Whole searches have chosen their winners on validation, so only test can say how sure they are. A race has fresh
    # seeds, and must know when to stop without a look at test.
    split = "validation" if evidence.is_raced(dataset) else "test"
    bounds = _Bounds(evidence, dataset, split)
    family = _family(evidence, dataset, choice, leader)
    rivals = [arm for arm in evidence.arms_of(dataset) if arm != choice]
    left = [rival for rival in rivals if not bounds.holds(choice, rival, family)]
    no_cheaper = [arm for arm in rivals if evidence.expense(dataset, arm) >= evidence.expense(dataset, choice)]
    return Standing(
        choice,
        split,
        seeds=len(evidence.searches(dataset, choice)),
        left=tuple(left),
        equivalent=tuple(rival for rival in no_cheaper if rival == leader or bounds.holds(rival, choice, family)),
        lack_pairs=tuple(rival for rival in left if bounds.by_seeds(choice, rival, family) > -evidence.margin),
        most_lost=max((-bounds.least_gain(*pair) for pair in permutations([choice, *left], 2)), default=0.0),
    )


def chosen_model(evidence: Evidence, dataset: str) -> tuple[SearchRecord, Final] | None:
    """Returns the search and the final of the model to hand back: the best on validation that the choice has."""
    choice_and_leader = _choose(evidence, dataset)
    return best_model_of(evidence, dataset, choice_and_leader[0]) if choice_and_leader else None


def best_model_of(evidence: Evidence, dataset: str, arm: Arm) -> tuple[SearchRecord, Final] | None:
    """Returns an arm's best final on validation. In a race, the one on the seed that it was tuned on counts too."""
    return best_of(evidence.models(dataset, arm), evidence.records.starts, evidence.metric)


def _choose(evidence: Evidence, dataset: str) -> tuple[Arm, Arm] | None:
    """Returns the choice and the leader. The choice is the cheapest arm that is shown to be as good as any."""
    arms = sorted(evidence.arms_of(dataset), key=lambda arm: evidence.expense(dataset, arm))
    running = arms
    if evidence.is_raced(dataset):
        most_seeds = max(len(evidence.searches(dataset, arm)) for arm in arms)
        running = [arm for arm in arms if len(evidence.searches(dataset, arm)) == most_seeds]
    leader = evidence.leader({arm: [(dataset, arm)] for arm in running})  # a tie goes to the first, and so the cheaper
    if leader is None:
        return None
    bounds = _Bounds(evidence, dataset, "validation")
    for arm in arms:
        if evidence.expense(dataset, arm) >= evidence.expense(dataset, leader):
            break
        family = _family(evidence, dataset, arm, leader)
        if all(bounds.holds(arm, rival, family) for rival in [leader, *arms] if rival != arm):
            return arm, leader
    return leader, leader


def _family(evidence: Evidence, dataset: str, arm: Arm, leader: Arm) -> int:
    """There is one leader, but every other arm gets its chance to be shown as good. So those need the correction."""
    return 1 if arm == leader else len(evidence.arms_of(dataset)) - 1


class _Bounds:
    """Lower confidence bounds on what one arm gains over another, on one split of one dataset."""

    def __init__(self, evidence: Evidence, dataset: str, split: str) -> None:
        self._evidence = evidence
        self._dataset = dataset
        self._split = split

    def holds(self, arm: Arm, rival: Arm, family: int) -> bool:
        """Returns whether the arm is shown to beat the rival, or to be within the margin of it."""
        limit = -self._evidence.margin
        return self.by_seeds(arm, rival, family) > limit and self._by_pairs(arm, rival) > limit

    def least_gain(self, arm: Arm, rival: Arm) -> float:
        low = self.by_seeds(arm, rival, 1)
        return low if math.isinf(low) else min(low, self._by_pairs(arm, rival))

    def by_seeds(self, arm: Arm, rival: Arm, family: int) -> float:
        """Covers the luck of the seed. A seed that gave no model counts as its untrained model.

        That makes a rival's scores so uneven that its own divergence would hide how far behind it is. So if the arm
        has a model wherever the rival has, the bound on the rival's good seeds holds too, and the higher is taken.
        """
        ours = self._scores(arm)
        theirs = self._scores(rival)
        arm_failed = self._evidence.seeds_without_model(self._dataset, arm)
        rival_failed = self._evidence.seeds_without_model(self._dataset, rival)
        bound = -math.inf if arm_failed & theirs.keys() else self._low(ours, theirs, family)
        if ours and (arm_failed or rival_failed):
            untrained = self._scores(BASELINE)
            ours |= {seed: score for seed, score in untrained.items() if seed in arm_failed}
            theirs |= {seed: score for seed, score in untrained.items() if seed in rival_failed}
            if arm_failed <= ours.keys():
                bound = max(bound, self._low(ours, theirs, family))
        return bound

    def _by_pairs(self, arm: Arm, rival: Arm) -> float:
        """Covers the luck of the text pairs, where all seeds are scored on the same ones."""
        evidence = self._evidence
        gains = _gains(self._scores(arm), self._scores(rival))
        by_pair = evidence.differences_by_pair(self._dataset, [(arm, rival)], list(gains), self._split)
        if not by_pair or evidence.seeds_without_model(self._dataset, rival):  # its good seeds aren't its whole story
            return math.inf
        return bootstrap_interval(fmean(gains.values()), [[evidence.sign * value for value in by_pair]]).low

    def _scores(self, arm: Arm) -> dict[int, float]:
        """Returns the scores by seed, signed so that higher is better."""
        scores = self._evidence.scores(self._dataset, arm, split=self._split)
        return {seed: self._evidence.sign * score for seed, score in scores.items()}

    def _low(self, ours: Mapping[int, float], theirs: Mapping[int, float], family: int) -> float:
        gains = list(_gains(ours, theirs).values())
        return paired_interval(gains, family, self._evidence.reading).low if len(gains) > 1 else -math.inf


def _gains(ours: Mapping[int, float], theirs: Mapping[int, float]) -> dict[int, float]:
    return {seed: score - theirs[seed] for seed, score in ours.items() if seed in theirs}
