"""Tables as plain text, Markdown, CSV and LaTeX. In each, a user's text stays text."""

import re
from collections.abc import Callable, Iterable

from raybench.report import text
from raybench.report.table import Entry, Number, Spread, Table, shown
from raybench.results.csv_files import csv_text

_ROWS_PER_FLOAT = 30  # a LaTeX float can't break across pages
_PROSE = 36  # characters, from which a LaTeX column wraps
_FEW_COLUMNS = 8

_TEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar\allowbreak{}",
    '"': r"\texttt{\symbol{34}}",
    "`": r"\texttt{\symbol{18}}",
    "[": "{[}",  # this and the next would be read as part of the \\ before them
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "→": r"$\to$",
    "−": "$-$",
    "–": "--",
}


def one_line(words: str) -> str:
    """Without line breaks, and without the control characters that would steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", words)


def escape_markdown(words: str) -> str:
    # An underscore between two letters is never emphasis, and names such as tpe_asha read better bare.
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _entities(one_line(words)))


def _entities(words: str) -> str:
    return words.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def escape_tex(words: str) -> str:
    return "".join(_TEX.get(char, char) for char in re.sub("-(?=-)", "-\0", one_line(words))).replace("\0", "{}")


def grid(table: Table, escape: Callable[[str], str] = one_line) -> str:
    rows = [[escape(shown(entry)) for entry in row] for row in table.rows]
    return text.aligned(list(map(escape, table.header)), rows, table.numeric)


def markdown(table: Table) -> str:
    parts = [f"**{escape_markdown(table.caption)}**", grid(table, escape_markdown), escape_markdown(table.about)]
    signatures = "\n".join(f"- {escape_markdown(signature)}" for signature in table.signatures)
    return "\n\n".join(filter(None, [*parts, signatures])) + "\n"


def csv(table: Table) -> str:
    """A spread takes two columns. The signatures and the subset stand in every row, so that rows can be joined."""
    doubled = [any(isinstance(row[i], Spread) for row in table.rows) for i in range(len(table.header))]

    def values(entry: Entry, double: bool) -> list[object]:
        if isinstance(entry, Spread):
            return [entry.mean, entry.deviation]
        return [entry.value if isinstance(entry, Number) else entry, *[None] * double]

    names = [[f"{n} mean", f"{n} sd"] if double else [n] for n, double in zip(table.header, doubled, strict=True)]
    notes = {"signatures": "; ".join(table.signatures), "subset": table.subset}
    notes = {name: note for name, note in notes.items() if note}
    return csv_text(
        [*(name for group in names for name in group), *notes],
        ([*(v for group in map(values, row, doubled) for v in group), *notes.values()] for row in table.rows),
    )


def latex(table: Table) -> str:
    """Needs the booktabs package, and no other."""
    parts = [table.rows[start : start + _ROWS_PER_FLOAT] for start in range(0, len(table.rows), _ROWS_PER_FLOAT)]
    # Each page is cleared, since LaTeX can hold back only so many floats.
    return "\\clearpage\n".join(_float(table, rows, continued=index > 0) for index, rows in enumerate(parts))


def _float(table: Table, rows: list[list[Entry]], continued: bool) -> str:
    def line(entries: Iterable[Entry]) -> str:
        return "  " + " & ".join(map(_tex_entry, entries)) + r" \\"

    wraps = [max(len(shown(row[i])) for row in table.rows) > _PROSE for i in range(len(table.header))]
    room = 0.35 if len(table.header) <= _FEW_COLUMNS else 0.18  # of the line, for the columns that wrap
    paragraph = rf"p{{{room / max(1, sum(wraps)):.2f}\linewidth}}"
    columns = "".join(paragraph if wrap else "lr"[right] for wrap, right in zip(wraps, table.numeric, strict=True))
    notes = r"\par ".join(map(escape_tex, [table.about, *table.signatures]))
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\footnotesize",
        rf"\caption{{{escape_tex(table.caption)}{' (continued)' * continued}}}\smallskip",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        line(table.header),
        r"\midrule",
        *map(line, rows),
        r"\bottomrule",
        r"\end{tabular}",
        rf"\par\smallskip\parbox{{\linewidth}}{{\scriptsize\raggedright {notes}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _tex_entry(entry: Entry) -> str:
    if not isinstance(entry, Number | Spread):
        return escape_tex(shown(entry))
    powers = re.sub(r"e\+?(-?)0*(\d+)", r"\\cdot 10^{\1\2}", shown(entry))
    return "$" + powers.replace("±", r"\pm").replace(",", "{,}").replace("%", r"\%") + "$"


def latex_document(names: Iterable[str]) -> str:
    """Shows the tables of these files."""
    lines = [
        r"\documentclass{article}",
        r"\usepackage[a4paper,landscape,margin=15mm]{geometry}",
        r"\usepackage{booktabs}",
        "% pdflatex has only Latin letters, and would stop at any other. This makes it set a question mark.",
        r"\makeatletter\def\UTFviii@undefined@err#1{?}\def\TextSymbolUnavailable#1{}\makeatother",
        r"\begin{document}",
        *(rf"\input{{{name}}}\clearpage" for name in names),
        r"\end{document}",
    ]
    return "\n".join(lines) + "\n"
