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

_REMEDY = "If it has no header, name its columns in order, as in data.columns: [en, de]."

HEAD = 50  # rows in which the header is looked for
_LABEL = re.compile(r"(?:[^\s!?]*[^\s!?.。](?: |$)){0,3}")  # three words at most, and no sentence


def _labels(cells: Sequence[Any]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in cells]


def filled(cells: Sequence[Any]) -> int:
    return sum(map(bool, _labels(cells)))


def header_at(head: Sequence[Row], wanted: Wanted) -> int | None:
    """The first row that names both sides, or one just below it that names them otherwise. Above it is a title."""

    def names_both(cells: Sequence[Any]) -> bool:
        labels = [label for label in _labels(cells) if _LABEL.fullmatch(label) or label in wanted[:2]]
        sources, targets = fields.both_candidates(labels, wanted)
        return bool(sources and targets and len({*sources, *targets}) > 1)

    fitting = [number for number, (_, cells) in enumerate(head) if names_both(cells)]
    if len({tuple(_labels(head[number][1])) for number in fitting}) > 2:  # pairs that are tagged with their languages
        first = next(number for number, (_, cells) in enumerate(head) if filled(cells) > 1)
        return first if _like_a_header(_labels(head[first][1])) else None
    if fitting and fitting[0] + 1 in fitting and _like_a_header(_labels(head[fitting[0] + 1][1])):
        return fitting[0] + 1
    return fitting[0] if fitting else None


def _like_a_header(labels: list[str]) -> bool:
    """Short labels, or longer ones that each name a language. Neither ends as a sentence does."""

    def names_a_language(label: str) -> bool:
        return label[-1:].isalpha() and any(languages.identify(word) for word in re.findall(r"[A-Z][a-z]{4,}", label))

    return all(map(_LABEL.fullmatch, labels)) or all(map(names_a_language, labels))


def records_of(
    rows: Iterable[Row], origin: str, wanted: Wanted, warnings: list[str], *, separated: bool = True
) -> Records:
    """Where a separator makes the cells, a row of another width is a sign that they were cut wrongly."""
    rows = (row for row in rows if any(cell is not None and str(cell).strip() for cell in row[1]))
    if not (head := list(islice(rows, HEAD))):
        return
    if wanted.columns:
        names, first = wanted.columns, _labels(head[0][1])
        if header_at(head[:1], wanted) == 0:
            head = head[1:]
        elif _like_a_header(first) and not any(_like_a_header(_labels(cells)) for _, cells in head[1:5]):
            warnings.append(
                f"the first row, {', '.join(first)}, was read as a pair. If it is a header, drop data.columns."
            )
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
    yield from _records(chain(head, rows), names, origin, wanted, warnings if separated else None)


def _records(rows: Iterable[Row], names: list[str], origin: str, wanted: Wanted, warnings: list[str] | None) -> Records:
    """Without `warnings`, rows may have any width."""
    sides = [name for found in fields.both_candidates(names, wanted) for name in found]
    if twice := [name for name in sides if names.count(name) > 1]:
        raise BadInput(f"{origin} has two columns called {twice[0]!r}. Rename one.")
    needed = max(map(names.index, sides), default=0) + 1
    width = max(number for number, name in enumerate(names, 1) if name)
    short = False
    for place, cells in rows:
        if warnings is not None and (len(cells) < needed or (len(cells) > width and filled(cells[width:]))):
            raise BadInput(
                f"{origin}, {place}: this row has {len(cells)} fields, and the table has {width} columns. "
                "Put quotes around any text that holds the separator or a line break, or remove the row."
            )
        if warnings is not None and len(cells) < width and not short:
            short = True
            warnings.append(f"{place} has {len(cells)} of the {width} fields. The last ones were taken to be empty.")
        if cells[0] != names[0] or _labels(cells) != names:  # files that were joined repeat their header
            yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _unnamed(head: Sequence[Row], origin: str, wanted: Wanted, warnings: list[str]) -> list[str]:
    """The columns of a table in which no row names the sides."""
    wide = [_labels(cells) for _, cells in head if filled(cells) > 1]
    if not wide:
        raise BadInput(f"{origin} has one column. Separate each source from its target by a tab, comma or semicolon.")
    if header := next((row for row in wide[:3] if _like_a_header(row)), None):
        usual = any(fields.candidates(header, side, None) for side in fields.USUAL)
        if header is wide[0] or usual or sum(bool(languages.identify(label)) for label in header) > 1:
            asked = "".join(
                f" It has no column {name!r}."
                for name in wanted[:2]
                if isinstance(name, str) and not fields.candidates(header, "", name)
            )
            raise BadInput(
                f"{origin}: which columns are the sides?{asked} Set data.source and data.target to two of: "
                f"{', '.join(filter(None, header))}. {_REMEDY}"
            )
    used = sorted({number for row in wide for number, cell in enumerate(row) if cell})
    order = wanted.like if wanted.like and len(wanted.like) == len(used) else None
    order = order or _two_sides(len(used), origin, wanted, warnings)
    return [order[used.index(number)] if number in used else "" for number in range(used[-1] + 1)]


def _two_sides(columns: int, origin: str, wanted: Wanted, warnings: list[str]) -> list[str]:
    sides = [wanted.source or "source", wanted.target or "target"]
    if columns != 2 or not all(side in fields.USUAL or languages.identify(side) for side in sides):
        raise BadInput(f"{origin} has {columns} columns, and no header that names both sides. {_REMEDY}")
    asked = [side for side in sides if side not in fields.USUAL]
    if asked and (named := languages.directions_in("/".join(origin.split("/")[-2:]))):  # as news.de-en.tsv
        order = [named[-1][2], named[-1][3]]
        if not all(languages.identify(side) in map(languages.identify, order) for side in asked):
            raise BadInput(f"{origin} is named for {named[-1][1]}, and the spec says {' and '.join(asked)}. {_REMEDY}")
        return order
    if wanted.one_of_several:
        raise BadInput(f"{origin} doesn't say which column is in which language. {_REMEDY}")
    warnings.append(f"there is no header, so the columns were read as {', '.join(sides)}. data.columns can say.")
    return sides
