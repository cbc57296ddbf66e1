"""Draws the best score so far against compute: a block for each task, with a panel for each strategy."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from raybench.replay.simulation import Outcome
from raybench.replay.study import BASELINE, ReplayResult
from raybench.search.curves import CurveSet

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

_STRATEGY_COLOUR = "#0072B2"
_BASELINE_COLOUR = "#777777"
_MAX_COLUMNS = 4


def draw(results: list[ReplayResult], stem: Path) -> None:
    """Writes the figure to `stem` with the suffixes .svg and .png."""
    from matplotlib.figure import Figure  # it is slow to import, and a replay without --out draws nothing

    from raybench.report.canvas import style

    panel_counts = [len(_strategies_shown(result)) for result in results]
    columns = min(_MAX_COLUMNS, max(panel_counts))
    row_counts = [math.ceil(count / columns) for count in panel_counts]
    heights = [1.9 * rows + 0.6 for rows in row_counts]  # in inches
    figure = Figure(figsize=(max(7, 2.8 * columns), sum(heights) + 0.7), layout="constrained")
    figure.suptitle(
        "Simulation on recorded curves: the best model so far, as median and quartiles.\n"
        "Grey is random search. The dashed line is a top-5% model.",
        fontsize=10,
    )
    blocks = figure.subfigures(len(results), 1, height_ratios=heights, squeeze=False)[:, 0]
    for block, result, rows in zip(blocks, results, row_counts, strict=True):
        _draw_task(block, result, rows, columns)
    with style():
        figure.savefig(stem.with_suffix(".svg"), metadata={"Date": None})
        figure.savefig(stem.with_suffix(".png"), dpi=110)


def _strategies_shown(result: ReplayResult) -> list[str]:
    """Returns the strategies that get a panel. Random search is in every panel, and gets its own only if alone."""
    return [name for name in result.outcomes if name != BASELINE] or [BASELINE]


def _draw_task(block: "SubFigure", result: ReplayResult, rows: int, columns: int) -> None:
    task = result.task
    strategies = _strategies_shown(result)
    block.suptitle(task.name, fontweight="bold", parse_math=False)
    block.supxlabel("compute, in full trainings", fontsize=9)
    block.supylabel(task.metric, fontsize=9, parse_math=False)
    panels = block.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for panel, name in zip(panels, strategies, strict=False):
        _draw_band(panel, task, result.outcomes[BASELINE], _BASELINE_COLOUR)
        if name != BASELINE:
            _draw_band(panel, task, result.outcomes[name], _STRATEGY_COLOUR)
        panel.axhline(task.shown(task.target), color="black", linestyle="--", linewidth=0.7)
        panel.set_title(name, fontsize=9)
        panel.spines[["top", "right"]].set_visible(False)
    for panel in panels[len(strategies) :]:
        panel.set_visible(False)
    # The y axis spans only the better half of the models, since a bad first trial would flatten the rest.
    best, median = np.quantile([curve.final for curve in task.finished], [0, 0.5])
    padding = 0.05 * (median - best) or 0.5
    panels[0].set_ylim(sorted(task.shown(loss) for loss in (best - padding, median + padding)))


def _draw_band(panel: "Axes", task: CurveSet, outcome: Outcome, colour: str) -> None:
    """Draws the median over the repeats as a line, and shades the range between the quartiles."""
    losses = outcome.band(0.5, 0.25, 0.75)
    scores = -losses if task.maximize else losses
    median, better, worse = np.where(np.isfinite(scores), scores, np.nan)
    panel.step(outcome.compute, median, where="post", color=colour, linewidth=1.4)
    panel.fill_between(outcome.compute, better, worse, step="post", color=colour, alpha=0.2, linewidth=0)
