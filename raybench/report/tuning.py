"""Estimates from the recorded trials what more trials would bring, and which hyperparameters matter."""

import math
import warnings

import numpy as np
import numpy.typing as npt

from raybench.report.evidence import BASELINE, Arm, Evidence
from raybench.report.statistics import expected_lowest
from raybench.results.rows import TrialRecord
from raybench.search.distributions import for_optuna
from raybench.search.registry import PLAIN_RANDOM, UNBIASED

MIN_TRIALS_FOR_IMPORTANCE = 12
MAX_TRIALS_FOR_IMPORTANCE = 1000  # more would cost time, and change little


def _usable(trials: list[TrialRecord]) -> list[TrialRecord]:
    """Drops the trials that failed, and those of the learning-rate sweep."""
    return [trial for trial in trials if trial.stage == "search" and trial.status != "failed"]


def _deduplicated(trials: list[TrialRecord]) -> list[TrialRecord]:
    """Returns one usable trial for each seed and configuration: the one that trained longest."""
    shortest_first = sorted(_usable(trials), key=lambda trial: trial.charged)
    by_configuration = {(trial.cell.seed, *trial.params.items()): trial for trial in shortest_first}
    return list(by_configuration.values())


def unpruned(evidence: Evidence, dataset: str, optimizer: str, mode: str) -> list[TrialRecord]:
    """Returns an unbiased sample of the space, over all seeds: trials that each ran until their end or divergence."""
    return _deduplicated(evidence.trials(dataset, (Arm(optimizer, mode, strategy) for strategy in UNBIASED)))


def expected_best(evidence: Evidence, dataset: str, optimizer: str, mode: str) -> list[npt.NDArray[np.float64]]:
    """Returns a curve for each seed's random search: the expected best objective of 1, 2, ... trials.

    A trial that diverged leaves its user with the untrained model, so it gets that model's objective.
    """
    sign = -1 if evidence.start.maximize else 1  # turns an objective into a loss to minimize, and back
    untrained = evidence.scores(dataset, BASELINE, evidence.start.objective, split="validation")
    curves = []
    for seed, search in evidence.searches(dataset, Arm(optimizer, mode, PLAIN_RANDOM)).items():
        trials = _usable(evidence.records.trials_of(search.cell))
        objectives = [untrained.get(seed) if trial.objective is None else trial.objective for trial in trials]
        losses = [sign * objective for objective in objectives if objective is not None]
        if len(losses) > 1:
            curves.append(sign * expected_lowest(losses))
    return curves


def importance(evidence: Evidence, dataset: str, optimizer: str) -> tuple[dict[str, float], int]:
    """Returns each hyperparameter's importance in mode `full`, by Optuna's PED-ANOVA, and the number of trials used.

    That method needs only to know which trials are the best. So if there are too few unpruned trials, the pruned ones
    are used too, ranked by how long they trained. If those are too few as well, it returns ({}, 0).
    """
    space = evidence.space(optimizer, "full")
    trials = unpruned(evidence, dataset, optimizer, "full")
    if len(trials) < MIN_TRIALS_FOR_IMPORTANCE:
        arms = [arm for arm in evidence.arms if arm.optimizer == optimizer and arm.mode == "full"]
        trials = _deduplicated(evidence.trials(dataset, arms))
    any_completed = any(trial.status == "completed" for trial in trials)
    if len(space) < 2 or len(trials) < MIN_TRIALS_FOR_IMPORTANCE or not any_completed:
        return {}, 0

    import optuna  # it is slow to import, and most reports end above

    def best_first(trial: TrialRecord) -> tuple[float, float]:
        if trial.objective is None:
            return 0, 0
        return -trial.charged, evidence.records.loss_to_minimize(trial.objective)

    stride = math.ceil(len(trials) / MAX_TRIALS_FOR_IMPORTANCE)
    ranked = sorted(trials, key=best_first)[::stride]
    all_distributions = {key: for_optuna(values) for key, values in space.items()}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study()
    for rank, trial in enumerate(ranked):
        # In a joint search, one optimizer may lack a hyperparameter that another tunes, or fix it outside that range.
        keys = [key for key in space if key in trial.params and space[key].holds(trial.params[key])]
        params = {key: trial.params[key] for key in keys}
        distributions = {key: all_distributions[key] for key in keys}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=rank))
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=max(0.1, 5 / len(ranked)))
    with warnings.catch_warnings(action="ignore"):  # Optuna warns that its own features are experimental
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    # Optuna's order among equal shares differs from one process to the next, so ties are sorted by name.
    return {key: shares[key] for key in sorted(shares, key=lambda key: (-shares[key], key))}, len(ranked)
