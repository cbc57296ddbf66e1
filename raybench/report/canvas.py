"""What all figures share: their colours, their layout, and their rendering as SVG and PDF."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import numpy.typing as npt
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from raybench.report.formats import one_line

# This is Okabe and Ito's palette, less its faint yellow. The usual optimizers have the same colours in every report.
_COLOURS = ["#E69F00", "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#000000"]
_FIXED_COLOURS = dict(zip(("sgd", "sgdm", "adam", "adamw", "nadam"), _COLOURS, strict=False))
# These are from Paul Tol's muted palette, so that a strategy never looks like an optimizer.
_STRATEGY_COLOURS = ["#777777", "#332288", "#44AA99", "#AA4499", "#999933", "#882255", "#117733", "#CC6677", "#88CCEE"]
_MARKERS = "os^Dv<>PX"
_DASHES = ["-", "--", ":"]

_RC_PARAMS = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.titley": 1.0,  # placing titles automatically would be much of the time that a figure takes
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "text.parse_math": False,  # a name with a $ in it is still text
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "raybench",  # so that the same results give the same file
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}

LineStyle = dict[str, Any]  # the `color`, `marker` and `linestyle` arguments of `Axes.plot`


class Plot(NamedTuple):
    """One figure of the report, rendered."""

    name: str  # the file name, less the dataset and the suffix
    dataset: str | None  # None if the figure covers all datasets
    title: str
    note: str  # shown under the figure, to say how to read it
    svg: str
    pdf: bytes


def optimizer_styles(optimizers: Sequence[str]) -> dict[str, LineStyle]:
    """Gives each optimizer a line style. Past seven optimizers the colours repeat, with other dashes."""
    fixed_lines = {name: (_FIXED_COLOURS[name], "-") for name in optimizers if name in _FIXED_COLOURS}
    all_lines = [(colour, dashes) for dashes in _DASHES for colour in reversed(_COLOURS)]
    spare_lines = cycle(line for line in all_lines if line not in fixed_lines.values())
    styles = {}
    for name in optimizers:
        colour, dashes = fixed_lines.get(name) or next(spare_lines)
        styles[name] = {"color": colour, "linestyle": dashes, "marker": _MARKERS[_COLOURS.index(colour)]}
    return styles


def strategy_styles(strategies: Sequence[str]) -> dict[str, LineStyle]:
    lines = zip(strategies, cycle(_STRATEGY_COLOURS), cycle(_MARKERS), cycle(_DASHES))
    return {name: {"color": colour, "marker": marker, "linestyle": dashes} for name, colour, marker, dashes in lines}


@contextmanager
def style() -> Iterator[None]:
    """Applies the report's matplotlib settings within the block, and restores the caller's after it."""
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a browser finds the glyph in another font
        yield


def panels(
    titles: Sequence[str],
    x_label: str,
    y_label: str,
    legend: Mapping[str, LineStyle],
    *,
    max_columns: int = 3,
    share_y: bool = True,
) -> tuple[Figure, list[Axes]]:
    """Makes a figure with a grid of panels, one for each title, and the legend above them.

    The sizes are worked out here, in inches, since a layout engine would draw everything twice.
    """
    columns = min(len(titles), max_columns)
    rows = math.ceil(len(titles) / columns)
    width = max(4.2, 0.5 + min(3.0, 9.5 / columns) * columns)
    legend_entry_width = 0.6 + 0.07 * max(map(len, legend), default=0)
    legend_columns = max(1, int(width / legend_entry_width))
    top_margin = 0.35 + 0.19 * math.ceil(len(legend) / legend_columns)
    height = top_margin + 2.3 * rows
    figure = Figure(figsize=(width, height))
    margins = {"left": 0.7 / width, "right": 1 - 0.15 / width, "top": 1 - top_margin / height, "bottom": 0.48 / height}
    grid = figure.add_gridspec(rows, columns, wspace=0.1 if share_y else 0.25, hspace=0.42, **margins)

    all_axes: list[Axes] = []
    for index, title in enumerate(titles):
        is_leftmost = index % columns == 0
        is_lowest = index + columns >= len(titles)
        shared_with = all_axes[0] if all_axes and share_y else None
        axes = figure.add_subplot(grid[index], sharey=shared_with, title=one_line(title))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.set_xlabel(x_label if is_lowest else "")
        axes.set_ylabel(one_line(y_label) if is_leftmost else "")
        axes.tick_params(labelleft=is_leftmost or not share_y)
        all_axes.append(axes)
    if legend:
        handles = [Line2D([], [], **line_style) for line_style in legend.values()]
        figure.legend(handles, list(legend), loc="upper center", ncols=legend_columns, columnspacing=1.2)
    return figure, all_axes


def stacked_panels(row_labels: list[list[str]]) -> tuple[Figure, list[Axes]]:
    """Makes a figure with one panel above another. Each has a row for each of its labels. Sizes are in inches."""
    panel_heights = [0.19 * len(labels) + 0.1 for labels in row_labels]
    left_margin = 0.25 + 0.066 * max(len(label) for labels in row_labels for label in labels)
    width = left_margin + 4.4
    height = sum(panel_heights) + 0.55 * len(row_labels) + 0.25
    figure = Figure(figsize=(width, height))

    all_axes = []
    top = height - 0.3
    for labels, panel_height in zip(row_labels, panel_heights, strict=True):
        bottom = top - panel_height
        axes = figure.add_axes((left_margin / width, bottom / height, 3.5 / width, panel_height / height))
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(len(labels) - 0.4, -0.6)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        all_axes.append(axes)
        top -= panel_height + 0.55
    return figure, all_axes


def band(axes: Axes, x: npt.ArrayLike, y: npt.ArrayLike, line_style: LineStyle, *, stepped: bool = False) -> None:
    """Draws the mean of `y`, of shape (seeds, len(x)), as a line, and shades ± one sample standard deviation."""
    by_seed = np.asarray(y, float)
    mean = by_seed.mean(axis=0)
    if stepped:
        axes.plot(x, mean, drawstyle="steps-post", markevery=[0, len(mean) - 1], **line_style)
    else:
        # Each line marks other points, so that none hides another wholly.
        stride = max(1, len(mean) // 3)
        axes.plot(x, mean, markevery=(len(axes.lines) % stride, stride), **line_style)
    if len(by_seed) > 1:
        deviation = by_seed.std(axis=0, ddof=1)
        low, high = mean - deviation, mean + deviation
        colour = line_style["color"]
        axes.fill_between(x, low, high, step="post" if stepped else None, color=colour, alpha=0.15, linewidth=0)
        if len(mean) == 1:  # the band of a single point has no width
            axes.vlines(x, low, high, color=colour, alpha=0.3, linewidth=3)


def set_log_ticks(axis: Axis, low: float, high: float) -> None:
    """Gives a log axis ticks with plain labels. The default ones are typeset as mathematics, which is slow."""
    decades = math.log10(high / low)
    if decades > 2.5:
        ticks_in_decade = [1]
    elif decades > 1.5:
        ticks_in_decade = [1, 3]
    else:
        ticks_in_decade = [1, 2, 5]
    axis.set_major_locator(LogLocator(subs=ticks_in_decade, numticks=7))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(_log_tick_label))


def _log_tick_label(value: float, _position: int) -> str:
    return f"{value:g}" if value >= 0.01 else f"{value:.0e}".replace("-0", "-")


def use_log_y_if_wide(all_axes: Sequence[Axes]) -> None:
    """Puts panels that share a y axis on a log scale, if a few high losses would otherwise flatten the rest."""
    values = [value for axes in all_axes for line in axes.lines for value in np.ravel(line.get_ydata())]
    low = float(min(values, default=0))
    high = float(max(values, default=0))
    if low > 0 and high > 5 * low:
        all_axes[0].set_yscale("log")
        all_axes[0].set_ylim(low / 1.3, high * 1.3)
        set_log_ticks(all_axes[0].yaxis, low, high)


def render(figure: Figure, name: str, dataset: str | None, title: str, note: str) -> Plot:
    """Renders a figure as SVG and PDF. They hold no date, so that the same results give the same files."""
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    pdf = io.BytesIO()
    figure.savefig(pdf, format="pdf", metadata={"Title": title, "CreationDate": None})
    return Plot(name, dataset, title, note, svg.getvalue(), pdf.getvalue())
