"""Best-so-far against compute: a row for each task, and a panel for each strategy beside random search."""

from pathlib import Path
from typing import Any

import numpy as np

from raybench.replay.simulation import Outcome
from raybench.replay.study import BASELINE, ReplayResult
from raybench.search.curves import CurveSet

_STRATEGY, _BASELINE = "#0072B2", "#777777"
_COLUMNS = 4


def draw(findings: list[ReplayResult], stem: Path) -> None:
    from matplotlib.figure import Figure

    from raybench.report.canvas import style

    names = [[name for name in finding.outcomes if name != BASELINE] or [BASELINE] for finding in findings]
    columns = min(_COLUMNS, max(map(len, names)))
    rows = [-(-len(strategies) // columns) for strategies in names]
    heights = [1.9 * count + 0.6 for count in rows]
    figure = Figure(figsize=(max(7, 2.8 * columns), sum(heights) + 0.7), layout="constrained")
    figure.suptitle(
        "Simulation on recorded curves: the best model so far, as median and quartiles.\n"
        "Grey is random search. The dashed line is a top-5% model.",
        fontsize=10,
    )
    blocks = figure.subfigures(len(findings), 1, height_ratios=heights, squeeze=False)[:, 0]
    for block, finding, strategies, count in zip(blocks, findings, names, rows, strict=True):
        task = finding.task
        block.suptitle(task.name, fontweight="bold", parse_math=False)
        block.supxlabel("compute, in full trainings", fontsize=9)
        block.supylabel(task.metric, fontsize=9, parse_math=False)
        panels = block.subplots(count, columns, sharex=True, sharey=True, squeeze=False).ravel()
        for panel, name in zip(panels, strategies, strict=False):
            _band(panel, task, finding.outcomes[BASELINE], _BASELINE)
            if name != BASELINE:
                _band(panel, task, finding.outcomes[name], _STRATEGY)
            panel.axhline(task.shown(task.target), color="black", linestyle="--", linewidth=0.7)
            panel.set_title(name, fontsize=9)
            panel.spines[["top", "right"]].set_visible(False)
        for panel in panels[len(strategies) :]:
            panel.set_visible(False)
        # A bad first trial is far off the scale that matters: the better half of the models.
        best, middle = np.quantile([curve.final for curve in task.finished], [0, 0.5])
        margin = 0.05 * (middle - best) or 0.5
        panels[0].set_ylim(sorted(task.shown(loss) for loss in (best - margin, middle + margin)))
    with style():
        figure.savefig(stem.with_suffix(".svg"), metadata={"Date": None})
        figure.savefig(stem.with_suffix(".png"), dpi=110)


def _band(panel: Any, task: CurveSet, outcome: Outcome, colour: str) -> None:
    losses = outcome.band(0.5, 0.25, 0.75)
    median, one, other = np.where(np.isfinite(losses), -losses if task.maximize else losses, np.nan)
    panel.step(outcome.compute, median, where="post", color=colour, linewidth=1.4)
    panel.fill_between(outcome.compute, one, other, step="post", color=colour, alpha=0.2, linewidth=0)
