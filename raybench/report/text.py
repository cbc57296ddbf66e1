"""Formats numbers, lists and tables as plain text. It imports little, since the command line uses it too."""

from collections.abc import Iterable, Sequence

from raybench.metrics.registry import METRICS

WHAT_MODES_TUNE = {"default": "nothing", "basic": "only the learning rate", "full": "all hyperparameters"}


def number(value: float, metric: str) -> str:
    """Formats a score with one decimal if its metric is out of 100, and with three otherwise."""
    return f"{value:.1f}" if metric in METRICS and METRICS[metric].scale == 100 else f"{value:.3f}"


def hyperparameter(value: object) -> str:
    """Formats a hyperparameter's value, rounded if it is a float."""
    return format(value, hyperparameter_format(value)) if isinstance(value, float) else str(value)


def hyperparameter_format(value: float) -> str:
    """Returns a format spec with enough digits that a beta of 0.9996 is not shown as 1."""
    return ".5g" if 0.99 < value < 1 else ".3g"


def counted(count: int, noun: str) -> str:
    """Returns the count and its noun, as in `1 seed` or `3 seeds`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    """Formats a time in seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def listed(names: Sequence[str], most: int | None = None) -> str:
    """Joins names as in `a, b and c`. With `most=2`, a longer list becomes `a, b and 3 more`."""
    if most and len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most:,} more"]
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def capitalized(words: str) -> str:
    """Capitalizes the first letter, and unlike `str.capitalize` leaves the others as they are."""
    return words[:1].upper() + words[1:]


def modes_explained(modes: Iterable[str]) -> str:
    """Says in a sentence what each of these modes tunes. It is empty if none of the words is a mode."""
    words = {word for mode in modes for word in mode.split()}
    clauses = [f"{mode} tunes {what}" for mode, what in WHAT_MODES_TUNE.items() if mode in words]
    return f"Mode {listed(clauses)}." if clauses else ""


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int) -> str:
    """Returns a Markdown table whose first `left` columns are aligned to the left, and the rest to the right."""
    return aligned(header, rows, [index >= left for index in range(len(header))])


def aligned(header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[bool]) -> str:
    """Returns a Markdown table that also lines up in a terminal. `right` marks the right-aligned columns."""
    widths = [max(2, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = [":".rjust(width, "-") if is_right else "-" * width for width, is_right in zip(widths, right, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = (cell.rjust(widths[i]) if right[i] else cell.ljust(widths[i]) for i, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))
