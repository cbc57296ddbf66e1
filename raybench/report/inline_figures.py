"""Turns a figure's SVG file into pieces for the page: an image for each panel, and a swatch for each legend entry.

The page sets the panels side by side where they fit, and one below another on a phone. So nothing is drawn twice.
"""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from raybench.report.canvas import LineStyle, Plot

_POINTS_PER_INCH = 72
# matplotlib indents each panel's group by two spaces, and escapes < and > in all text.
_PANEL = re.compile(r'^  <g id="axes_\d+">$.*?^  </g>$', re.MULTILINE | re.DOTALL)
_CLIP_PATHS = re.compile(r"^ <defs>\n  <clipPath.*?^ </defs>$", re.MULTILINE | re.DOTALL)
_TAG = re.compile(r"<[^/][^>]*>")
_COLOUR = re.compile(r"(fill|stroke): #([0-9a-f]{6})")

_MARKER_PATHS = {  # by matplotlib's name, around (0, 0)
    "o": "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    "s": "M-4-4h8v8h-8z",
    "^": "M0-5l5 9h-10z",
    "v": "M0 5l5-9h-10z",
    "<": "M-5 0l9 5v-10z",
    ">": "M5 0l-9 5v-10z",
    "D": "M0-5l5 5l-5 5l-5-5z",
    "P": "M-2-5h4v3h3v4h-3v3h-4v-3h-3v-4h3z",
    "X": "M0-2l3-3l2 2l-3 3l3 3l-2 2l-3-3l-3 3l-2-2l3-3l-3-3l2-2z",
}
_DASH_ARRAYS = {"-": "none", "--": "6 3", ":": "2 3", "": "0 99"}


class InlineFigure(NamedTuple):
    """The `svg` elements of one figure. They are safe in a page, while the legend's names are not yet escaped."""

    legend: dict[str, str]
    panels: list[str]


def inline(plot: "Plot", prefix: str) -> InlineFigure:
    """Splits a figure. `prefix` goes before its ids, since a page can't have the same id in two figures."""

    def adapted(tag: re.Match[str]) -> str:
        with_own_ids = re.sub(r'( id="|href="#|url\(#)', rf"\1{prefix}-", tag[0])
        return re.sub(r"\s+", " ", _themed(with_own_ids))

    panels = []
    definitions = "".join(_CLIP_PATHS.findall(plot.svg))
    for box, group in zip(plot.boxes, _PANEL.findall(plot.svg), strict=True):
        view_box = " ".join(f"{_POINTS_PER_INCH * inches:.1f}" for inches in box)
        panels.append(f'<svg viewBox="{view_box}">{_TAG.sub(adapted, definitions + group)}</svg>')
        definitions = ""
    return InlineFigure({name: _swatch(style) for name, style in plot.legend.items()}, panels)


def _themed(style: str) -> str:
    """Makes each colour give way to a variable, which only the page's dark theme sets."""
    return _COLOUR.sub(r"\1: var(--dark-\2, #\2)", style)


def _swatch(style: "LineStyle") -> str:
    colour = style["color"].lower()
    line = _themed(f"stroke: {colour}; stroke-width: 2; stroke-dasharray: {_DASH_ARRAYS[style['linestyle']]}")
    marker = f'<path d="{_MARKER_PATHS[style["marker"]]}" style="{_themed(f"fill: {colour}")}"/>'
    return f'<svg viewBox="-15 -6 30 12"><path d="M-15 0h30" style="{line}"/>{marker}</svg>'


def dark_colours(plots: Iterable["Plot"]) -> dict[str, str]:
    """Returns what each colour of these figures becomes in the dark theme. Both are six hexadecimal digits."""
    colours = {digits for plot in plots for _, digits in _COLOUR.findall(plot.svg)}
    return {digits: _for_dark_paper(digits) for digits in sorted(colours)}


def _for_dark_paper(digits: str) -> str:
    """Inverts a grey, so that white becomes the page's own dark. Another colour is mixed with white until it shows."""
    red, green, blue = channels = bytes.fromhex(digits)
    if red == green == blue:
        return bytes([round(230 - 207 * red / 255)] * 3).hex()
    luma = 0.21 * red + 0.72 * green + 0.07 * blue
    white = max(0, (140 - luma) / (255 - luma))
    return bytes(round(channel + white * (255 - channel)) for channel in channels).hex()
