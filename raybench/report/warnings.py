"""What a reader must know before trusting the answer. Each check gives sentences, with the remedy."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import product
from statistics import fmean

from raybench.errors import reason_in
from raybench.optimizers.registry import OPTIMIZERS
from raybench.report.bounds import at_bounds
from raybench.report.evidence import Arm, Evidence, distinct
from raybench.report.text import counted, listed, value
from raybench.report.tuning import unpruned
from raybench.results.rows import Cell
from raybench.search import safety
from raybench.search.curves import CurveSet, curve_of
from raybench.search.problem import Problem
from raybench.search.registry import LEARNERS

MANY_DIVERGED = 0.25
MOST_REASONS = 3  # for which one optimizer failed
MANY_OUTPUTS = 0.05
FEWEST_LEARNED = 5  # trials that TPE must choose itself, to be more than random
CURVES_FOR_A_HINT = 10  # on early stopping


def warnings(evidence: Evidence) -> list[str]:
    found = [*_missing(evidence), *_short_tpe(evidence), *_unequal(evidence), *_mixed(evidence)]
    found += _failed_finals(evidence)
    for dataset in evidence.datasets:
        prefix = f"{dataset}: " * (len(evidence.datasets) > 1)
        checks = _no_model, _no_gain, _broken, _outputs, at_bounds, _early_stopping, _swept
        found += [prefix + sentence for check in checks for sentence in check(evidence, dataset)]
    return found


def _arms_with(evidence: Evidence, dataset: str, holds: Callable[[Arm], object]) -> str:
    return listed([str(arm) for arm in evidence.arms_of(dataset) if holds(arm)], 4)


def _missing(evidence: Evidence) -> Iterator[str]:
    planned = set(evidence.start.cells)
    cells = [Cell(d, *arm, seed) for seed, d, arm in product(evidence.seeds, evidence.datasets, evidence.arms)]
    if waiting := [str(cell) for cell in cells if cell in planned and not evidence.records.search(cell)]:
        yield f"Missing cells: {listed(waiting, 3)}. Unless the run is still going, its command resumes it."
    if absent := [str(cell) for cell in cells if cell not in planned]:
        yield f"Missing cells, which none of these experiments planned: {listed(absent, 3)}."
    for metric in evidence.start.metrics:
        if unscored := [str(search.cell) for search in evidence.records.searches if evidence.lacks(search, metric)]:
            yield (
                f"Not scored by {metric}: {listed(unscored, 3)}. Its figures are from the other searches, whatever "
                "a table's seeds column says. Add it to that experiment's metrics, and run it again."
            )


def _short_tpe(evidence: Evidence) -> Iterator[str]:
    start, learned = evidence.start.random_start, dict[str, int]()
    for search in evidence.records.searches:
        if (strategy := search.cell.strategy) in LEARNERS:
            count = sum(trial.stage == "search" for trial in evidence.records.trials_of(search.cell))
            learned[strategy] = max(learned.get(strategy, 0), count - start)
    for strategy, count in learned.items():
        if count < FEWEST_LEARNED:
            yield (
                f"{strategy} chose at most {counted(count, 'trial')} a search after its random start of {start}, "
                "so it is too short to be more than random search. "
                f"Raise search.budget to {max(10, start + FEWEST_LEARNED)} or more."
            )


def _unequal(evidence: Evidence) -> Iterator[str]:
    for name in evidence.optimizers:
        if name in OPTIMIZERS and OPTIMIZERS[name].full_batch:
            yield f"Each step of {name} read the whole training split, so it had far more compute than the others."


def _mixed(evidence: Evidence) -> Iterator[str]:
    """Each start says what the driver had, and each worker what it had itself."""
    starts, setups = evidence.records.starts, evidence.records.setups
    versions = [start.versions for start in starts] + [setup.versions for setup in setups]
    kinds, devices = distinct(start.device for start in starts), distinct(setup.device for setup in setups)
    seen = {
        "device": devices if len(devices) >= len(kinds) else kinds,
        "precision": distinct(start.precision for start in starts if start.precision != "auto"),
        **{f"{name} version": distinct(v[name] for v in versions if name in v) for name in ("torch", "transformers")},
    }
    for what, found in seen.items():
        if len(found) > 1:
            yield f"These results come from more than one {what}: {listed(found)}."


def _no_model(evidence: Evidence, dataset: str) -> Iterator[str]:
    causes = {
        False: "There is no winner for {}: no training reached full length unbroken.",
        True: "The winner's final failed or diverged for {}. The run's command tries a failed one again.",
    }
    for won, cause in causes.items():
        lost = []
        for arm in evidence.arms_of(dataset):
            searches = evidence.searches(dataset, arm)
            if seeds := [s for s in sorted(evidence.lost(dataset, arm)) if (searches[s].winner is not None) == won]:
                lost.append(f"{arm} (seed {', '.join(map(str, seeds))})")
        if lost:
            yield cause.format(listed(lost, 4))


def _failed_finals(evidence: Evidence) -> Iterator[str]:
    """A final's failure is in no trial's row."""
    reasons = Counter(reason_in(failure.traceback) for failure in evidence.records.failures if failure.final)
    for reason, count in reasons.most_common(MOST_REASONS):
        yield f"{counted(count, 'final')} failed: {reason[:300].removesuffix('.')}."


def _no_gain(evidence: Evidence, dataset: str) -> Iterator[str]:
    def idle(arm: Arm) -> bool:
        return bool(gains := evidence.gains(dataset, arm)) and fmean(gains) <= evidence.margin

    if arms := _arms_with(evidence, dataset, idle):
        yield (
            f"No gain over the untrained model, beyond the margin of {evidence.margin:g} in test {evidence.metric}: "
            f"{arms}. Train for longer, or at other rates."
        )


def _broken(evidence: Evidence, dataset: str) -> Iterator[str]:
    everything = evidence.trials(dataset, evidence.arms)
    for optimizer in distinct(trial.optimizer for trial in everything):
        trials = [trial for trial in everything if trial.optimizer == optimizer]
        diverged = [trial for trial in trials if trial.status == "diverged"]
        if len(diverged) >= MANY_DIVERGED * len(trials):
            rates = [rate for trial in diverged if isinstance(rate := trial.params.get("lr"), float)]
            advice = f", from lr {value(min(rates))} up. Give it lower rates" if rates else ""
            yield f"{optimizer}: {len(diverged)} of {counted(len(trials), 'trial')} diverged{advice}."
        reasons = Counter(trial.reason for trial in trials if trial.status == "failed")
        for reason, count in reasons.most_common(MOST_REASONS):
            why = f": {reason[:300].removesuffix('.')}" if reason else ""
            yield f"{optimizer}: {counted(count, 'trial')} failed{why}. The run's command tries them again."
        if others := sum(count for _, count in reasons.most_common()[MOST_REASONS:]):
            yield f"{optimizer}: {counted(others, 'more trial')} failed otherwise. trials.csv has each reason."


def _outputs(evidence: Evidence, dataset: str) -> Iterator[str]:
    faults = {
        "empty_share": "are empty: {}. Such a model has learned next to nothing",
        "capped_share": "are capped at the length limit: {}. Raise generate.max_new_tokens, unless they only repeat",
    }
    for name, fault in faults.items():
        shares = {
            arm: fmean(getattr(final, name) or 0 for final in finals.values())
            for arm in evidence.arms_of(dataset)
            if (finals := evidence.finals(dataset, arm))
        }
        worst = sorted((arm for arm in shares if shares[arm] >= MANY_OUTPUTS), key=lambda arm: -shares[arm])
        if worst:
            yield f"Test outputs {fault.format(listed([f'{shares[arm]:.0%} for {arm}' for arm in worst], 3))}."


def _early_stopping(evidence: Evidence, dataset: str) -> Iterator[str]:
    """Judged on the curves of searches that stop nothing, at the rungs where the others did."""
    grid, objective, search = evidence.start.grids[dataset], evidence.start.objective, evidence.start.spec["search"]
    pruning = {trial.cell.strategy for trial in evidence.trials(dataset, evidence.arms) if trial.status == "pruned"}
    problem = Problem({}, 0, grid, 0, search["eta"], first_rung=search["first_rung"])
    rungs = problem.rungs if pruning - {"restart_halving"} else []  # that one has rounds of its own
    unsafe, later, fewest = [], [], safety.ENOUGH_CURVES
    for optimizer, mode in product(evidence.optimizers, evidence.modes if len(rungs) > 1 else []):
        recorded = (curve_of(trial, evidence.records) for trial in unpruned(evidence, dataset, optimizer, mode))
        curves = [curve for curve in recorded if curve.steps and curve.steps == grid[: len(curve.steps)]]
        task = CurveSet(dataset, objective, evidence.start.maximize, curves)
        if len({curve.final for curve in task.finished}) >= CURVES_FOR_A_HINT:
            examined = safety.examine(task, grid, rungs, problem.eta)
            if (first := safety.first_safe(examined)) is not examined[0]:
                unsafe.append(f"{optimizer} {mode}")
                later.append(first.evaluation if first else 0)
                fewest = min(fewest, len(curves))
    if unsafe:
        remedy = f"Set search.first_rung: {max(later)}" if all(later) else "Prefer a strategy that trains to the end"
        doubt = f" With only {fewest} full curves, this is a hint." * (fewest < safety.ENOUGH_CURVES)
        yield (
            f"Early stopping looks unsafe for {listed(unsafe, 4)}: the trials that end best don't lead at the first "
            f"rung. {remedy}.{doubt}"
        )


def _swept(evidence: Evidence, dataset: str) -> Iterator[str]:
    def by_sweep(arm: Arm) -> bool:
        return any(s.before_sweep not in (None, s.objective) for s in evidence.searches(dataset, arm).values())

    if len(evidence.strategies) > 1 and (arms := _arms_with(evidence, dataset, by_sweep)):
        yield (
            f"The sweep, not the strategy, found winners for {arms}. "
            "Compare the strategies by the objective column of their table, which is from before the sweep."
        )
