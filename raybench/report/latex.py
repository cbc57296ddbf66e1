"""Renders a table as LaTeX floats that fit a portrait page. They need the booktabs package, and no other."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from raybench.report.formats import Number, Row, Spread, Table, bold_of, entry_text, one_line, sheet
from raybench.report.latex_layout import COLUMN_WIDTH, GAP, SetColumn, block_width, fit
from raybench.report.wrapping import pieces, width_of, wrap

_LINES_PER_FLOAT = 43  # a float can't break across pages, and one of 12 points has room for 45 lines of a table
_ROWS_IN_ONE_STRETCH = 30
_CAPTION_WIDTH = 29  # in em, with room for the ends of lines
_NOTE_WIDTH = 40
_LONGEST_UNBROKEN = 10  # in em. A longer word in a paragraph may be broken

_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\symbol{34}}",
    "`": r"\texttt{\symbol{18}}",
    "[": "{[}",  # at the start of a row, [ and * would be read as part of the \\ before them
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "→": r"$\to$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "†": r"$\dagger$",
    "−": "$-$",
    "–": "--",
}
_TRANSLATION = str.maketrans(_ESCAPES)


def escape(words: str) -> str:
    # LaTeX would join two hyphens into a dash, so the text is split between them and joined with empty braces.
    parts = re.split("(?<=-)(?=-)", one_line(words))
    return "{}".join(part.translate(_TRANSLATION) for part in parts)


def _paragraph(words: str) -> str:
    """Escapes running text, and lets a line end within a long name or signature."""

    def breakable(word: str) -> str:
        parts = [word] if width_of(word) <= _LONGEST_UNBROKEN else pieces(word, _LONGEST_UNBROKEN / 1.5)
        return r"\allowbreak{}".join(map(escape, parts))

    return " ".join(map(breakable, one_line(words).split(" ")))


@dataclass
class _Float:
    """What one float holds so far."""

    height: float  # in lines of the table
    lines: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def latex(table: Table, label: str) -> str:
    """Returns the table as a float, or as several with one number if it is longer than a page."""
    laid_out = sheet(table)
    layout = fit(laid_out)
    # The subsets of all datasets would make too long a caption.
    caption = table.caption if table.dataset else table.full_title
    subsets = [] if table.dataset or not table.subset else table.subset.split("; ")

    caption_height = 1.5 + 1.25 * len(wrap(f"Table 100: {caption} (continued)", _CAPTION_WIDTH))
    notes = {note: 0.85 * len(wrap(note, _NOTE_WIDTH)) for note in [table.full_note(), *subsets, *table.signatures]}
    floats = [_Float(caption_height)]
    parts = [(block, rows) for rows in _stretches(len(laid_out.rows), len(layout.blocks)) for block in layout.blocks]
    for number, (block, indices) in enumerate(parts, start=1):
        # The last rows stay with the notes, so that no float holds those alone.
        reserved = min(sum(notes.values()), _LINES_PER_FLOAT / 2) if number == len(parts) else 0
        _add_block(floats, block, {index: laid_out.rows[index] for index in indices}, caption_height, reserved)
    for note, height in notes.items():
        if floats[-1].height + height > _LINES_PER_FLOAT:
            floats.append(_Float(caption_height))
        floats[-1].height += height
        floats[-1].notes.append(_paragraph(note))

    # In a paper of two columns, `table*` spans both. In one of a single column, it is the same as `table`.
    is_narrow = max(map(block_width, layout.blocks)) <= COLUMN_WIDTH and len(floats) == 1
    environment = "table" if is_narrow else "table*"
    first_caption = rf"\caption{{{_paragraph(caption)}}}\label{{{label}}}"
    later_caption = rf"\addtocounter{{table}}{{-1}}\caption[]{{{_paragraph(caption)} (continued)}}"
    texts = [
        _float_text(each, environment, layout.size, later_caption if index else first_caption)
        for index, each in enumerate(floats)
    ]
    # The page is cleared after each float, since LaTeX can queue only a limited number of them.
    return "\\clearpage\n".join(texts)


def _stretches(rows: int, blocks: int) -> list[range]:
    """Cuts the rows of a long table in blocks into stretches, so that a row's blocks are not many pages apart."""
    length = rows if blocks == 1 or rows <= _ROWS_IN_ONE_STRETCH else _ROWS_IN_ONE_STRETCH // 2
    return [range(rows)[start : start + length] for start in range(0, rows, length or 1)]


def _float_text(content: _Float, environment: str, size: str, caption: str) -> str:
    notes = "\\par\n".join(content.notes)
    lines = [
        rf"\begin{{{environment}}}[htbp]",
        rf"\centering\{size}\setlength{{\tabcolsep}}{{{GAP / 2:g}em}}",
        rf"{caption}\smallskip",
        *content.lines,
        *([rf"\parbox{{\linewidth}}{{\scriptsize\raggedright {notes}\par}}"] if notes else []),
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"


def _add_block(
    floats: list[_Float], columns: list[SetColumn], rows: dict[int, Row], caption_height: float, reserved: float
) -> None:
    """Adds a `tabular` to the last float, and goes on in new ones where a page is full.

    `rows` are by their index in the table. `reserved` lines are kept free below the last of them.
    """
    types = "".join("r" if column.is_numeric else "l" for column in columns)
    header = _row(_stacked(column.heading, column, "b") for column in columns)
    opening = [rf"\begin{{tabular}}{{@{{}}{types}@{{}}}}", r"\toprule", header, r"\midrule"]
    closing = [r"\bottomrule", r"\end{tabular}\par\medskip"]
    frame_height = 2.5 + max(len(column.heading) for column in columns)

    last = max(rows)
    is_open = False
    for index, row in rows.items():
        cells = [column.cells[index] for column in columns]
        heading = list(_across(row.group, columns, r"\textit{%s}"))
        remark = list(_across(row.remark, columns, r"\quad{\scriptsize %s}"))
        height = max(1 if isinstance(cell, Number | Spread) else len(cell) for cell in cells) + len(remark)
        heading_height = len(heading) + 0.6 * bool(heading)
        needed = height + heading_height + (0 if is_open else frame_height)
        if index >= last - 2:
            needed += reserved + last - index
        if floats[-1].lines and floats[-1].height + needed > _LINES_PER_FLOAT:
            floats[-1].lines += closing if is_open else []
            floats.append(_Float(caption_height))
            is_open = False
        current = floats[-1]
        if not is_open:
            current.lines += opening + heading
            current.height += frame_height + heading_height
        elif row.group != rows[index - 1].group:
            current.lines += [r"\addlinespace", *heading]
            current.height += heading_height
        is_open = True
        current.lines += [_row(map(_cell, cells, columns)), *remark]
        current.height += height
    floats[-1].lines += closing


def _across(words: str, columns: list[SetColumn], pattern: str) -> Iterator[str]:
    """Yields rows that span all columns and hold these words. The room to spare is for an indent, or for italics."""
    if words:
        for line in wrap(words, 0.9 * max(block_width(columns), COLUMN_WIDTH)):
            yield _row([rf"\multicolumn{{{len(columns)}}}{{@{{}}l@{{}}}}{{{pattern % escape(line)}}}"])


def _row(cells: Iterable[str]) -> str:
    return "  " + " & ".join(cells) + r" \\"


def _cell(cell: tuple[str, ...] | Number | Spread, column: SetColumn) -> str:
    if not isinstance(cell, Number | Spread):
        return _stacked(cell, column, "t")
    mean, *deviation = map(_mathematics, entry_text(cell).split(" ± "))
    if bold_of(cell):
        mean = rf"\mathbf{{{mean}}}"
    return "$" + r"\,{\pm}\,".join([mean, *deviation]) + "$"


def _mathematics(number: str) -> str:
    with_power_of_ten = re.sub(r"e\+?(-?)0*(\d+)", r"{\\cdot}10^{\1\2}", number)
    return with_power_of_ten.replace(",", "{,}").replace("%", r"\%")


def _stacked(lines: tuple[str, ...], column: SetColumn, position: str) -> str:
    """Returns one cell's lines. Its top line, or with the position `b` its bottom one, is level with the row."""
    if len(lines) == 1:
        return escape(lines[0])
    body = r"\\".join(map(escape, lines))
    return rf"\begin{{tabular}}[{position}]{{@{{}}{'r' if column.is_numeric else 'l'}@{{}}}}{body}\end{{tabular}}"


def document(file_names: Iterable[str]) -> str:
    """Returns a whole LaTeX document that inputs the tables in these files."""
    lines = [
        r"\documentclass{article}",
        r"\usepackage{booktabs}",
        "% pdflatex has only Latin letters, and would stop at any other. This makes it set a question mark.",
        r"\makeatletter\def\UTFviii@undefined@err#1{?}\def\TextSymbolUnavailable#1{}\makeatother",
        r"\begin{document}",
        *(rf"\input{{{name}}}\clearpage" for name in file_names),
        r"\end{document}",
    ]
    return "\n".join(lines) + "\n"
