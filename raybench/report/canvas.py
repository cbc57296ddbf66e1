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
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from raybench.report.formats import one_line
from raybench.report.wrapping import wrap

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

# Sizes are in inches. They are worked out here, since a layout engine would draw everything twice.
PANEL_WIDTH = 3.0  # with its labels. At the width of a phone, their 8 points are then 13 pixels
_LINE_HEIGHT = 0.14
_EMS_PER_INCH = 7.0  # of `wrapping`, for DejaVu Sans of 8 points, which is the wider font


class Box(NamedTuple):
    """The part of a figure that holds one panel and all its labels, from the figure's top left corner."""

    left: float
    top: float
    width: float
    height: float


class PanelFigure(Figure):
    """A figure whose panels each have all their labels, so that the page can set them one below another."""

    def __init__(self, width: float, height: float, legend: Mapping[str, LineStyle]) -> None:
        super().__init__(figsize=(width, height))
        self.boxes: list[Box] = []
        self.legend_styles = dict(legend)

    def add_panel(self, box: Box, inner: Box, shares_y_with: Axes | None = None) -> Axes:
        """Adds a panel. `inner` is its plotting area, from the top left corner of `box`."""
        width, height = self.get_size_inches()
        left = box.left + inner.left
        bottom = height - box.top - inner.top - inner.height
        rectangle = (left / width, bottom / height, inner.width / width, inner.height / height)
        self.boxes.append(box)
        return self.add_axes(rectangle, sharey=shares_y_with)


class Plot(NamedTuple):
    """One figure of the report, rendered."""

    name: str  # the file name, less the dataset and the suffix
    dataset: str | None  # None if the figure covers all datasets
    title: str
    note: str  # shown under the figure, to say how to read it
    svg: str
    pdf: bytes
    boxes: Sequence[Box] = ()  # one for each panel
    legend: Mapping[str, LineStyle] = {}
    model: str = ""  # the listed model that it is about, if it isn't about all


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


def _wrapped(words: str, inches: float) -> str:
    return "\n".join(wrap(words, inches * _EMS_PER_INCH))


def _height(*texts: str) -> float:
    """Returns the height of the text that has the most lines."""
    return _LINE_HEIGHT * max(words.count("\n") + 1 for words in texts)


def panels(
    titles: Sequence[str],
    x_label: str,
    y_label: str,
    legend: Mapping[str, LineStyle],
    *,
    max_columns: int = 3,
    share_y: bool = True,
) -> tuple[PanelFigure, list[Axes]]:
    """Makes a figure with a grid of panels, one for each title, and the legend above them."""
    columns = min(len(titles), max_columns)
    plot_height = 1.75
    y_label = _wrapped(y_label, plot_height + 0.3)
    left = 0.5 + _height(y_label)
    plot_width = PANEL_WIDTH - left - 0.17
    titles = [_wrapped(title, 0.88 * plot_width) for title in titles]  # their type is larger
    inner = Box(left, 0.12 + 1.15 * _height(*titles), plot_width, plot_height)
    panel_height = inner.top + plot_height + 0.46

    legend_entry_width = 0.6 + 0.07 * max(map(len, legend), default=0)
    width = max(PANEL_WIDTH * columns, legend_entry_width)
    legend_columns = int(width / legend_entry_width)
    legend_height = 0.1 + 0.19 * math.ceil(len(legend) / legend_columns)
    figure = PanelFigure(width, legend_height + panel_height * math.ceil(len(titles) / columns), legend)

    all_axes: list[Axes] = []
    for index, title in enumerate(titles):
        row, column = divmod(index, columns)
        box = Box(column * PANEL_WIDTH, legend_height + row * panel_height, PANEL_WIDTH, panel_height)
        axes = figure.add_panel(box, inner, all_axes[0] if all_axes and share_y else None)
        axes.set(title=title, xlabel=x_label, ylabel=y_label)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_label_coords(0.5, -0.26 / plot_height)
        axes.yaxis.set_label_coords(-0.48 / plot_width, 0.5)
        all_axes.append(axes)
    if legend:
        handles = [Line2D([], [], **line_style) for line_style in legend.values()]
        names = list(map(one_line, legend))
        figure.legend(handles, names, loc="upper center", ncols=legend_columns, columnspacing=1.2)
    return figure, all_axes


class LabelledRow(NamedTuple):
    """The words above one row of `row_panels`."""

    left: str
    right: str = ""


def row_panels(rows_by_title: Mapping[str, Sequence[LabelledRow]], x_label: str) -> tuple[PanelFigure, list[Axes]]:
    """Makes a figure of panels in which row i is at y = i. Its words stand above it, so a narrow panel holds both."""
    plot_width = PANEL_WIDTH - 0.4
    x_label = _wrapped(x_label, plot_width)
    titles = [_wrapped(title, 0.88 * plot_width) for title in rows_by_title]
    label_width = plot_width - 0.7 * any(row.right for rows in rows_by_title.values() for row in rows)
    labels = [[_wrapped(row.left, label_width) for row in rows] for rows in rows_by_title.values()]
    row_heights = [0.16 + _height(*own) for own in labels]
    top = 0.12 + 1.15 * _height(*titles)
    inners = [Box(0.2, top, plot_width, len(own) * height) for own, height in zip(labels, row_heights, strict=True)]
    heights = [top + inner.height + 0.34 + _height(x_label) for inner in inners]

    columns = min(len(titles), 3)
    line_heights = [max(heights[start : start + columns]) for start in range(0, len(titles), columns)]
    figure = PanelFigure(PANEL_WIDTH * columns, sum(line_heights), {})
    all_axes = []
    for index, rows in enumerate(rows_by_title.values()):
        line, column = divmod(index, columns)
        box = Box(column * PANEL_WIDTH, sum(line_heights[:line]), PANEL_WIDTH, heights[index])
        axes = figure.add_panel(box, inners[index])
        half_a_mark = 0.08 / row_heights[index]  # in rows
        axes.set(xlabel=x_label, yticks=[], ylim=(len(rows) - 1 + half_a_mark, half_a_mark - 1))
        axes.set_title(titles[index], loc="left")
        axes.spines["left"].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.xaxis.set_label_coords(0.5, -0.26 / inners[index].height)
        across = axes.get_yaxis_transform()
        for position, (label, row) in enumerate(zip(labels[index], rows, strict=True)):
            y = position - 0.6 * half_a_mark
            axes.text(0, y, label, va="bottom", transform=across)
            if row.right:
                axes.text(1, y, row.right, va="bottom", ha="right", transform=across)
        all_axes.append(axes)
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
        if by_seed.min() >= 0:  # one very bad seed must not stretch the axis to scores that can't occur
            low = np.where(low < 0, by_seed.min(axis=0), low)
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
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1, math.ceil(decades / 5))
    ticks = [digit * 10.0**power for power in powers for digit in ticks_in_decade]
    axis.set_major_locator(FixedLocator([tick for tick in ticks if tick >= low / 1.3]))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(_log_tick_label))


def _log_tick_label(value: float, _position: int) -> str:
    label = f"{value:g}" if abs(value) >= 0.001 or value == 0 else f"{value:.0e}".replace("e-0", "e-")
    return label.replace("-", "−")


def use_log_y_if_wide(all_axes: Sequence[Axes]) -> None:
    """Puts panels that share a y axis on a log scale, if a few high losses would otherwise flatten the rest.

    The axis takes in every band. Where one reaches far below all the lines, it is linear from those down to 0.
    """
    values = [float(value) for axes in all_axes for line in axes.lines for value in np.ravel(line.get_ydata())]
    low = min(values, default=0)
    bands = [each for axes in all_axes for each in axes.collections if isinstance(each, PolyCollection)]
    edges = [float(y) for each in bands for path in each.get_paths() for y in np.asarray(path.vertices)[:, 1]]
    bottom = min([low, *edges])
    top = max(values + edges, default=0)
    if low <= 0 or top <= 5 * low:
        return
    axes = all_axes[0]
    if bottom > low / 4:
        axes.set(yscale="log", ylim=(bottom / 1.15, top * 1.15))
        set_log_ticks(axes.yaxis, bottom, top)
    else:
        axes.set_yscale("symlog", linthresh=low, linscale=0.3)
        axes.set_ylim(0, top * 1.15)  # no loss is below 0
        set_log_ticks(axes.yaxis, low, top)


def show_margin(axes: Axes, margin: float, low: float, high: float) -> bool:
    """Shades ±`margin` on an x axis that takes in `low` and `high`. Returns whether the axis had to be logarithmic.

    On a linear axis the band may be thinner than a line. It is then linear within the band alone.
    """
    axes.axvspan(-margin, margin, color="#DDDDDD", linewidth=0)
    axes.axvline(0, color="#999999", linewidth=0.6)
    low = min(low, -margin)
    high = max(high, margin)
    if 2 * margin >= 0.04 * (high - low):
        axes.set_xlim(low - 0.04 * (high - low), high + 0.04 * (high - low))
        return False
    decades = math.log10(-low / margin) + math.log10(high / margin)
    axes.set_xscale("symlog", linthresh=margin, linscale=decades / 7)  # the band gets about a quarter of the axis
    padding = 10 ** (0.05 * decades)
    axes.set_xlim(low * padding, high * padding)
    ticks = [margin * 10.0**power for power in range(0, math.ceil(decades) + 1, math.ceil(decades / 4))]
    axes.xaxis.set_major_locator(FixedLocator([*(-tick for tick in ticks), *ticks]))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(_log_tick_label))
    return True


def render(figure: PanelFigure, name: str, dataset: str | None, title: str, note: str) -> Plot:
    """Renders a figure as SVG and PDF. They hold no date, so that the same results give the same files."""
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    pdf = io.BytesIO()
    figure.savefig(pdf, format="pdf", metadata={"Title": title, "CreationDate": None})
    return Plot(name, dataset, title, note, svg.getvalue(), pdf.getvalue(), figure.boxes, figure.legend_styles)
