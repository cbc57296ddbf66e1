"""The `Table` type, and its rendering as plain text, Markdown and CSV. latex.py and page.py render it too.

People see a column's label and an entry's text. CSV is for programs, and has the column's key and the entry's value.
Names and outputs come from the user, so each format escapes them.
"""

import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from raybench.report import text
from raybench.results.csv_files import csv_text

if TYPE_CHECKING:
    from raybench.report.canvas import Plot

MEAN_AND_DEVIATION = "the mean ± the sample standard deviation over seeds"


class Number(NamedTuple):
    """A table entry that is shown rounded. CSV keeps every digit."""

    value: float
    format_spec: str
    factor: int = 1  # it is shown multiplied by this
    bold: str = ""  # if it is in bold, what that means: the words that follow "Bold marks" in the table's note


class Spread(NamedTuple):
    """A table entry that is shown as `mean ± standard deviation`. The last two fields are those of `Number`."""

    mean: float
    deviation: float | None  # None if there was only one value
    format_spec: str
    factor: int = 1
    bold: str = ""


class Label(NamedTuple):
    """A table entry whose text for people differs from its value in CSV."""

    value: str
    text: str
    note: str = ""  # a sentence for the table's note


Entry = str | int | Number | Spread | Label | None

# In LaTeX and on the page, the `name` columns come first, and are repeated if a wide table is split. A `group` column
# becomes a heading above the rows that share its entry, and a `remark` becomes a line under its row.
Role = Literal["name", "value", "group", "remark"]


class Column(NamedTuple):
    """One column's heading."""

    key: str
    label: str
    role: Role = "value"
    notes: tuple[str, ...] = ()  # sentences for the table's note


Header = list[str | Column]  # a bare key stands for a column with the defaults of `Table.headings`


@dataclass(frozen=True)
class Table:
    """One table of the report, before it is rendered in any format."""

    name: str  # the file name, less the dataset and the suffix
    dataset: str | None  # None if the table covers all datasets
    title: str
    header: Header
    rows: list[list[Entry]]
    note: str  # shown under the table, to say what the numbers are
    signatures: list[str] = field(default_factory=list)  # of the metrics in the table
    subset: str = ""  # which of the corpus's pairs were used, if not all of them
    model: str = ""  # the listed model that it is about, if it isn't about all

    @property
    def full_title(self) -> str:
        return f"{self.title}, on {self.dataset}" if self.dataset else self.title

    @property
    def caption(self) -> str:
        return f"{self.full_title} ({self.subset})" if self.subset else self.full_title

    @property
    def headings(self) -> list[Column]:
        """Returns the header as columns. A bare key is capitalized, and is a `name` if no number stands before it."""
        headings = []
        numeric = self.numeric
        for index, heading in enumerate(self.header):
            if isinstance(heading, str):
                heading = Column(heading, text.capitalized(heading), "value" if any(numeric[: index + 1]) else "name")
            headings.append(heading)
        return headings

    @property
    def columns(self) -> list[list[Entry]]:
        return [[row[index] for row in self.rows] for index in range(len(self.header))]

    @property
    def numeric(self) -> list[bool]:
        """Says for each column whether it holds a number, and so is aligned to the right."""
        return [any(isinstance(entry, int | Number | Spread) for entry in column) for column in self.columns]

    def full_note(self, mark: str = "Bold") -> str:
        """Returns the note, and what the columns and entries add to it. `mark` says how bold entries are shown."""
        sentences = [self.note]
        for heading, column in zip(self.headings, self.columns, strict=True):
            if heading.key == "mode":
                sentences.append(text.modes_explained(map(entry_text, column)))
            sentences += heading.notes
        entries = [entry for row in self.rows for entry in row]
        sentences += [f"{mark} marks {bold_of(entry)}" for entry in entries if bold_of(entry)]
        sentences += [entry.note for entry in entries if isinstance(entry, Label)]
        return " ".join(filter(None, dict.fromkeys(sentences)))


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
        case Label():
            return entry.text
        case Number(value, format_spec, factor):
            return format(factor * value, format_spec)
        case Spread(value, deviation, format_spec, factor):
            values = [value] if deviation is None else [value, deviation]
            return " ± ".join(format(factor * each, format_spec) for each in values)
    return f"{entry:,}" if isinstance(entry, int) else str(entry)


def bold_of(entry: Entry) -> str:
    """Returns what it means that the entry is in bold, or nothing if it isn't."""
    return entry.bold if isinstance(entry, Number | Spread) else ""


class Row(NamedTuple):
    """One row of a `Sheet`."""

    group: str  # the heading that it stands under, if any
    entries: list[Entry]
    remark: str


class Sheet(NamedTuple):
    """A table as LaTeX and the page lay it out: by the roles of its columns, and without the empty ones."""

    headings: list[Column]
    numeric: list[bool]
    rows: list[Row]


def sheet(table: Table) -> Sheet:
    headings = table.headings
    filled = [index for index, column in enumerate(table.columns) if any(entry not in (None, "") for entry in column)]

    def having(role: Role) -> list[int]:
        return [index for index in filled if headings[index].role == role]

    shown = having("name") + having("value")
    rows = []
    for row in table.rows:
        group = ". ".join(f"{headings[index].label}: {entry_text(row[index])}" for index in having("group"))
        remark = "; ".join(entry_text(row[index]) for index in having("remark") if row[index])
        rows.append(Row(group, [row[index] for index in shown], remark))
    numeric = table.numeric
    return Sheet([headings[index] for index in shown], [numeric[index] for index in shown], rows)


def file_stems(items: Sequence["Table | Plot"]) -> Iterator[str]:
    """Yields a file name for each item, which every file system and LaTeX accept. They differ in more than case."""
    taken = set()
    for item in items:
        name = "-".join(filter(None, [item.name, item.dataset, item.model]))
        stem = re.sub(r"[^A-Za-z0-9_+-]+", "_", name)[:120]
        while stem.lower() in taken:
            stem += "_"
        taken.add(stem.lower())
        yield stem


# Plain text and Markdown


def one_line(words: str) -> str:
    """Replaces line breaks, and the control characters that a terminal would act on, with spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", words)


def escape_markdown(words: str) -> str:
    without_html = one_line(words).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # An underscore between two letters is never emphasis, and names such as tpe_asha read better bare.
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", without_html)


def _grid(table: Table, escape: Callable[[str], str], bold_pattern: str) -> str:
    """Returns the header and the rows in aligned columns, without the caption and the note."""

    def cell(entry: Entry) -> str:
        return (bold_pattern if bold_of(entry) else "{}").format(escape(entry_text(entry)))

    header = [escape(heading.label) for heading in table.headings]
    return text.aligned(header, [list(map(cell, row)) for row in table.rows], table.numeric)


def plain(table: Table) -> str:
    """Returns the table for a terminal, where a star stands for bold."""
    return f"{one_line(table.caption)}:\n{_grid(table, one_line, '*{}')}\n{one_line(table.full_note('A star'))}"


def markdown(table: Table) -> str:
    paragraphs = [
        f"**{escape_markdown(table.caption)}**",
        _grid(table, escape_markdown, "**{}**"),
        escape_markdown(table.full_note()),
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
    for heading, two_columns in zip(table.headings, has_spreads, strict=True):
        header += [f"{heading.key} mean", f"{heading.key} sd"] if two_columns else [heading.key]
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
    value = entry.value if isinstance(entry, Number | Label) else entry
    return [value, None] if two_columns else [value]
