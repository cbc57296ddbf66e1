"""The `Table` type, and its rendering as plain text, Markdown, CSV and LaTeX.

Names and outputs come from the user, so each format escapes them.
"""

import re
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from raybench.report import text
from raybench.results.csv_files import csv_text

MEAN_AND_DEVIATION = "the mean ± the sample standard deviation over seeds"


class Number(NamedTuple):
    """A table entry that is shown rounded. CSV keeps every digit."""

    value: float
    format_spec: str


class Spread(NamedTuple):
    """A table entry that is shown as `mean ± standard deviation`."""

    mean: float
    deviation: float | None  # None if there was only one value
    format_spec: str


Entry = str | int | Number | Spread | None


@dataclass(frozen=True)
class Table:
    """One table of the report, before it is rendered in any format."""

    name: str  # the file name, less the dataset and the suffix
    dataset: str | None  # None if the table covers all datasets
    title: str
    header: list[str]
    rows: list[list[Entry]]
    note: str  # shown under the table, to say what the numbers are
    signatures: list[str] = field(default_factory=list)  # of the metrics in the table
    subset: str = ""  # which of the corpus's pairs were used, if not all of them

    @property
    def caption(self) -> str:
        caption = f"{self.title}, on {self.dataset}" if self.dataset else self.title
        return f"{caption} ({self.subset})" if self.subset else caption

    @property
    def columns(self) -> list[list[Entry]]:
        return [[row[index] for row in self.rows] for index in range(len(self.header))]

    @property
    def numeric(self) -> list[bool]:
        """Says for each column whether it holds a number, and so is aligned to the right."""
        return [any(not isinstance(entry, str | None) for entry in column) for column in self.columns]


def number(value: float | None, format_spec: str) -> Number | None:
    return None if value is None else Number(value, format_spec)


def mean(values: Iterable[float], format_spec: str) -> Number | None:
    """Returns the mean as a table entry, or None if there are no values."""
    values = list(values)
    return Number(statistics.fmean(values), format_spec) if values else None


def spread(values: Iterable[float], format_spec: str) -> Spread | None:
    """Returns the mean and the sample standard deviation as a table entry, or None if there are no values."""
    values = list(values)
    if not values:
        return None
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return Spread(statistics.fmean(values), deviation, format_spec)


def entry_text(entry: Entry) -> str:
    """Returns a table entry as a reader sees it, not yet escaped."""
    match entry:
        case None:
            return "–"
        case Spread(value, None, format_spec) | Number(value, format_spec):
            return format(value, format_spec)
        case Spread(value, deviation, format_spec):
            return f"{value:{format_spec}} ± {deviation:{format_spec}}"
    return f"{entry:,}" if isinstance(entry, int) else str(entry)


# Plain text and Markdown


def one_line(words: str) -> str:
    """Replaces line breaks, and the control characters that a terminal would act on, with spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", words)


def escape_markdown(words: str) -> str:
    without_html = one_line(words).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # An underscore between two letters is never emphasis, and names such as tpe_asha read better bare.
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", without_html)


def grid(table: Table, escape: Callable[[str], str] = one_line) -> str:
    """Returns the header and the rows in aligned columns, without the caption and the note."""
    header = [escape(name) for name in table.header]
    rows = [[escape(entry_text(entry)) for entry in row] for row in table.rows]
    return text.aligned(header, rows, table.numeric)


def markdown(table: Table) -> str:
    paragraphs = [
        f"**{escape_markdown(table.caption)}**",
        grid(table, escape_markdown),
        escape_markdown(table.note),
        "\n".join(f"- {escape_markdown(signature)}" for signature in table.signatures),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


# CSV


def csv(table: Table) -> str:
    """Returns the table as CSV. A column of spreads becomes two: the means and the standard deviations.

    The signatures and the subset are repeated in every row, so that rows from several tables can be concatenated.
    """
    has_spreads = [any(isinstance(entry, Spread) for entry in column) for column in table.columns]
    repeated = {"signatures": "; ".join(table.signatures), "subset": table.subset}
    repeated = {name: value for name, value in repeated.items() if value}

    header: list[str] = []
    for name, two_columns in zip(table.header, has_spreads, strict=True):
        header += [f"{name} mean", f"{name} sd"] if two_columns else [name]
    rows = []
    for row in table.rows:
        values: list[object] = []
        for entry, two_columns in zip(row, has_spreads, strict=True):
            values += _csv_values(entry, two_columns)
        rows.append([*values, *repeated.values()])
    return csv_text([*header, *repeated], rows)


def _csv_values(entry: Entry, two_columns: bool) -> list[object]:
    if isinstance(entry, Spread):
        return [entry.mean, entry.deviation]
    value = entry.value if isinstance(entry, Number) else entry
    return [value, None] if two_columns else [value]


# LaTeX

_ROWS_PER_FLOAT = 30  # a LaTeX float can't break across pages
_MAX_UNWRAPPED_CHARACTERS = 36  # a column with a longer entry is wrapped
_FEW_COLUMNS = 8  # a table with more leaves less room for its wrapped columns

_TEX_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar\allowbreak{}",
    '"': r"\texttt{\symbol{34}}",
    "`": r"\texttt{\symbol{18}}",
    "[": "{[}",  # at the start of a row, [ and * would be read as part of the \\ before them
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "→": r"$\to$",
    "−": "$-$",
    "–": "--",
}
_TEX_TRANSLATION = str.maketrans(_TEX_ESCAPES)


def escape_tex(words: str) -> str:
    # LaTeX would join two hyphens into a dash, so the text is split between them and joined with empty braces.
    pieces = re.split("(?<=-)(?=-)", one_line(words))
    return "{}".join(piece.translate(_TEX_TRANSLATION) for piece in pieces)


def latex(table: Table) -> str:
    """Returns the table as one or more LaTeX floats, which need the booktabs package and no other."""
    floats = [
        _latex_float(table, table.rows[start : start + _ROWS_PER_FLOAT], continued=start > 0)
        for start in range(0, len(table.rows), _ROWS_PER_FLOAT)
    ]
    # The page is cleared after each float, since LaTeX can queue only a limited number of them.
    return "\\clearpage\n".join(floats)


def _latex_float(table: Table, rows: list[list[Entry]], continued: bool) -> str:
    caption = escape_tex(table.caption)
    if continued:
        caption += " (continued)"
    notes = r"\par ".join(map(escape_tex, [table.note, *table.signatures]))
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\footnotesize",
        rf"\caption{{{caption}}}\smallskip",
        rf"\begin{{tabular}}{{{_latex_column_types(table)}}}",
        r"\toprule",
        _latex_row(table.header),
        r"\midrule",
        *map(_latex_row, rows),
        r"\bottomrule",
        r"\end{tabular}",
        rf"\par\smallskip\parbox{{\linewidth}}{{\scriptsize\raggedright {notes}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _latex_column_types(table: Table) -> str:
    """Returns the argument of `tabular`: r for numbers, l for words, and a paragraph column for long text."""
    wraps = [any(len(entry_text(entry)) > _MAX_UNWRAPPED_CHARACTERS for entry in column) for column in table.columns]
    share_of_line = 0.35 if len(table.header) <= _FEW_COLUMNS else 0.18  # for all wrapped columns together
    types = []
    for is_wrapped, is_numeric in zip(wraps, table.numeric, strict=True):
        if is_wrapped:
            types.append(rf"p{{{share_of_line / sum(wraps):.2f}\linewidth}}")
        else:
            types.append("r" if is_numeric else "l")
    return "".join(types)


def _latex_row(entries: Iterable[Entry]) -> str:
    return "  " + " & ".join(map(_latex_entry, entries)) + r" \\"


def _latex_entry(entry: Entry) -> str:
    if not isinstance(entry, Number | Spread):
        return escape_tex(entry_text(entry))
    with_powers_of_ten = re.sub(r"e\+?(-?)0*(\d+)", r"\\cdot 10^{\1\2}", entry_text(entry))
    return "$" + with_powers_of_ten.replace("±", r"\pm").replace(",", "{,}").replace("%", r"\%") + "$"


def latex_document(file_names: Iterable[str]) -> str:
    """Returns a whole LaTeX document that inputs the tables in these files."""
    lines = [
        r"\documentclass{article}",
        r"\usepackage[a4paper,landscape,margin=15mm]{geometry}",
        r"\usepackage{booktabs}",
        "% pdflatex has only Latin letters, and would stop at any other. This makes it set a question mark.",
        r"\makeatletter\def\UTFviii@undefined@err#1{?}\def\TextSymbolUnavailable#1{}\makeatother",
        r"\begin{document}",
        *(rf"\input{{{name}}}\clearpage" for name in file_names),
        r"\end{document}",
    ]
    return "\n".join(lines) + "\n"
