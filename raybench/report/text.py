"""Numbers and tables as plain text."""

import statistics
from collections.abc import Sequence

from raybench.metrics.table import METRICS


def number(value: float, metric: str) -> str:
    """A tenth of a point for scores out of 100, and a thousandth for the rest."""
    return f"{value:.1f}" if metric in METRICS and METRICS[metric].scale == 100 else f"{value:.3f}"


def mean_and_spread(values: Sequence[float], metric: str) -> str:
    if not values:
        return "–"
    mean = number(statistics.fmean(values), metric)
    return f"{mean} ± {number(statistics.stdev(values), metric)}" if len(values) > 1 else mean


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int) -> str:
    """A Markdown table that also lines up in a terminal. The first `left` columns are words, and the rest numbers."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width if index < left else "-" * (width - 1) + ":" for index, width in enumerate(widths)]

    def line(cells: Sequence[str]) -> str:
        padded = (cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))
