"""How long each arm trains until it reaches a common validation score. Equal steps are not equal time.

As in AlgoPerf, the clock runs during training alone, and the target is set from the tuned results.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import NamedTuple

from raybench.report.evidence import BASELINE, Arm, Evidence
from raybench.report.formats import Column, Entry, Header, Number, Table, entry_text
from raybench.report.labels import baseline_name, metric_label
from raybench.report.margins import margin_in, sign_of
from raybench.report.statistics import paired_interval
from raybench.results.rows import Evaluation

# A rival is said to be faster only on this many seeds, and by this ratio. Less can be the machine's load.
MIN_SEEDS = 3
CLEAR_RATIO = 1.25
NOT_REACHED = "not reached"


class Target(NamedTuple):
    """The validation score to reach."""

    metric: str
    score: float


class Arrival(NamedTuple):
    """What one training took to reach the target. Both amounts are infinite if it never did."""

    seconds: float = math.inf
    steps: float = math.inf
    is_coarse: bool = False  # it was there at its first evaluation, so it may have arrived at any step before


class Lead(NamedTuple):
    """A rival that reaches the target sooner than the choice. The seconds are medians over the seeds of both."""

    rival: Arm
    target: Target
    seconds: float
    choice_seconds: float
    seeds: int


def target_for(evidence: Evidence, dataset: str) -> Target | None:
    """Returns the best score that more than half of the optimizers reach on every seed, eased by the margin.

    An optimizer counts with its best arm, and only if that gains over the untrained model. With none, this is None.
    """
    metric = _metric_on_curves(evidence, dataset)
    sign = sign_of(evidence, metric)
    margin = margin_in(evidence, metric)
    untrained = evidence.scores(dataset, BASELINE, metric, split="validation").values()
    floor = fmean(sign * score for score in untrained) + margin if untrained else -math.inf

    reached_by: dict[str, float] = {}  # by optimizer, signed so that higher is better
    for arm in evidence.arms_of(dataset):
        curves = [final.curve for final in evidence.finals(dataset, arm).values()]
        best_by_seed = [max(sign * evaluation.scores[metric] for evaluation in curve) for curve in curves]
        on_every_seed = min(best_by_seed, default=-math.inf)
        if on_every_seed > reached_by.get(arm.optimizer, floor):
            reached_by[arm.optimizer] = on_every_seed
    if not reached_by:
        return None
    best_first = sorted(reached_by.values(), reverse=True)
    return Target(metric, sign * (best_first[len(best_first) // 2] - margin))


def _metric_on_curves(evidence: Evidence, dataset: str) -> str:
    """Returns the primary metric, or the objective if some evaluation lacks that, as with `curve: false`."""
    finals = [final for arm in evidence.arms_of(dataset) for final in evidence.finals(dataset, arm).values()]
    is_on_curves = all(evidence.metric in evaluation.scores for final in finals for evaluation in final.curve)
    return evidence.metric if is_on_curves else evidence.start.objective


def arrivals(evidence: Evidence, dataset: str, arm: Arm, target: Target) -> dict[int, Arrival]:
    """Returns an arm's arrival on each seed that it has finished. A seed that gave no model never arrives."""
    untrained = evidence.scores(dataset, BASELINE, target.metric, split="validation")
    by_seed = dict.fromkeys(evidence.searches(dataset, arm), Arrival())
    for seed, final in evidence.finals(dataset, arm).items():
        by_seed[seed] = _arrival(final.curve, untrained.get(seed), target, sign_of(evidence, target.metric))
    return by_seed


def _arrival(curve: Sequence[Evaluation], untrained: float | None, target: Target, sign: int) -> Arrival:
    """Interpolates linearly between the first evaluation that meets the target and the one before it."""
    seconds = 0.0
    step = 0
    score_before = untrained
    for evaluation, pace in zip(curve, _paces(curve), strict=True):
        score = evaluation.scores[target.metric]
        steps = evaluation.step - step
        if sign * score >= sign * target.score:
            share = 1.0
            if score_before is not None and sign * score_before < sign * target.score:
                share = (target.score - score_before) / (score - score_before)
            return Arrival(seconds + share * steps * pace, step + share * steps, is_coarse=step == 0)
        seconds += steps * pace
        step = evaluation.step
        score_before = score
    return Arrival()


def training_seconds(curve: Sequence[Evaluation]) -> float:
    """Returns how long a whole training took, without its evaluations and a worker's start-up."""
    starts = [0, *(evaluation.step for evaluation in curve[:-1])]
    return sum(pace * (each.step - start) for each, start, pace in zip(curve, starts, _paces(curve), strict=True))


def _paces(curve: Sequence[Evaluation]) -> list[float]:
    """Returns the training seconds per step before each evaluation, with the highest lowered to the second highest.

    A slot's first job pays for loading kernels and compiling, in whichever interval it starts with. A median would
    remove that too, but also the cost of an optimizer that renews its preconditioner only now and then.
    """
    starts = [0, *(evaluation.step for evaluation in curve[:-1])]
    paces = [each.train_seconds / (each.step - start) for each, start in zip(curve, starts, strict=True)]
    limit = min(sorted(paces)[-2:])
    return [min(pace, limit) for pace in paces]


def faster_rival(evidence: Evidence, dataset: str, choice: Arm) -> Lead | None:
    """Returns the rival with the widest lead over the choice in seconds, among those whose lead is clear."""
    target = target_for(evidence, dataset)
    if target is None or has_several_devices(evidence):
        return None
    own = arrivals(evidence, dataset, choice, target)
    rivals = [arm for arm in evidence.arms_of(dataset) if arm != choice]
    leads = []
    for rival in rivals:
        theirs = arrivals(evidence, dataset, rival, target)
        seeds = [seed for seed in own if seed in theirs and own[seed].seconds < math.inf and not own[seed].is_coarse]
        choice_seconds = [own[seed].seconds for seed in seeds]
        rival_seconds = [theirs[seed].seconds for seed in seeds]
        if _is_clear_lead(rival_seconds, choice_seconds, family=len(rivals)):
            leads.append(Lead(rival, target, median(rival_seconds), median(choice_seconds), len(seeds)))
    return min(leads, key=lambda lead: lead.seconds / lead.choice_seconds, default=None)


def _is_clear_lead(faster: list[float], slower: list[float], family: int) -> bool:
    """Returns whether the seconds, paired by seed, differ by a clear ratio on which the seeds agree."""
    if len(faster) < MIN_SEEDS or not all(0 < seconds < math.inf for seconds in [*faster, *slower]):
        return False
    log_ratios = [math.log(slow / fast) for fast, slow in zip(faster, slower, strict=True)]
    return median(log_ratios) >= math.log(CLEAR_RATIO) and paired_interval(log_ratios, family, "once").low > 0


def has_several_devices(evidence: Evidence) -> bool:
    records = evidence.records
    driver_devices = {start.device for start in records.starts}
    worker_devices = {setup.device for setup in records.setups}
    return len(driver_devices) > 1 or len(worker_devices) > 1


def describe(evidence: Evidence, target: Target) -> str:
    """Returns a phrase such as `validation loss 1.500`."""
    label = metric_label(evidence, target.metric)
    return f"validation {label.in_sentence} {label.score(target.score)}"


def table(evidence: Evidence, dataset: str) -> Table:
    """Builds the table of each arm's seconds and steps to the target. It has no rows unless there are rivals."""
    arms = [arm for arm in evidence.arms_of(dataset) if evidence.searches(dataset, arm)]
    target = target_for(evidence, dataset) if len(arms) > 1 else None
    if target is None:
        return evidence.table("time_to_target", dataset, "Time to a common target", [], [], "")
    rows: list[list[Entry]] = []
    for arm in arms:
        by_seed = arrivals(evidence, dataset, arm, target).values()
        curves = [final.curve for final in evidence.finals(dataset, arm).values()]
        rows.append(
            [
                *arm.method,
                len(by_seed),
                sum(arrival.steps < math.inf for arrival in by_seed),
                _median_entry((arrival.seconds for arrival in by_seed), ",.2f"),
                _median_entry((arrival.steps for arrival in by_seed), ",.0f"),
                _median_entry((1000 * fmean(_paces(curve)) for curve in curves), ",.1f") if curves else None,
            ]
        )
    label = metric_label(evidence, target.metric)
    goal = f"validation {label.name} {entry_text(label.number(target.score))}"
    note = (
        f"The target, {goal}, is the best score that more than half of the optimizers reach on every seed, eased by "
        f"the margin. Those that gain nothing over the {baseline_name(evidence)} model don't count. The values are "
        "medians over seeds, and one that never reaches the target counts as the slowest. They are interpolated "
        "linearly between evaluations. The clock runs during training alone. To leave out a worker's start-up, each "
        "training's slowest interval counts at the pace of its second slowest. The settings were tuned for their last "
        "step, not for this target."
    )
    if has_several_devices(evidence):
        note += " These trainings ran on more than one device, so compare the steps, and not the seconds."
    header: Header = ["optimizer", "mode", "strategy", "seeds", "reached"]
    header += [Column("seconds", "Seconds ↓"), Column("steps", "Steps ↓"), Column("ms per step", "ms per step")]
    title = f"Time to {goal}"
    return evidence.table("time_to_target", dataset, title, header, rows, note, [target.metric])


def _median_entry(values: Iterable[float], format_spec: str) -> Entry:
    middle = median(values)
    return Number(middle, format_spec) if middle < math.inf else NOT_REACHED
