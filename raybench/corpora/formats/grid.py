"""Rows of cells, from a CSV file or a sheet: where the header is, if there is one."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

from raybench.corpora import fields, languages
from raybench.corpora.fields import Records
from raybench.corpora.parts import Wanted
from raybench.errors import BadInput

Row = tuple[str, Sequence[Any]]  # its place in the file, and its cells

HEAD = 50  # rows in which the header is looked for
_LABEL = re.compile(r"(?:[^\s!?]*[^\s!?.。](?: |$)){0,3}")  # three words at most, and no sentence


def _labels(cells: Sequence[Any]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in cells]


def filled(cells: Sequence[Any]) -> int:
    return sum(map(bool, _labels(cells)))


def header_at(head: Sequence[Row], wanted: Wanted) -> int | None:
    """The first row that names both sides. Rows above it are a title."""
    for number, (_, cells) in enumerate(head):
        labels = [label for label in _labels(cells) if _LABEL.fullmatch(label) or label in wanted[:2]]
        sources, targets = fields.both_candidates(labels, wanted)
        if sources and targets and len({*sources, *targets}) > 1:
            return number
    return None


def records_of(
    rows: Iterable[Row], origin: str, wanted: Wanted, warnings: list[str], *, separated: bool = True
) -> Records:
    """Where a separator makes the cells, a row of another width is a sign that they were cut wrongly."""
    rows = (row for row in rows if any(cell is not None and str(cell).strip() for cell in row[1]))
    if not (head := list(islice(rows, HEAD))):
        return
    if wanted.columns:
        names = wanted.columns
    elif (start := header_at(head, wanted)) is not None:
        if sum(filled(cells) > 1 for _, cells in head[:start]) > 8:
            raise BadInput(
                f"{origin}, {head[start][0]}: this looks like a header, with many rows above it. Move it to the top. "
                "If the file has no header, name its columns, as in data.columns: [en, de]."
            )
        names, head = _labels(head[start][1]), head[start + 1 :]
    else:
        names = _unnamed(head, origin, wanted, warnings)
        head = head[next(number for number, (_, cells) in enumerate(head) if len(cells) > 1) :]  # below any title
    yield from _records(chain(head, rows), names, origin, wanted, separated)


def _records(rows: Iterable[Row], names: list[str], origin: str, wanted: Wanted, separated: bool) -> Records:
    sides = [name for found in fields.both_candidates(names, wanted) for name in found]
    if twice := [name for name in sides if names.count(name) > 1]:
        raise BadInput(f"{origin} has two columns called {twice[0]!r}. Rename one.")
    needed = max(map(names.index, sides), default=0) + 1
    width = max(number for number, name in enumerate(names, 1) if name)
    for place, cells in rows:
        if separated and (len(cells) < needed or (len(cells) > width and filled(cells[width:]))):
            raise BadInput(
                f"{origin}, {place}: this row has {len(cells)} fields, and the table has {width} columns. "
                "Put quotes around any text that holds the separator or a line break, or remove the row."
            )
        if cells[0] != names[0] or _labels(cells) != names:  # files that were joined repeat their header
            yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _unnamed(head: Sequence[Row], origin: str, wanted: Wanted, warnings: list[str]) -> list[str]:
    """The columns of a table in which no row names the sides."""
    wide = [_labels(cells) for _, cells in head if filled(cells) > 1]
    if not wide:
        raise BadInput(f"{origin} has one column. Separate each source from its target by a tab, comma or semicolon.")
    remedy = "If it has no header, name its columns in order, as in data.columns: [en, de]."
    if header := next((row for row in wide[:3] if all(map(_LABEL.fullmatch, row))), None):
        usual = any(fields.candidates(header, side, None) for side in fields.USUAL)
        if header is wide[0] or usual or sum(bool(languages.identify(label)) for label in header) > 1:
            asked = "".join(
                f" It has no column {name!r}."
                for name in wanted[:2]
                if isinstance(name, str) and not fields.candidates(header, "", name)
            )
            raise BadInput(
                f"{origin}: which columns are the sides?{asked} Set data.source and data.target to two of: "
                f"{', '.join(filter(None, header))}. {remedy}"
            )
    used = sorted({number for row in wide for number, cell in enumerate(row) if cell})
    sides = [wanted.source or "source", wanted.target or "target"]
    if len(used) != 2 or not all(side in fields.USUAL or languages.identify(side) for side in sides):
        raise BadInput(f"{origin} has {len(used)} columns, and no header that names both sides. {remedy}")
    # A name such as news.de-en.tsv gives the order.
    words = re.findall(r"[A-Za-z]+", origin.rpartition("/")[2])
    order = list(
        {side: None for word in words for side in sides if languages.identify(side) and languages.matches(word, side)}
    )
    if len(order) < 2:
        if wanted.one_of_several:
            raise BadInput(f"{origin} doesn't say which column is in which language. {remedy}")
        order = sides
        warnings.append(f"there is no header, so the columns were read as {', '.join(order)}. data.columns can say.")
    return [order[used.index(number)] if number in used else "" for number in range(used[1] + 1)]
