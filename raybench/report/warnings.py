"""Finds what a reader must know before trusting the answer. Each check yields sentences that include the remedy."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import product
from statistics import fmean

from raybench.errors import reason_in
from raybench.metrics.registry import LOSS
from raybench.optimizers.registry import OPTIMIZERS
from raybench.params import AUTO
from raybench.report.bounds import open_brackets, winners_at_bounds
from raybench.report.evidence import Arm, Evidence, distinct
from raybench.report.labels import baseline_name, metric_label
from raybench.report.standing import chosen_model, standing
from raybench.report.text import counted, hyperparameter, listed
from raybench.report.tuning import unpruned
from raybench.results.rows import TrialRecord
from raybench.search.curves import CurveSet, curve_of
from raybench.search.problem import Problem
from raybench.search.registry import described

DIVERGED_SHARE = 0.25  # of one optimizer's trials, from which there is a warning
BAD_OUTPUT_SHARE = 0.05  # of the test outputs that are empty or capped, from which there is a warning
MARGIN_IN_POINTS = 0.1  # from which a margin on a score from 0 to 1 was probably meant out of 100
MAX_REASONS = 3  # how many different reasons for failures are shown
MAX_REASON_CHARACTERS = 300
MIN_TPE_TRIALS = 5  # that TPE must choose itself, to be more than random search
MIN_CURVES_FOR_EARLY_STOPPING = 10  # with fewer full curves, nothing is said of its safety

_Check = Callable[[Evidence, str], Iterator[str]]  # is given a dataset's name


def warnings(evidence: Evidence) -> list[str]:
    """Returns the warnings about the whole experiment, and then those about each dataset."""
    sentences = [
        *_margin_in_points(evidence),
        *_missing_results(evidence.tuning),
        *_short_tpe(evidence.tuning),
        *_full_batch_optimizers(evidence),
        *_mixed_setups(evidence),
        *_failed_finals(evidence),
    ]
    dataset_checks: list[tuple[_Check, Evidence]] = [  # each with the evidence that it is about
        (_another_model_is_saved, evidence),
        (_no_model, evidence.tuning),
        (_for_each_model(_no_model_in_race), evidence),
        (_no_gain, evidence),
        (_for_each_model(_diverged_and_failed_trials), evidence.tuning),
        (_bad_outputs, evidence),
        (_for_each_model(winners_at_bounds), evidence.tuning),
        (_for_each_model(open_brackets), evidence.tuning),
        (_for_each_model(_unsafe_early_stopping), evidence.tuning),
        (_won_by_sweep, evidence.tuning),
    ]
    for dataset in evidence.datasets:
        prefix = f"{dataset}: " if len(evidence.datasets) > 1 else ""
        for check, subject in dataset_checks:
            sentences += [prefix + sentence for sentence in check(subject, dataset)]
    return sentences


def _for_each_model(check: _Check) -> _Check:
    """Makes a check look at each listed model alone, and say which one it has found something about."""

    def checked(evidence: Evidence, dataset: str) -> Iterator[str]:
        for model, own in evidence.for_model.items():
            if dataset in own.datasets:
                yield from (f"{model}: {sentence}" if model else sentence for sentence in check(own, dataset))

    return checked


def _margin_in_points(evidence: Evidence) -> Iterator[str]:
    """Warns of a margin that seems to be copied from a table, and so makes nearly everything equivalent."""
    label = metric_label(evidence)
    if label.factor == 100 and evidence.margin >= MARGIN_IN_POINTS:
        yield (
            f"report.margin is {evidence.margin:g} on the scale of {label.key}, from 0 to 1, which is "
            f"{label.amount(evidence.margin)} points of {label.name}. If you meant points, set it to "
            f"{evidence.margin / 100:g}."
        )


def _missing_results(evidence: Evidence) -> Iterator[str]:
    records = evidence.records
    planned = set(evidence.start.cells)
    every_combination = product(evidence.seeds, evidence.datasets, evidence.arms)
    cells = [arm.cell(dataset, seed) for seed, dataset, arm in every_combination]
    waiting = [str(cell) for cell in cells if cell in planned and not records.search(cell)]
    if waiting:
        yield f"Missing searches: {listed(waiting, 3)}. If the run has stopped, repeat its command to resume it."
    unplanned = [str(cell) for cell in cells if cell not in planned]
    if unplanned:
        yield f"Missing searches, which none of these experiments planned: {listed(unplanned, 3)}."
    for metric in evidence.start.metrics:
        unscored = [search.cell for search in records.searches if evidence.lacks(search, metric)]
        if unscored:
            if all(records.plans_metric(cell, metric) for cell in unscored):
                remedy = "The metric is in the spec, and these are not scored yet: repeat the run's command."
            else:
                remedy = "Add it to that experiment's metrics, and run it again."
            yield (
                f"Not scored by {metric}: {listed(list(map(str, unscored)), 3)}. Its figures are from the other "
                f"searches, whatever a table's seeds column says. {remedy}"
            )


def _short_tpe(evidence: Evidence) -> Iterator[str]:
    random_start = evidence.start.random_start
    most_chosen: dict[str, int] = {}  # by strategy: the most trials that any of its searches ran after the random ones
    for search in evidence.records.searches:
        strategy = search.cell.strategy
        if described(strategy).has_random_start:
            trials = sum(trial.stage == "search" for trial in evidence.records.trials_of(search.cell))
            most_chosen[strategy] = max(most_chosen.get(strategy, 0), trials - random_start)
    for strategy, count in most_chosen.items():
        if count < MIN_TPE_TRIALS:
            yield (
                f"{strategy} chose at most {counted(count, 'trial')} a search after its random start of "
                f"{random_start}, so it is too short to be more than random search. "
                f"Raise search.budget to {max(10, random_start + MIN_TPE_TRIALS)} or more."
            )


def _full_batch_optimizers(evidence: Evidence) -> Iterator[str]:
    for name in evidence.optimizers:
        if name in OPTIMIZERS and OPTIMIZERS[name].full_batch:
            yield f"Each step of {name} read the whole training split, so it had far more compute than the others."


def _mixed_setups(evidence: Evidence) -> Iterator[str]:
    """Warns if the devices, precisions or library versions differ. Start rows have the driver's, setups a worker's."""
    starts = evidence.records.starts
    setups = evidence.records.setups
    driver_devices = distinct(start.device for start in starts)
    worker_devices = distinct(setup.device for setup in setups)
    seen = {
        "device": worker_devices if len(worker_devices) >= len(driver_devices) else driver_devices,
        "precision": distinct(start.precision for start in starts if start.precision != "auto"),
    }
    recorded_versions = [start.versions for start in starts] + [setup.versions for setup in setups]
    for library in ("torch", "transformers"):
        seen[f"{library} version"] = distinct(each[library] for each in recorded_versions if library in each)
    for what, values in seen.items():
        if len(values) > 1:
            yield f"These results come from more than one {what}: {listed(values)}."


def _failed_finals(evidence: Evidence) -> Iterator[str]:
    """Gives the reasons for which finals failed, since no trial's row has them."""
    reasons = Counter(reason_in(failure.traceback) for failure in evidence.records.failures if failure.final)
    for reason, count in reasons.most_common(MAX_REASONS):
        yield f"{counted(count, 'final')} failed: {_shortened(reason)}."


def _shortened(reason: str) -> str:
    return reason[:MAX_REASON_CHARACTERS].removesuffix(".")


def _no_model(evidence: Evidence, dataset: str) -> Iterator[str]:
    no_winner = _arms_without_model(evidence, dataset, had_winner=False)
    if no_winner:
        yield f"There is no winner for {no_winner}: every trial diverged, failed or stopped early."
    no_final = _arms_without_model(evidence, dataset, had_winner=True)
    if no_final:
        yield f"The winner's final failed or diverged for {no_final}. Repeat the run's command to retry a failed one."


def _arms_without_model(evidence: Evidence, dataset: str, *, had_winner: bool) -> str:
    """Lists the arms and seeds that gave no model, as in `sgd default (seed 1, 2)`."""
    phrases = []
    for arm in evidence.arms_of(dataset):
        searches = evidence.searches(dataset, arm)
        without_model = sorted(evidence.seeds_without_model(dataset, arm))
        seeds = [str(seed) for seed in without_model if (searches[seed].winner is not None) == had_winner]
        if seeds:
            phrases.append(f"{arm} (seed {', '.join(seeds)})")
    return listed(phrases, 4)


def _no_model_in_race(evidence: Evidence, dataset: str) -> Iterator[str]:
    """Covers the retired rivals too, since a seed without a model may be what retired them."""
    if not evidence.is_raced(dataset):
        return
    trials = evidence.trials(dataset, evidence.arms)
    diverged = []
    for arm in evidence.arms_of(dataset):
        seeds = [str(trial.cell.seed) for trial in trials if Arm.of(trial.cell) == arm and trial.status == "diverged"]
        if seeds:
            diverged.append(f"{arm} (seed {', '.join(seeds)})")
    if diverged:
        yield (
            f"These settings diverged on fresh seeds: {listed(diverged, 4)}. Such a seed counts as the untrained "
            "model. Give them lower learning rates."
        )
    for optimizer in distinct(trial.optimizer for trial in trials):
        yield from _failed_trials(optimizer, [each for each in trials if each.optimizer == optimizer], "race training")
    no_final = _arms_without_model(evidence, dataset, had_winner=True)
    if no_final:
        yield f"A race's final failed or diverged for {no_final}. Repeat the run's command to retry a failed one."


def _another_model_is_saved(evidence: Evidence, dataset: str) -> Iterator[str]:
    saved = evidence.records.saved_model(dataset)
    chosen = chosen_model(evidence, dataset)
    if saved and chosen and saved != chosen[1].key:
        yield (
            "The model in models/, and its spec, are not those of this answer. They are replaced when the run goes on "
            "to its end with these report keys, or for a folder of release 0.1.0, when it trains anything more."
        )
    elif not chosen and saved in evidence.records.finals_before_growth:
        yield "The model in models/, and its spec, are from before the spec was changed. It has given no model since."


def _contenders(evidence: Evidence, dataset: str) -> list[Arm]:
    """Returns the arms that one might still use: in a race, the choice and the rivals that are left."""
    now = standing(evidence, dataset) if evidence.is_raced(dataset) else None
    return [now.choice, *now.left] if now else evidence.arms_of(dataset)


def _no_gain(evidence: Evidence, dataset: str) -> Iterator[str]:
    arms = []
    for arm in _contenders(evidence, dataset):
        gains = evidence.gains(dataset, arm)
        if gains and fmean(gains) <= evidence.margin:
            arms.append(str(arm))
    if arms:
        label = metric_label(evidence)
        yield (
            f"No gain over the {baseline_name(evidence)} model, beyond the margin of {label.amount(evidence.margin)} "
            f"in test {label.in_sentence}: {listed(arms, 4)}. Train for longer, or at other learning rates."
        )


def _diverged_and_failed_trials(evidence: Evidence, dataset: str) -> Iterator[str]:
    all_trials = evidence.trials(dataset, evidence.arms)
    for optimizer in distinct(trial.optimizer for trial in all_trials):
        trials = [trial for trial in all_trials if trial.optimizer == optimizer]

        diverged = [trial for trial in trials if trial.status == "diverged"]
        # `auto` looks for the rate that is too high, and moves away from it by itself.
        wasted = [trial for trial in diverged if trial.cell.strategy != AUTO or len(diverged) == len(trials)]
        if len(wasted) >= DIVERGED_SHARE * len(trials):
            values = [trial.params.get("lr") for trial in diverged]
            lowest = min((value for value in values if isinstance(value, float)), default=None)
            advice = "" if lowest is None else f", from lr {hyperparameter(lowest)} up. Give it lower learning rates"
            yield f"{optimizer}: {len(diverged)} of {counted(len(trials), 'trial')} diverged{advice}."
        yield from _failed_trials(optimizer, trials, "trial")


def _failed_trials(optimizer: str, trials: list[TrialRecord], noun: str) -> Iterator[str]:
    reasons = Counter(trial.reason for trial in trials if trial.status == "failed").most_common()
    for reason, count in reasons[:MAX_REASONS]:
        because = f": {_shortened(reason)}" if reason else ""
        yield f"{optimizer}: {counted(count, noun)} failed{because}. Repeat the run's command to retry them."
    others = sum(count for _, count in reasons[MAX_REASONS:])
    if others:
        yield f"{optimizer}: {counted(others, f'more {noun}')} failed for other reasons. trials.csv has each reason."


def _bad_outputs(evidence: Evidence, dataset: str) -> Iterator[str]:
    contenders = _contenders(evidence, dataset)
    empty = _arms_with_high_share(evidence, dataset, contenders, "empty_share")
    if empty:
        yield f"Test outputs are empty: {empty}. Such a model has learned next to nothing: train it for longer."
    # The length limit lowers the scores of the text, and by those it may be what retired a rival.
    arms = contenders if evidence.metric == LOSS else evidence.arms_of(dataset)
    capped = _arms_with_high_share(evidence, dataset, arms, "capped_share")
    if capped:
        yield (
            f"Test outputs are capped at the length limit: {capped}. "
            "Raise generate.max_new_tokens, unless the outputs only repeat themselves."
        )


def _arms_with_high_share(evidence: Evidence, dataset: str, arms: list[Arm], field: str) -> str:
    """Lists the arms whose finals have a high mean in this field, worst first, as in `40% for sgd default`."""
    shares = {}
    for arm in arms:
        finals = evidence.finals(dataset, arm).values()
        if finals:
            shares[arm] = fmean(getattr(final, field) or 0 for final in finals)
    worst_first = sorted(shares, key=lambda arm: -shares[arm])
    return listed([f"{shares[arm]:.0%} for {arm}" for arm in worst_first if shares[arm] >= BAD_OUTPUT_SHARE], 3)


def _unsafe_early_stopping(evidence: Evidence, dataset: str) -> Iterator[str]:
    """Warns if strategies pruned at rungs where the full curves of other searches show that to be unsafe."""
    grid = evidence.start.grids[dataset]
    settings = evidence.start.spec["search"]
    rungs = Problem({}, 0, grid, 0, settings["eta"], first_rung=settings["first_rung"]).rungs
    pruners = {trial.cell.strategy for trial in evidence.trials(dataset, evidence.arms) if trial.status == "pruned"}
    if not any(described(name).halves for name in pruners) or len(rungs) < 2:
        return
    curve_sets = list(_full_curves(evidence, dataset))
    if not curve_sets:
        return

    from raybench.search import safety  # it imports scipy.stats, which is slow

    unsafe = []
    first_safe_rungs = []  # as numbers of evaluations, with 0 where no rung is safe
    for curve_set in curve_sets:
        examined = safety.examine(curve_set, grid, rungs, settings["eta"])
        first_safe = safety.first_safe(examined)
        if first_safe is not examined[0]:
            unsafe.append(curve_set)
            first_safe_rungs.append(first_safe.evaluation if first_safe else 0)
    if not unsafe:
        return
    if all(first_safe_rungs):
        remedy = f"Set search.first_rung: {max(first_safe_rungs)}."
    else:
        remedy = "Prefer a strategy that trains to the end."
    fewest_curves = min(len(curve_set.curves) for curve_set in unsafe)
    if fewest_curves < safety.ENOUGH_CURVES:
        remedy += f" With only {fewest_curves} full curves, this is a hint."
    names = listed([curve_set.name for curve_set in unsafe], 4)
    yield f"Early stopping looks unsafe for {names}: the trials that end best don't lead at the first rung. {remedy}"


def _full_curves(evidence: Evidence, dataset: str) -> Iterator[CurveSet]:
    """Yields the unpruned curves of each optimizer and mode that has enough of them to judge early stopping."""
    grid = evidence.start.grids[dataset]
    for optimizer, mode in product(evidence.optimizers, evidence.modes):
        curves = [curve_of(trial, evidence.records) for trial in unpruned(evidence, dataset, optimizer, mode)]
        without_gaps = [curve for curve in curves if curve.steps and curve.steps == grid[: len(curve.steps)]]
        curve_set = CurveSet(f"{optimizer} {mode}", evidence.start.objective, evidence.start.maximize, without_gaps)
        if len({curve.final for curve in curve_set.finished}) >= MIN_CURVES_FOR_EARLY_STOPPING:
            yield curve_set


def _won_by_sweep(evidence: Evidence, dataset: str) -> Iterator[str]:
    arms = []
    for arm in evidence.arms_of(dataset):
        searches = evidence.searches(dataset, arm).values()
        if any(search.before_sweep not in (None, search.objective) for search in searches):
            arms.append(str(arm))
    if arms and len(evidence.strategies) > 1:
        yield (
            f"The sweep, not the strategy, found winners for {listed(arms, 4)}. "
            "Compare the strategies by the objective column of their table, which is from before the sweep."
        )
