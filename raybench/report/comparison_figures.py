"""Draws the figures that set rivals side by side: their paired differences, and the models' scores by cost."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from raybench.report import canvas, model_tables
from raybench.report.canvas import LabelledRow, LineStyle, Plot
from raybench.report.evidence import Evidence
from raybench.report.labels import metric_label
from raybench.report.tables import RACE_LEAVES_OPEN
from raybench.report.verdicts import Comparison, best_arms


def differences(evidence: Evidence, scope: str, comparisons: Sequence[Comparison], name: str) -> Iterator[Plot]:
    """Draws the interval and the verdict of each of a scope's comparisons, with a panel for each question."""
    with_interval = [comparison for comparison in comparisons if comparison.scope == scope and comparison.interval]
    by_question = {question: list(group) for question, group in groupby(with_interval, lambda each: each.question)}
    if not by_question:
        return
    label = metric_label(evidence)
    rows = {
        question: [LabelledRow(" − ".join(each.sides), str(each.verdict)) for each in group]
        for question, group in by_question.items()
    }
    direction = "right" if evidence.sign > 0 else "left"
    x_label = f"difference in test {label.name} (the first is better to the {direction})"
    figure, all_axes = canvas.row_panels(rows, x_label)
    is_logarithmic = [
        _draw_intervals(evidence, axes, group) for axes, group in zip(all_axes, by_question.values(), strict=True)
    ]
    note = (
        f"Paired by seed, with corrected 95% intervals. The grey band is the margin, ±{label.amount(evidence.margin)}."
    )
    if any(is_logarithmic):
        note += " Where it would be too thin to see, the axis is logarithmic outside it."
    dataset = scope if scope in evidence.datasets else None
    if evidence.is_raced(dataset):
        note += f" {RACE_LEAVES_OPEN}"
    yield canvas.render(figure, name, dataset, "Paired differences", note)


def _draw_intervals(evidence: Evidence, axes: Axes, comparisons: list[Comparison]) -> bool:
    """Draws each comparison in a row, over the margin's band. Returns whether the axis is logarithmic."""
    factor = metric_label(evidence).factor
    styles = canvas.optimizer_styles(evidence.optimizer_names)
    ends = []
    for row, comparison in enumerate(comparisons):
        assert comparison.interval
        mean, low, high = (factor * value for value in comparison.interval)
        first_arm, _ = comparison.contrast.pairs[0]
        is_of_one_optimizer = comparison.question in ("optimizer", "mode")
        colour = styles[first_arm.optimizer]["color"] if is_of_one_optimizer else "#333333"
        fill = "white" if comparison.verdict == "undecided" else colour
        axes.plot([low, mean, high], [row] * 3, "-o", color=colour, markevery=[1], mfc=fill, markersize=5)
        ends += [low, high]
    return canvas.show_margin(axes, factor * evidence.margin, min(ends), max(ends))


def model_cost(evidence: Evidence, dataset: str) -> Iterator[Plot]:
    """Draws each listed model's test score against its training time, and against its size."""
    label = metric_label(evidence)
    styles = canvas.strategy_styles(evidence.models)
    costs = {arm: model_tables.cost_of(evidence, dataset, arm) for arm in best_arms(evidence, dataset).values()}
    known = {arm: cost for arm, cost in costs.items() if cost}
    if len(known) < 2:
        return
    markers: dict[str, LineStyle] = {arm.model: styles[arm.model] | {"linestyle": "", "markersize": 6} for arm in known}
    figure, (by_time, by_size) = canvas.panels(["time", "size"], "", f"test {label.name}", markers)
    panels = [
        (by_time, "seconds for one training", {arm: cost.seconds for arm, cost in known.items()}),
        (by_size, "million parameters", {arm: cost.parameters / 1e6 for arm, cost in known.items()}),
    ]
    for axes, x_label, amounts in panels:
        for arm, amount in amounts.items():
            scores = label.factor * np.array(list(evidence.scores(dataset, arm).values()))
            deviation = scores.std(ddof=1) if len(scores) > 1 else None
            axes.errorbar(amount, scores.mean(), deviation, elinewidth=1, alpha=0.85, **markers[arm.model])
        axes.set(xlabel=x_label, xlim=(0, 1.1 * max(amounts.values())))
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    note = (
        "Each model has the settings that lead on validation. Points are means over seeds, and bars ± one sample "
        f"standard deviation. {model_tables.note_on_seconds(evidence)}"
    )
    yield canvas.render(figure, "model_cost", dataset, "Score against training time and size", note)
