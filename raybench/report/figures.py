"""The figures of an experiment. Each function gives none where there is nothing to show."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from raybench.metrics.registry import LOSS
from raybench.report import canvas, tuning
from raybench.report.canvas import LineStyle, Plot
from raybench.report.evidence import Arm, Evidence, distinct
from raybench.report.formats import one_line
from raybench.report.spending import finishers
from raybench.report.tables import compared_arms
from raybench.report.verdicts import Comparison
from raybench.results.rows import Evaluation, TrialRecord
from raybench.search.curves import common_curve

_BAND = "Lines are means over seeds, and bands ± one sample standard deviation."


def _looks(evidence: Evidence) -> dict[str, LineStyle]:
    """Of the optimizers, and of those that a joint search chooses from."""
    return canvas.optimizer_styles(distinct([*evidence.start.spaces, *evidence.optimizers]))


def _legend(evidence: Evidence) -> dict[str, LineStyle]:
    return {name: _looks(evidence)[name] for name in evidence.optimizers}


def _tuned(evidence: Evidence) -> list[str]:
    return [mode for mode in evidence.modes if mode != "default"]


def _objective_scale(evidence: Evidence, found: Sequence[Axes]) -> None:
    if evidence.start.objective == LOSS:
        canvas.spread_out(found)


def _final_curves(evidence: Evidence, dataset: str, arm: Arm) -> Iterator[dict[int, Evaluation]]:
    """Yields each seed's, on one axis whatever the winner's batch size."""
    searches = evidence.searches(dataset, arm)
    for seed, final in evidence.finals(dataset, arm).items():
        search = searches[seed]
        winner = None if search.winner is None else evidence.records.trial(search.cell, search.winner)
        yield common_curve(winner, final.curve, evidence.start) if winner else {e.step: e for e in final.curve}


@canvas.styled
def curves(evidence: Evidence, dataset: str) -> Iterator[Plot]:
    """The training loss, and then each metric on validation."""
    arms = [arm for arm in compared_arms(evidence, dataset) if evidence.finals(dataset, arm)]
    modes = [mode for mode in evidence.modes if any(arm.mode == mode for arm in arms)]
    for metric in [None, *evidence.start.metrics]:

        def read(evaluation: Evaluation, metric: str | None = metric) -> float | None:
            return evaluation.scores.get(metric) if metric else evaluation.train_loss

        name, lines = f"validation {metric}" if metric else "training loss", {}
        for arm in arms:
            seeds = [{step: read(e) for step, e in curve.items()} for curve in _final_curves(evidence, dataset, arm)]
            if steps := [step for step in seeds[0] if all(curve.get(step) is not None for curve in seeds)]:
                lines[arm] = steps, [[curve[step] for step in steps] for curve in seeds]
        if not lines:
            continue
        figure, found = canvas.panels(modes, "steps", name, _legend(evidence))
        for arm, line in lines.items():
            canvas.band(found[modes.index(arm.mode)], *line, _looks(evidence)[arm.optimizer])
        if metric in (None, LOSS):
            canvas.spread_out(found)
        about = f"The finals of each mode{f', as searched by {evidence.strategy}' * bool(evidence.strategies)}. {_BAND}"
        yield canvas.finish(
            figure, name.replace(" ", "_"), dataset, f"{name[0].upper()}{name[1:]} against steps", about
        )


@canvas.styled
def best_so_far(evidence: Evidence, dataset: str) -> Iterator[Plot]:
    lines = {arm: line for arm in evidence.arms_of(dataset) if (line := _best_so_far(evidence, dataset, arm))}
    if not (
        places := distinct((arm.optimizer, mode) for mode in _tuned(evidence) for arm in lines if arm.mode == mode)
    ):
        return
    looks, objective = canvas.strategy_styles(evidence.strategies), evidence.start.objective
    columns = max(2, min(5, len(distinct(optimizer for optimizer, _ in places))))  # so that each mode has a row
    titles, y = [" ".join(place) for place in places], f"best validation {objective}"
    figure, found = canvas.panels(titles, "full trainings", y, looks, most_columns=columns, share_y=False)
    for arm, line in lines.items():
        canvas.band(found[places.index(arm[:2])], *line, looks[arm.strategy], steps=True)
    for axes in found:
        axes.set_xlim(0, 1.04 * evidence.start.spec["search"]["budget"])
        _objective_scale(evidence, [axes])
    about = (
        "The best full-length trial so far, against the compute charged. A line starts once every seed with a "
        "winner has one, which for a halving strategy can be at its very end. Each panel has its own scale. "
        f"{_BAND}"
    )
    yield canvas.finish(figure, "best_so_far", dataset, "Best so far against compute", about)


def _best_so_far(evidence: Evidence, dataset: str, arm: Arm) -> tuple[Any, Any] | None:
    searches, loss_to_minimize = evidence.searches(dataset, arm).values(), evidence.records.loss_to_minimize
    seeds = [done for search in searches if arm.mode != "default" and (done := finishers(evidence, search.cell))]
    if not seeds:
        return None
    first, last = max(done[0][0] for done in seeds), max(search.charged for search in searches)
    steps = np.array(sorted({spent for done in seeds for spent, _ in done if spent >= first} | {last}))
    rows = []
    for done in seeds:
        lowest = np.minimum.accumulate([loss_to_minimize(trial.objective or 0) for _, trial in done])
        rows.append(loss_to_minimize(1) * lowest[np.searchsorted([spent for spent, _ in done], steps, "right") - 1])
    return steps / evidence.start.grids[dataset][-1], rows


@canvas.styled
def rates(evidence: Evidence, dataset: str) -> Iterator[Plot]:
    groups: dict[str, list[TrialRecord]] = {}
    for trial in evidence.trials(dataset, (arm for arm in evidence.arms if arm.mode != "default")):
        if trial.status in ("completed", "diverged") and isinstance(trial.params.get("lr"), float):
            groups.setdefault("sweep" if trial.stage == "sweep" else trial.cell.mode, []).append(trial)
    titles = [name for name in ("basic", "full", "sweep") if name in groups]
    if not any(trial.objective is not None for trials in groups.values() for trial in trials):
        return
    legend = {
        name: look | {"linestyle": ""} for name, look in _looks(evidence).items() if name in evidence.start.spaces
    }
    figure, found = canvas.panels(titles, "learning rate", f"validation {evidence.start.objective}", legend)
    for title, axes in zip(titles, found, strict=True):
        low, high = min(map(_rate, groups[title])), max(map(_rate, groups[title]))
        if 0 < 15 * low < high:
            axes.set(xlim=(low / 1.5, high * 1.5), xscale="log")
            canvas.logarithmic(axes.xaxis, low, high)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(4))
        for name, look in legend.items():
            _scatter(axes, [trial for trial in groups[title] if trial.optimizer == name], look)
    _objective_scale(evidence, found)
    about = (
        "Each point is a trial that reached full length, from any seed or strategy. Early stopping leaves out bad "
        "rates. A cross along the top is a trial that diverged."
    )
    yield canvas.finish(figure, "learning_rate", dataset, "Score against learning rate", about)


def _rate(trial: TrialRecord) -> float:
    return float(trial.params["lr"] or 0)


def _scatter(axes: Axes, trials: list[TrialRecord], look: LineStyle) -> None:
    def points(chosen: Iterable[TrialRecord]) -> Any:
        return np.array(distinct((_rate(t), t.objective) for t in chosen if t.objective is not None)).reshape(-1, 2).T

    axes.plot(*points(trials), alpha=0.7, markeredgewidth=0, **look)
    for _, swept in groupby((trial for trial in trials if trial.stage == "sweep"), lambda trial: trial.cell):
        axes.plot(*points(swept), color=look["color"], linewidth=0.7, alpha=0.7)
    if broken := distinct(_rate(trial) for trial in trials if trial.objective is None):
        top = axes.get_xaxis_transform()  # x in rates, and y in heights of the panel
        axes.scatter(broken, [1] * len(broken), 14, look["color"], marker="x", lw=0.8, transform=top, clip_on=False)


@canvas.styled
def expected_best(evidence: Evidence, dataset: str) -> Iterator[Plot]:
    lines = {
        (name, mode): seeds
        for mode in _tuned(evidence)
        for name in evidence.optimizers
        if (seeds := tuning.expected_best(evidence, dataset, name, mode))
    }
    if not (modes := distinct(mode for _, mode in lines)):
        return
    y = f"expected best validation {evidence.start.objective}"
    figure, found = canvas.panels(modes, "random trials", y, _legend(evidence))
    for (name, mode), seeds in lines.items():
        count = min(map(len, seeds))
        rows = [curve[:count] for curve in seeds]
        canvas.band(found[modes.index(mode)], range(1, count + 1), rows, _looks(evidence)[name])
    _objective_scale(evidence, found)
    about = (
        "What to expect of the best of so many trials, from the strategy random alone, which prunes none. A trial "
        f"that diverged counts as the untrained model. {_BAND}"
    )
    yield canvas.finish(figure, "expected_best", dataset, "Expected best score against the number of trials", about)


@canvas.styled
def importance(evidence: Evidence, dataset: str) -> Iterator[Plot]:
    found = {name: tuning.importance(evidence, dataset, name) for name in evidence.optimizers}
    bars = [(name, key, share) for name, (shares, _) in found.items() for key, share in shares.items()]
    if not bars:
        return
    figure, [axes] = _stacked([[f"{name}: {key}" for name, key, _ in bars]])
    colours = [_looks(evidence)[name]["color"] for name, _, _ in bars]
    axes.barh(range(len(bars)), [share for _, _, share in bars], 0.7, color=colours)
    axes.set(xlim=(0, 1), xlabel="share of the optimizer's importance")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    counts = ", ".join(f"{count} for {name}" for name, (_, count) in found.items() if count)
    about = (
        "In mode full, by Optuna's PED-ANOVA: how far each key sets the best trials apart. With few trials, even a "
        f"key that does nothing gets a share. Trials: {counts}."
    )
    yield canvas.finish(figure, "importance", dataset, "Hyperparameter importance", about)


@canvas.styled
def differences(
    evidence: Evidence, scope: str, comparisons: Sequence[Comparison], kind: str = "differences"
) -> Iterator[Plot]:
    own = [comparison for comparison in comparisons if comparison.dataset == scope and comparison.interval]
    groups = [list(group) for _, group in groupby(own, lambda comparison: comparison.question)]
    if not groups:
        return
    figure, found = _stacked([[f"{c.contrast.a} − {c.contrast.b}" for c in group] for group in groups])
    for axes, group in zip(found, groups, strict=True):
        axes.set_title(group[0].question, loc="left")
        axes.axvspan(-evidence.margin, evidence.margin, color="#DDDDDD", linewidth=0)
        axes.axvline(0, color="#555555", linewidth=0.6)
        for row, comparison in enumerate(group):
            assert comparison.interval
            mean, low, high = comparison.interval
            optimizer = comparison.contrast.pairs[0][0].optimizer
            colour = "#333333" if comparison.question == "strategy" else _looks(evidence)[optimizer]["color"]
            face = "white" if comparison.verdict == "undecided" else colour
            axes.plot([low, mean, high], [row] * 3, "-o", color=colour, markevery=[1], mfc=face, markersize=5)
            axes.text(1.02, row, str(comparison.verdict), va="center", transform=axes.get_yaxis_transform())
    direction = "right" if evidence.sign > 0 else "left"
    found[-1].set_xlabel(one_line(f"difference in test {evidence.metric} (the first is better to the {direction})"))
    about = f"Paired by seed, with corrected 95% intervals. The grey band is the margin, ±{evidence.margin:g}."
    dataset = scope if scope in evidence.datasets else None
    yield canvas.finish(figure, kind, dataset, "Paired differences", about)


def _stacked(labels: list[list[str]]) -> tuple[Figure, list[Axes]]:
    """Panels one above another, each with a row for each of its labels."""
    heights = [0.19 * len(rows) + 0.1 for rows in labels]  # in inches, like all here
    left = 0.25 + 0.066 * max(len(label) for rows in labels for label in rows)
    width, height = left + 4.4, sum(heights) + 0.55 * len(labels) + 0.25
    figure, found, top = Figure(figsize=(width, height)), [], height - 0.3
    for rows, tall in zip(labels, heights, strict=True):
        axes = figure.add_axes((left / width, (top - tall) / height, 3.5 / width, tall / height))
        axes.set_yticks(range(len(rows)), rows)
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        found.append(axes)
        top -= tall + 0.55
    return figure, found
