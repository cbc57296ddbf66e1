"""Numbers and tables as plain text."""

from collections.abc import Sequence

from raybench.metrics.registry import METRICS


def number(value: float, metric: str) -> str:
    """A tenth of a point for scores out of 100, and a thousandth for the rest."""
    return f"{value:.1f}" if metric in METRICS and METRICS[metric].scale == 100 else f"{value:.3f}"


def value(setting: object) -> str:
    """A hyperparameter. A beta of 0.9996 must not be shown as 1."""
    return format(setting, form_of(setting)) if isinstance(setting, float) else str(setting)


def form_of(setting: float) -> str:
    return ".5g" if 0.99 < setting < 1 else ".3g"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int | None = None) -> str:
    """As in `a, b and c`, or with `most` 2, `a, b and 3 more`."""
    if most and len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most:,} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int) -> str:
    """The first `left` columns are words, and the rest numbers."""
    return aligned(header, rows, [index >= left for index in range(len(header))])


def aligned(header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[bool]) -> str:
    """A Markdown table that also lines up in a terminal."""
    widths = [max(2, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * (width - 1) + "-:"[flush] for width, flush in zip(widths, right, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = (cell.rjust(widths[i]) if right[i] else cell.ljust(widths[i]) for i, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))
