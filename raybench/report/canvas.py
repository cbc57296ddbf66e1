"""What all figures share: their colours, their layout and their files."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import cycle
from typing import Any, NamedTuple, ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from raybench.report.formats import one_line

# Okabe and Ito's palette, less its faint yellow. The usual optimizers keep their colours from one paper to the next.
_COLOURS = ["#E69F00", "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#000000"]
_USUAL = dict(zip(("sgd", "sgdm", "adam", "adamw", "nadam"), _COLOURS, strict=False))
# From Paul Tol's muted palette, so that a strategy never looks like an optimizer.
_STRATEGY_COLOURS = ["#777777", "#332288", "#44AA99", "#AA4499", "#999933", "#882255", "#117733", "#CC6677", "#88CCEE"]
_MARKERS, _DASHES = "os^Dv<>PX", ["-", "--", ":"]

_SETTINGS = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.titley": 1.0,  # placing titles by themselves is much of the time that a figure takes
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "text.parse_math": False,  # names are text, whatever they hold
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "raybench",  # the same results give the same file
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}

P = ParamSpec("P")
LineStyle = dict[str, Any]  # a line's colour, marker and dashes


class Plot(NamedTuple):
    kind: str  # with the dataset, it names the files
    dataset: str | None
    title: str
    about: str
    svg: str
    pdf: bytes


def optimizer_styles(optimizers: Sequence[str]) -> dict[str, LineStyle]:
    """Past seven optimizers the colours repeat, with other dashes."""
    taken = {_USUAL[name] for name in optimizers if name in _USUAL}
    spare = cycle((c, dashes) for dashes in _DASHES for c in reversed(_COLOURS) if dashes != "-" or c not in taken)
    lines = {name: (_USUAL[name], "-") if name in _USUAL else next(spare) for name in optimizers}
    return {
        name: {"color": colour, "linestyle": dashes, "marker": _MARKERS[_COLOURS.index(colour)]}
        for name, (colour, dashes) in lines.items()
    }


def strategy_styles(strategies: Sequence[str]) -> dict[str, LineStyle]:
    looks = zip(strategies, cycle(_STRATEGY_COLOURS), cycle(_MARKERS), cycle(_DASHES))
    return {name: {"color": colour, "marker": marker, "linestyle": dashes} for name, colour, marker, dashes in looks}


@contextmanager
def style() -> Iterator[None]:
    """Draws under the settings here, and leaves the caller's own as they were."""
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a browser finds it in another font
        yield


def styled(draw: Callable[P, Iterator[Plot]]) -> Callable[P, list[Plot]]:
    @wraps(draw)
    def drawn(*args: P.args, **kwargs: P.kwargs) -> list[Plot]:
        with style():
            return list(draw(*args, **kwargs))

    return drawn


def panels(
    titles: Sequence[str],
    x: str,
    y: str,
    legend: Mapping[str, LineStyle],
    *,
    most_columns: int = 3,
    share_y: bool = True,
) -> tuple[Figure, list[Axes]]:
    """A grid, with the legend above it. Its margins are set in inches: a layout engine would draw it all twice."""
    columns = min(len(titles), most_columns)
    rows = math.ceil(len(titles) / columns)
    width = max(4.2, 0.5 + min(3.0, 9.5 / columns) * columns)
    across = max(1, int(width / (0.6 + 0.07 * max(map(len, legend), default=0))))
    above = 0.35 + 0.19 * math.ceil(len(legend) / across)
    height = above + 2.3 * rows
    figure = Figure(figsize=(width, height))
    margins = {"left": 0.7 / width, "right": 1 - 0.15 / width, "top": 1 - above / height, "bottom": 0.48 / height}
    grid = figure.add_gridspec(rows, columns, wspace=0.1 if share_y else 0.25, hspace=0.42, **margins)
    found: list[Axes] = []
    for index, title in enumerate(titles):
        axes = figure.add_subplot(grid[index], sharey=found[0] if found and share_y else None, title=one_line(title))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.set_xlabel(x if index + columns >= len(titles) else "")
        axes.set_ylabel("" if index % columns else one_line(y))
        axes.tick_params(labelleft=not (share_y and index % columns))
        found.append(axes)
    if legend:
        handles = [Line2D([], [], **look) for look in legend.values()]
        figure.legend(handles, list(legend), loc="upper center", ncols=across, columnspacing=1.2)
    return figure, found


def band(axes: Axes, x: Any, rows: Any, look: LineStyle, *, steps: bool = False) -> None:
    """The mean of the rows, one for each seed, ± their sample standard deviation."""
    rows = np.asarray(rows, float)
    mean = rows.mean(axis=0)
    stride = max(1, len(mean) // 3)  # lines take turns to show their markers, so that none hides another wholly
    marked = [0, len(mean) - 1] if steps else (len(axes.lines) % stride, stride)
    axes.plot(x, mean, drawstyle="steps-post" if steps else "default", markevery=marked, **look)
    if len(rows) > 1:
        deviation = rows.std(axis=0, ddof=1)
        shade = {"color": look["color"], "alpha": 0.15, "linewidth": 0}
        axes.fill_between(x, mean - deviation, mean + deviation, step="post" if steps else None, **shade)
        if len(mean) == 1:  # its band has no width
            axes.vlines(x, mean - deviation, mean + deviation, color=look["color"], alpha=0.3, linewidth=3)


def logarithmic(axis: Axis, low: float, high: float) -> None:
    """Ticks with plain labels. The usual ones are typeset as mathematics, which is slow."""
    decades = math.log10(high / low)
    axis.set_major_locator(
        LogLocator(subs=(1,) if decades > 2.5 else (1, 3) if decades > 1.5 else (1, 2, 5), numticks=7)
    )
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value:g}" if value >= 0.01 else f"{value:.0e}".replace("-0", "-"))
    )


def spread_out(found: Sequence[Axes]) -> None:
    """Puts losses on a log scale, where a few bad ones would flatten the rest. The panels share their y axis."""
    values = np.array([value for axes in found for line in axes.lines for value in np.ravel(line.get_ydata())], float)
    if len(values) and 0 < 5 * (low := values.min()) < (high := values.max()):
        found[0].set_yscale("log")
        found[0].set_ylim(low / 1.3, high * 1.3)
        logarithmic(found[0].yaxis, low, high)


def finish(figure: Figure, kind: str, dataset: str | None, title: str, about: str) -> Plot:
    svg, pdf = io.StringIO(), io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    figure.savefig(pdf, format="pdf", metadata={"Title": title, "CreationDate": None})
    return Plot(kind, dataset, title, about, svg.getvalue(), pdf.getvalue())
