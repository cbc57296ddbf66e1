"""Which arm to use on a dataset, and whether that is decided. The answer, the race and the saved model all follow it.

The main claim is that the choice beats every rival, or is within the margin of it. For a wrong arm to be named, it must
pass its comparison with the best one, so this claim needs no correction for the number of rivals.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from itertools import permutations
from statistics import fmean

from raybench.report.evidence import Arm, Evidence
from raybench.report.statistics import MIN_PAIRS, bootstrap_interval, paired_interval
from raybench.results.rows import Final, SearchRecord
from raybench.results.selection import best_of

ROUNDS_WITHOUT_PAIRS = 3  # a race ends once only the text pairs have been lacking for so many rounds in a row


class Standing:
    """The state of the main claim on one dataset. `choice` and `leader` come from validation alone."""

    def __init__(self, evidence: Evidence, dataset: str, choice: Arm, leader: Arm) -> None:
        self.choice = choice
        self.seeds = len(evidence.searches(dataset, choice))
        self.rivals = tuple(arm for arm in _contenders(evidence, dataset) if arm != choice)
        # Whole searches have chosen their winners on validation, so only test can say how sure they are. A race has
        # fresh seeds, and must know when to stop without a look at test.
        self.split = "validation" if evidence.is_raced(dataset) else "test"
        self._evidence = evidence
        self._dataset = dataset
        self._leader = leader
        self._bounds = _Bounds(evidence, dataset, self.split)
        self._family = _family(choice, leader, len(self.rivals))

    @cached_property
    def left(self) -> tuple[Arm, ...]:
        """The rivals that may still be better than the choice by more than the margin."""
        return tuple(rival for rival in self.rivals if not self._bounds.holds(self.choice, rival, self._family))

    @property
    def decided(self) -> bool:
        return not self.left

    @property
    def in_next_round(self) -> tuple[Arm, ...]:
        """Who a race goes on with. A rival that was retired comes back if it isn't shown to be behind this choice."""
        return () if self.decided or self._seeds_are_no_help() else (self.choice, *self.left)

    @property
    def lacks_only_pairs(self) -> bool:
        """Whether it is undecided, although the seeds agree on every rival."""
        return bool(self.left) and self.left == self.lack_pairs

    def _seeds_are_no_help(self) -> bool:
        """More seeds even out the scores of each pair, so a race goes on for a while unless no gap could be shown."""
        if not self.lacks_only_pairs:
            return False
        evidence = self._evidence
        pairs = evidence.pairs_in(self._dataset, self.split)
        if pairs is not None and pairs < MIN_PAIRS:
            return True
        finished = evidence.finished_rounds(self._dataset)
        if finished < ROUNDS_WITHOUT_PAIRS:
            return False
        earlier = (
            standing(Evidence(evidence.records, evidence.settings, rounds=finished - back), self._dataset)
            for back in range(1, ROUNDS_WITHOUT_PAIRS)
        )
        return all(then and then.lacks_only_pairs for then in earlier)

    @property
    def equivalent(self) -> tuple[Arm, ...]:
        """The rivals that are as good as the choice, and no cheaper."""
        expense = self._evidence.expense(self._dataset, self.choice)
        no_cheaper = [rival for rival in self.rivals if self._evidence.expense(self._dataset, rival) >= expense]
        return tuple(
            rival
            for rival in no_cheaper
            if rival == self._leader or self._bounds.holds(rival, self.choice, self._family)
        )

    @property
    def lack_pairs(self) -> tuple[Arm, ...]:
        """Those of `left` on which the seeds agree, while the text pairs are too few."""
        limit = -self._evidence.margin
        return tuple(rival for rival in self.left if self._bounds.by_seeds(self.choice, rival, self._family) > limit)

    @cached_property
    def most_lost(self) -> float:
        """The most that a wrong pick among the choice and `left` loses, in the metric's units. It may be infinite."""
        losses = (-self._bounds.least_gain(*pair) for pair in permutations([self.choice, *self.left], 2))
        return max(losses, default=0.0)


def standing(evidence: Evidence, dataset: str) -> Standing | None:
    """Returns None if no arm has a model yet."""
    choice_and_leader = _choose(evidence, dataset)
    return Standing(evidence, dataset, *choice_and_leader) if choice_and_leader else None


def chosen_model(evidence: Evidence, dataset: str) -> tuple[SearchRecord, Final] | None:
    """Returns the search and the final of the model to hand back: the best on validation that the choice has."""
    choice_and_leader = _choose(evidence, dataset)
    return best_model_of(evidence, dataset, choice_and_leader[0]) if choice_and_leader else None


def best_model_of(evidence: Evidence, dataset: str, arm: Arm) -> tuple[SearchRecord, Final] | None:
    """Returns an arm's best final on validation. In a race, the one on the seed that it was tuned on counts too."""
    return best_of(evidence.tested_finals(dataset, arm), evidence.records.starts, evidence.metric)


def _contenders(evidence: Evidence, dataset: str) -> list[Arm]:
    """Returns the arms that have a model, or may still get one."""
    return [
        arm
        for arm in evidence.arms_of(dataset)
        if len(evidence.seeds_without_model(dataset, arm)) < len(evidence.cells(dataset, arm))
    ]


def _choose(evidence: Evidence, dataset: str) -> tuple[Arm, Arm] | None:
    """Returns the choice and the leader. The choice is the cheapest arm that is shown to be as good as any."""
    expenses = {arm: evidence.expense(dataset, arm) for arm in _contenders(evidence, dataset)}
    arms = sorted(expenses, key=expenses.__getitem__)
    running = arms
    if evidence.is_raced(dataset):
        seeds = {arm: len(evidence.searches(dataset, arm)) for arm in arms}
        running = [arm for arm in arms if seeds[arm] == max(seeds.values())]
    leader = evidence.leader({arm: [(dataset, arm)] for arm in running})  # a tie goes to the first, and so the cheaper
    if leader is None:
        return None
    bounds = _Bounds(evidence, dataset, "validation")
    for arm in arms:
        if expenses[arm] >= expenses[leader]:
            break
        family = _family(arm, leader, len(arms) - 1)
        if all(bounds.holds(arm, rival, family) for rival in [leader, *arms] if rival != arm):
            return arm, leader
    return leader, leader


def _family(arm: Arm, leader: Arm, rivals: int) -> int:
    """There is one leader, but every other arm gets its chance to be shown as good. So those need the correction."""
    return 1 if arm == leader else rivals


class _Bounds:
    """Lower confidence bounds on what one arm gains over another, on one split of one dataset."""

    def __init__(self, evidence: Evidence, dataset: str, split: str) -> None:
        self._evidence = evidence
        self._dataset = dataset
        self._split = split
        self._scores_by_arm: dict[Arm, dict[int, float]] = {}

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
        Nor is a seed a good one if training made the rival worse than untrained, while it made the arm better.
        """
        ours = self._scores(arm)
        theirs = self._scores(rival)
        if self._agree_by_luck(arm, rival):
            return -math.inf
        arm_failed = self._evidence.seeds_without_model(self._dataset, arm)
        rival_failed = self._evidence.seeds_without_model(self._dataset, rival)
        bound = -math.inf
        if not arm_failed & theirs.keys():
            ruined = self._ruined_seeds(arm, rival)
            good = {seed: score for seed, score in theirs.items() if seed not in ruined}
            bound = max(self._low(ours, theirs, family), self._low(ours, good, family))
        if ours and (arm_failed or rival_failed):
            ours = ours | self._untrained_scores(arm, arm_failed)
            theirs = theirs | self._untrained_scores(rival, rival_failed)
            if arm_failed <= ours.keys():
                bound = max(bound, self._low(ours, theirs, family))
        return bound

    def _ruined_seeds(self, arm: Arm, rival: Arm) -> set[int]:
        """Returns the seeds on which the rival's untrained model scores above the rival, and below the arm."""
        untrained = self._scores(rival.baseline)
        rivals_gains = _gains(self._scores(rival), untrained)
        arms_gains = _gains(self._scores(arm), untrained)
        return {seed for seed, gain in rivals_gains.items() if gain < 0 < arms_gains.get(seed, 0)}

    def _untrained_scores(self, arm: Arm, seeds: set[int]) -> dict[int, float]:
        return {seed: score for seed, score in self._scores(arm.baseline).items() if seed in seeds}

    def _agree_by_luck(self, arm: Arm, rival: Arm) -> bool:
        gains = _gains(self._scores(arm), self._scores(rival))
        if any(gains.values()):
            return False
        ours = self._evidence.searches(self._dataset, arm)
        theirs = self._evidence.searches(self._dataset, rival)
        return self._evidence.agree_by_luck([(ours[seed], theirs[seed]) for seed in gains])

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
        if arm not in self._scores_by_arm:
            scores = self._evidence.scores(self._dataset, arm, split=self._split)
            sign = self._evidence.sign
            self._scores_by_arm[arm] = {seed: sign * score for seed, score in scores.items()}
        return self._scores_by_arm[arm]

    def _low(self, ours: Mapping[int, float], theirs: Mapping[int, float], family: int) -> float:
        gains = list(_gains(ours, theirs).values())
        return paired_interval(gains, family, self._evidence.reading).low if len(gains) > 1 else -math.inf


def _gains(ours: Mapping[int, float], theirs: Mapping[int, float]) -> dict[int, float]:
    return {seed: score - theirs[seed] for seed, score in ours.items() if seed in theirs}
