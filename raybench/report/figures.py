"""Draws the report's figures. `draw`, at the end, picks them by name. One with nothing to show is not drawn."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from raybench.metrics.registry import LOSS
from raybench.report import canvas, tuning
from raybench.report.canvas import LabelledRow, LineStyle, Plot
from raybench.report.comparison_figures import differences, model_cost
from raybench.report.evidence import Arm, Evidence, distinct
from raybench.report.known_trials import all_trials
from raybench.report.labels import MetricLabel, baseline_name, built_in_label, metric_label
from raybench.report.spending import finishers
from raybench.report.text import capitalized, counted
from raybench.report.verdicts import QUESTIONS, Comparison, scopes, within
from raybench.results.rows import Evaluation, TrialRecord
from raybench.search.curves import common_curve


class _SeedCurves(NamedTuple):
    """One arm's curves, at the same points for every seed."""

    x: npt.ArrayLike
    y: npt.ArrayLike  # (seeds, len(x))

    def shown_as(self, label: MetricLabel) -> tuple[npt.ArrayLike, npt.ArrayLike]:
        return self.x, label.factor * np.asarray(self.y, float)


def _styles(evidence: Evidence) -> dict[str, LineStyle]:
    return canvas.optimizer_styles(evidence.optimizer_names)


def _legend(evidence: Evidence) -> dict[str, LineStyle]:
    styles = _styles(evidence)
    return {name: styles[name] for name in evidence.optimizers}


def _band_note(evidence: Evidence) -> str:
    if len(evidence.seeds) == 1:
        return f"This is from seed {evidence.seeds[0]}."
    return "Lines are means over seeds, and bands ± one sample standard deviation, cut at the lowest seed if below 0."


def _objective(evidence: Evidence) -> MetricLabel:
    return metric_label(evidence, evidence.start.objective)


def _tuned_modes(evidence: Evidence) -> list[str]:
    return [mode for mode in evidence.modes if mode != "default"]


def _scale_objective_axis(evidence: Evidence, all_axes: Sequence[Axes]) -> None:
    if evidence.start.objective == LOSS:
        canvas.use_log_y_if_wide(all_axes)


def curves(evidence: Evidence, dataset: str) -> Iterator[Plot]:
    """Draws the finals' training loss against steps, and then each validation metric."""
    arms = [arm for arm in evidence.compared_arms(dataset) if evidence.finals(dataset, arm)]
    modes = [mode for mode in evidence.modes if any(arm.mode == mode for arm in arms)]
    searched_by = f", as searched by {evidence.strategy}" if evidence.strategies else ""
    note = f"The finals of each mode{searched_by}. {_band_note(evidence)}"
    titles = modes
    if evidence.is_raced(dataset):
        titles = [f"{mode} ({_seed_counts(evidence, dataset, arms, mode)})" for mode in modes]
        note += " The seeds are the race's, of which a setting that was retired earlier has fewer."
    for metric in [None, *evidence.start.metrics]:
        lines = {arm: _final_curves(evidence, dataset, arm, metric) for arm in arms}
        if not any(lines.values()):
            continue
        label = metric_label(evidence, metric) if metric else built_in_label(LOSS, maximize=False)
        split = "validation" if metric else "training"
        figure, all_axes = canvas.panels(titles, "steps", f"{split} {label.name}", _legend(evidence))
        for arm, line in lines.items():
            if line:
                canvas.band(all_axes[modes.index(arm.mode)], *line.shown_as(label), _styles(evidence)[arm.optimizer])
        if metric in (None, LOSS):
            canvas.use_log_y_if_wide(all_axes)
        name = f"{split} {label.key}".replace(" ", "_")
        title = f"{capitalized(split)} {label.name} against steps"
        yield canvas.render(figure, name, dataset, title, f"{note} {label.scale_note}".rstrip())


def _seed_counts(evidence: Evidence, dataset: str, arms: list[Arm], mode: str) -> str:
    """Says how many seeds the lines of one mode have, as in `5 seeds` or `3 to 8 seeds`."""
    counts = [len(evidence.finals(dataset, arm)) for arm in arms if arm.mode == mode]
    most = counted(max(counts), "seed")
    return most if min(counts) == max(counts) else f"{min(counts)} to {most}"


def _final_curves(evidence: Evidence, dataset: str, arm: Arm, metric: str | None) -> _SeedCurves | None:
    """Returns the finals' validation scores, or with no `metric` their training losses, where all seeds have one."""
    by_seed = []
    for evaluations in _final_evaluations(evidence, dataset, arm):
        values = {step: each.scores.get(metric) if metric else each.train_loss for step, each in evaluations.items()}
        by_seed.append({step: value for step, value in values.items() if value is not None})
    steps = [step for step in by_seed[0] if all(step in curve for curve in by_seed)]
    if not steps:
        return None
    return _SeedCurves(steps, [[curve[step] for step in steps] for curve in by_seed])


def _final_evaluations(evidence: Evidence, dataset: str, arm: Arm) -> Iterator[dict[int, Evaluation]]:
    """Yields each seed's final's evaluations by step. The steps are on one axis, whatever the winner's batch size."""
    searches = evidence.searches(dataset, arm)
    for seed, final in evidence.finals(dataset, arm).items():
        search = searches[seed]
        winner = None if search.winner is None else evidence.records.trial(search.cell, search.winner)
        if winner:
            yield common_curve(winner, final.curve, evidence.start)
        else:
            yield {evaluation.step: evaluation for evaluation in final.curve}


def best_so_far(evidence: Evidence, dataset: str) -> Iterator[Plot]:
    """Draws each strategy's best objective so far against compute, with a panel for each optimizer and mode."""
    lines = {}
    for arm in evidence.arms_of(dataset):
        line = _best_so_far_curves(evidence, dataset, arm) if arm.mode != "default" else None
        if line:
            lines[arm] = line
    if not lines:
        return
    titles = distinct(f"{arm.optimizer} {mode}" for mode in evidence.modes for arm in lines if arm.mode == mode)
    optimizers = {arm.optimizer for arm in lines}
    columns = max(2, min(5, len(optimizers)))  # so that each mode has a row
    styles = canvas.strategy_styles(evidence.strategies)
    y_label = f"best validation {_objective(evidence).name}"
    figure, all_axes = canvas.panels(titles, "full trainings", y_label, styles, max_columns=columns, share_y=False)
    for arm, line in lines.items():
        axes = all_axes[titles.index(f"{arm.optimizer} {arm.mode}")]
        canvas.band(axes, *line.shown_as(_objective(evidence)), styles[arm.strategy], stepped=True)
    for axes in all_axes:
        axes.set_xlim(0, 1.04 * evidence.start.spec["search"]["budget"])
        _scale_objective_axis(evidence, [axes])
    note = (
        "The best full-length trial so far, against the compute charged. A line starts once every seed with a "
        "winner has one, which for a halving strategy can be at its very end. Each panel has its own scale. "
        f"{_band_note(evidence)}"
    )
    yield canvas.render(figure, "best_so_far", dataset, "Best so far against compute", note)


def _best_so_far_curves(evidence: Evidence, dataset: str, arm: Arm) -> _SeedCurves | None:
    """Returns each seed's best objective against compute in full trainings, or None if no seed has a winner."""
    searches = evidence.searches(dataset, arm).values()
    by_seed = [finishers(evidence, search.cell) for search in searches]
    by_seed = [finished for finished in by_seed if finished]
    if not by_seed:
        return None
    finish_steps = [[spent for spent, _ in finished] for finished in by_seed]
    first_step = max(own_steps[0] for own_steps in finish_steps)  # from here on, every seed has a full-length trial
    last_step = max(search.charged for search in searches)
    steps = sorted({step for own_steps in finish_steps for step in own_steps if step >= first_step} | {last_step})

    better_of = np.maximum if evidence.start.maximize else np.minimum
    best_objectives = []
    for finished, own_steps in zip(by_seed, finish_steps, strict=True):
        running_best = better_of.accumulate([trial.objective or 0 for _, trial in finished])
        latest_finished = np.searchsorted(own_steps, steps, "right") - 1
        best_objectives.append(running_best[latest_finished])
    full_length = evidence.start.grids[dataset][-1]
    return _SeedCurves(np.array(steps) / full_length, best_objectives)


def learning_rate(evidence: Evidence, dataset: str) -> Iterator[Plot]:
    """Draws each full-length trial's objective against its learning rate, with a panel for each mode and the sweep."""
    by_panel: dict[str, list[TrialRecord]] = {}
    for trial in all_trials(evidence, dataset):
        has_tuned_rate = trial.cell.mode != "default" and isinstance(trial.params.get("lr"), float)
        if has_tuned_rate and trial.status in ("completed", "diverged") and trial.optimizer in evidence.start.spaces:
            title = "sweep" if trial.stage == "sweep" else trial.cell.mode
            by_panel.setdefault(title, []).append(trial)
    if all(trial.objective is None for trials in by_panel.values() for trial in trials):
        return
    titles = [title for title in ("basic", "full", "sweep") if title in by_panel]
    styles = _styles(evidence)
    markers = {optimizer: styles[optimizer] | {"linestyle": ""} for optimizer in evidence.start.spaces}
    objective = _objective(evidence)
    figure, all_axes = canvas.panels(titles, "learning rate", f"validation {objective.name}", markers)
    for title, axes in zip(titles, all_axes, strict=True):
        trials = by_panel[title]
        low = min(map(_learning_rate_of, trials))
        high = max(map(_learning_rate_of, trials))
        if low > 0 and high > 15 * low:
            axes.set(xlim=(low / 1.5, high * 1.5), xscale="log")
            canvas.set_log_ticks(axes.xaxis, low, high)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(4))
        for optimizer, marker in markers.items():
            _scatter(axes, [trial for trial in trials if trial.optimizer == optimizer], marker, objective.factor)
    _scale_objective_axis(evidence, all_axes)
    note = (
        "Each point is a trial that reached full length, from any seed or strategy. Early stopping leaves out bad "
        "learning rates. A cross along the top is a trial that diverged."
    )
    if evidence.records.rounds:
        note += " A column of points is one setting on the race's fresh seeds."
    if evidence.records.earlier_trials:
        note += " The trials of this folder's earlier ranges and budgets are shown too."
    yield canvas.render(figure, "learning_rate", dataset, "Score against learning rate", note)


def _learning_rate_of(trial: TrialRecord) -> float:
    return float(trial.params["lr"] or 0)


def _scatter(axes: Axes, trials: list[TrialRecord], marker: LineStyle, factor: int) -> None:
    """Draws a point for each trial, a line through each sweep, and a cross at the top for each trial that diverged."""
    colour = marker["color"]
    axes.plot(*_points(trials, factor), alpha=0.7, markeredgewidth=0, **marker)
    swept = [trial for trial in trials if trial.stage == "sweep"]
    for _, one_sweep in groupby(swept, lambda trial: trial.cell):
        in_order = sorted(one_sweep, key=_learning_rate_of)
        axes.plot(*_points(in_order, factor), color=colour, linewidth=0.7, alpha=0.7)
    diverged_at = distinct(_learning_rate_of(trial) for trial in trials if trial.objective is None)
    if diverged_at:
        transform = axes.get_xaxis_transform()  # x is a learning rate, and y goes from 0 to 1 up the panel
        top = [1] * len(diverged_at)
        axes.scatter(diverged_at, top, s=14, c=colour, marker="x", lw=0.8, transform=transform, clip_on=False)


def _points(trials: Iterable[TrialRecord], factor: int) -> tuple[list[float], list[float]]:
    """Returns the learning rates and the objectives of the trials that have one, without repeated points."""
    points = distinct((_learning_rate_of(trial), trial.objective) for trial in trials if trial.objective is not None)
    return [x for x, _ in points], [factor * y for _, y in points]


def expected_best(evidence: Evidence, dataset: str) -> Iterator[Plot]:
    """Draws each optimizer's expected best objective against the number of random trials."""
    lines = {}
    for mode in _tuned_modes(evidence):
        for optimizer in evidence.optimizers:
            by_seed = tuning.expected_best(evidence, dataset, optimizer, mode)
            if by_seed:
                trials = min(map(len, by_seed))
                lines[optimizer, mode] = _SeedCurves(range(1, trials + 1), [curve[:trials] for curve in by_seed])
    if not lines:
        return
    modes = distinct(mode for _, mode in lines)
    y_label = f"expected best validation {_objective(evidence).name}"
    figure, all_axes = canvas.panels(modes, "random trials", y_label, _legend(evidence))
    for (optimizer, mode), line in lines.items():
        canvas.band(all_axes[modes.index(mode)], *line.shown_as(_objective(evidence)), _styles(evidence)[optimizer])
    _scale_objective_axis(evidence, all_axes)
    note = (
        "The best score to expect from this many trials. It uses only the strategy random, which prunes no trial. "
        f"A trial that diverged counts as the {baseline_name(evidence)} model. {_band_note(evidence)}"
    )
    yield canvas.render(figure, "expected_best", dataset, "Expected best score against the number of trials", note)


def importance(evidence: Evidence, dataset: str) -> Iterator[Plot]:
    """Draws a bar for the importance of each hyperparameter of each optimizer."""
    shares = {}
    trial_counts = []
    for optimizer in evidence.optimizers:
        share_by_key, trials = tuning.importance(evidence, dataset, optimizer)
        if trials:
            trial_counts.append(f"{trials} for {optimizer}")
        if share_by_key:
            shares[optimizer] = share_by_key
    if not shares:
        return
    rows = {optimizer: [LabelledRow(key) for key in by_key] for optimizer, by_key in shares.items()}
    figure, all_axes = canvas.row_panels(rows, "share of the optimizer's importance")
    for axes, (optimizer, by_key) in zip(all_axes, shares.items(), strict=True):
        axes.barh(range(len(by_key)), list(by_key.values()), height=0.3, color=_styles(evidence)[optimizer]["color"])
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    note = (
        "The bars show how far each hyperparameter sets the best trials of mode full apart, by Optuna's PED-ANOVA. "
        f"With few trials, even one that does nothing gets a share. Trials: {', '.join(trial_counts)}."
    )
    yield canvas.render(figure, "importance", dataset, "Hyperparameter importance", note)


# The figures by name. docs/formats.md lists these names, and `raybench.analyse` takes them.
_FOR_EACH_DATASET: dict[str, Callable[[Evidence, str], Iterator[Plot]]] = {
    "model_cost": model_cost,
    "curves": curves,
    "best_so_far": best_so_far,
    "learning_rate": learning_rate,
    "expected_best": expected_best,
    "importance": importance,
}
_FOR_EACH_SCOPE: dict[str, Sequence[str]] = {  # the questions that each figure of differences shows
    "differences": QUESTIONS,
    **{f"{question}_differences": [question] for question in QUESTIONS},
}
NAMES = [*_FOR_EACH_DATASET, *_FOR_EACH_SCOPE]


def draw(evidence: Evidence, comparisons: Sequence[Comparison], names: Sequence[str]) -> list[Plot]:
    """Draws the named figures for each dataset in turn, and then those over all datasets."""
    # Drawing makes much garbage. Without this, each collection would walk through all of the journal's rows.
    gc.freeze()
    try:
        with canvas.style():
            return list(_draw_for_all_models(evidence, comparisons, names))
    finally:
        gc.unfreeze()


def _draw_for_all_models(evidence: Evidence, comparisons: Sequence[Comparison], names: Sequence[str]) -> Iterator[Plot]:
    if evidence.models:
        across = [name for name in names if name == "model_cost" or name in _FOR_EACH_SCOPE]
        yield from _draw(evidence, within("", comparisons), across)
    for model, own in evidence.for_model.items():
        for plot in _draw(own, within(model, comparisons), names):
            yield plot._replace(title=own.titled(plot.title), model=model)


def _draw(evidence: Evidence, comparisons: Sequence[Comparison], names: Sequence[str]) -> Iterator[Plot]:
    for scope in scopes(evidence):
        for name in names:
            if name in _FOR_EACH_SCOPE:
                shown = [comparison for comparison in comparisons if comparison.question in _FOR_EACH_SCOPE[name]]
                yield from differences(evidence, scope, shown, name)
            elif scope in evidence.datasets:
                yield from _FOR_EACH_DATASET[name](
                    evidence if name in ("curves", "model_cost") else evidence.tuning, scope
                )
