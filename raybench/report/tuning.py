"""What the trials say about tuning: what more of them would bring, and which hyperparameters matter."""

import math
import warnings

import numpy as np
import numpy.typing as npt

from raybench.report.evidence import BASELINE, Arm, Evidence
from raybench.report.statistics import expected_lowest
from raybench.results.rows import TrialRecord
from raybench.search.distributions import for_optuna
from raybench.search.registry import UNBIASED
from raybench.spec.space import Range

FEWEST_FOR_IMPORTANCE = 12
MOST_FOR_IMPORTANCE = 1000  # more would cost time, and change little


def _once_each(trials: list[TrialRecord]) -> list[TrialRecord]:
    """Searches share configurations. Of those that do, the one that went furthest stands for all."""
    sound = sorted((t for t in trials if t.stage == "search" and t.status != "failed"), key=lambda t: t.charged)
    return list({(trial.cell.seed, *trial.params.items()): trial for trial in sound}.values())


def unpruned(evidence: Evidence, dataset: str, optimizer: str, mode: str) -> list[TrialRecord]:
    """A fair sample of the space, over all seeds, in which every trial ran until its end or its divergence."""
    return _once_each(evidence.trials(dataset, (Arm(optimizer, mode, strategy) for strategy in UNBIASED)))


def expected_best(evidence: Evidence, dataset: str, optimizer: str, mode: str) -> list[npt.NDArray[np.float64]]:
    """For each seed's random search: the objective to expect of the best of 1, 2, ... trials.

    A trial that diverged leaves its user with the untrained model, so it has that one's objective.
    """
    records, curves = evidence.records, []
    untrained = evidence.scores(dataset, BASELINE, evidence.start.objective, split="validation")
    for seed, search in evidence.searches(dataset, Arm(optimizer, mode, "random")).items():
        trials = [t for t in records.trials_of(search.cell) if t.stage == "search" and t.status != "failed"]
        scores = [untrained.get(seed) if trial.objective is None else trial.objective for trial in trials]
        if len(losses := [records.loss_to_minimize(score) for score in scores if score is not None]) > 1:
            curves.append(records.loss_to_minimize(1) * expected_lowest(losses))
    return curves


def importance(evidence: Evidence, dataset: str, optimizer: str) -> tuple[dict[str, float], int]:
    """Each key's share in mode `full`, by Optuna's PED-ANOVA, and the number of trials behind it.

    That method needs only to know which trials are the best. So if too few were left unpruned, the pruned ones
    count too, ranked by how far they came.
    """
    space, trials = evidence.space(optimizer, "full"), unpruned(evidence, dataset, optimizer, "full")
    if len(trials) < FEWEST_FOR_IMPORTANCE:
        trials = _once_each(evidence.trials(dataset, (arm for arm in evidence.arms if arm[:2] == (optimizer, "full"))))
    if len(space) < 2 or len(trials) < FEWEST_FOR_IMPORTANCE or not any(t.status == "completed" for t in trials):
        return {}, 0
    import optuna

    def standing(trial: TrialRecord) -> tuple[float, float]:
        return (
            (0, 0) if trial.objective is None else (-trial.charged, evidence.records.loss_to_minimize(trial.objective))
        )

    ranked = sorted(trials, key=standing)[:: math.ceil(len(trials) / MOST_FOR_IMPORTANCE)]
    distributions = {key: for_optuna(values) for key, values in space.items()}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study()
    for rank, trial in enumerate(ranked):
        held = {
            key: distributions[key] for key in space if key in trial.params and _holds(space[key], trial.params[key])
        }
        params = {key: trial.params[key] for key in held}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=held, value=rank))
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=max(0.1, 5 / len(ranked)))
    with warnings.catch_warnings(action="ignore"):  # of its own features' status
        return optuna.importance.get_param_importances(study, evaluator=evaluator), len(ranked)


def _holds(values: Range, value: object) -> bool:
    """In a joint search, one optimizer may fix a key that another tunes."""
    if values.scale == "choice":
        return value in values.values
    return isinstance(value, int | float) and values.bounds[0] <= value <= values.bounds[1]
