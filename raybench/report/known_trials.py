"""What all of a study's trials show about a range, whichever seed, strategy, mode, stage or plan they are from."""

from collections import defaultdict
from collections.abc import Callable

from raybench.report.evidence import Evidence
from raybench.report.margins import margin_in
from raybench.results.rows import TrialRecord
from raybench.search.curves import Curve, curve_of

MIN_RATIO = 1.2  # a learning rate that is closer to the winner's than this differs from it by luck alone
EARLY_MARGINS = 5  # that a pruned trial must be behind, since early scores are noisier than last ones


def all_trials(evidence: Evidence, dataset: str) -> list[TrialRecord]:
    """Returns the dataset's finished trials: those of the plan, of its race, and of the folder's earlier plans."""
    records = evidence.records
    return [trial for trial in [*records.trials, *records.earlier_trials] if trial.cell.dataset == dataset]


class KnownTrials:
    """One optimizer's trials on one dataset, without those that failed."""

    def __init__(self, evidence: Evidence, dataset: str, optimizer: str) -> None:
        self._records = evidence.records
        self._margin = margin_in(evidence, evidence.start.objective)
        self._curves: dict[tuple[str, str, int], Curve] = {}
        own = [trial for trial in all_trials(evidence, dataset) if trial.optimizer == optimizer]
        # Searches share trainings, and one training is one piece of evidence.
        shortest_first = sorted((trial for trial in own if trial.status != "failed"), key=lambda trial: trial.steps)
        self._trials = list({(trial.training, trial.decoding): trial for trial in shortest_first}.values())
        self._by_seed: dict[int, list[TrialRecord]] = defaultdict(list)
        for trial in self._trials:
            self._by_seed[trial.cell.seed].append(trial)

    def diverges_from(self) -> float | None:
        """Returns the lowest learning rate that diverged, and from which on at least half of the trials did."""
        rates = [(_value(trial, "lr"), trial.status == "diverged") for trial in self._trials if _has(trial, "lr")]
        for lowest in sorted({rate for rate, diverged in rates if diverged}):
            outcomes = [diverged for rate, diverged in rates if rate >= lowest]
            if 2 * sum(outcomes) >= len(outcomes):
                return lowest
        return None

    def is_worse_beyond(self, winner: TrialRecord, key: str, bound: float, limit: float) -> bool:
        """Returns whether training is known to diverge or get clearly worse between the winner's value and `limit`.

        `bound` is the end of the range on that side. A trial past it that is clearly better overrules the others.
        """
        direction = 1 if limit > bound else -1

        def position(trial: TrialRecord) -> float:
            return direction * _value(trial, key)

        def is_inside(trial: TrialRecord) -> bool:
            return _has(trial, key) and position(trial) <= position(winner)

        comparable = [trial for trial in self._trials if _has(trial, key)]
        if key != "lr":  # the learning rate would hide the effect of any other key
            comparable = [trial for trial in comparable if _differs_only_in(key, trial, winner)]
        beyond = [trial for trial in comparable if position(winner) <= position(trial) <= direction * limit]
        outside = [trial for trial in beyond if trial.status == "completed" and position(trial) > direction * bound]
        if any(self._lag(trial, is_inside) < -self._margin for trial in outside):
            return False

        is_lower_rate = key == "lr" and direction < 0
        if is_lower_rate:  # a low rate starts slowly wherever it ends, and is never what makes a training diverge
            beyond = [trial for trial in beyond if trial.status == "completed"]
        if any(trial.status == "diverged" for trial in beyond):
            return True
        worse = []
        for trial in beyond:
            needed_lag = self._margin * (1 if trial.status == "completed" else EARLY_MARGINS)
            if _is_apart(key, trial, winner) and self._lag(trial, is_inside) > needed_lag:
                worse.append(trial)
        # One trial alone may be worse because of its other hyperparameters.
        return len(worse) > 1 or any(_differs_only_in(key, trial, winner) for trial in worse)

    def _lag(self, trial: TrialRecord, is_reference: Callable[[TrialRecord], bool]) -> float:
        """Returns how far a trial ended behind the best reference on its seed, at the same step. It is 0 with none."""
        curve = self._curve(trial)
        peers = [each for each in self._by_seed[trial.cell.seed] if each.nominal_length == trial.nominal_length]
        references = [self._curve(each) for each in peers if each.status != "diverged" and is_reference(each)]
        losses = [each.at(curve.length) for each in references if curve.steps and curve.length in each.steps]
        return curve.final - min(losses) if losses else 0.0

    def _curve(self, trial: TrialRecord) -> Curve:
        key = trial.training, trial.decoding, trial.steps
        if key not in self._curves:
            self._curves[key] = curve_of(trial, self._records)
        return self._curves[key]


def _has(trial: TrialRecord, key: str) -> bool:
    return isinstance(trial.params.get(key), int | float)


def _value(trial: TrialRecord, key: str) -> float:
    return float(trial.params[key] or 0)


def _differs_only_in(key: str, trial: TrialRecord, winner: TrialRecord) -> bool:
    return trial.params | {key: None} == winner.params | {key: None}


def _is_apart(key: str, trial: TrialRecord, winner: TrialRecord) -> bool:
    low, high = sorted([_value(trial, key), _value(winner, key)])
    return high >= MIN_RATIO * low if key == "lr" else high > low
