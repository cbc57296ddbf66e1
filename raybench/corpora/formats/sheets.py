"""Reads Excel workbooks with openpyxl."""

import datetime
import re
import warnings as python_warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import islice
from pathlib import Path
from typing import Any

from raybench.corpora import limits, splits
from raybench.corpora.formats import grid
from raybench.corpora.parts import ReadOptions
from raybench.corpora.records import Changed, LeftOut, Records
from raybench.errors import BadInput, first_line

_FEWEST_ROWS = 3  # a sheet with fewer is a note, and not a table
_SIMPLE_FORMAT = re.compile(r"(?P<thousands>#,##)?0(?:\.(?P<decimals>0+))?(?:\\?(?P<space> )?(?P<percent>%))?")


class NoText:
    """A cell whose text is lost. It is refused only if its column is read."""

    def __init__(self, what: str) -> None:
        self.what = what

    def __str__(self) -> str:
        return self.what


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    import openpyxl  # it parses through defusedxml, so no entity is expanded

    try:
        with zipfile.ZipFile(path) as archive:
            limits.check_growth(path, sum(member.file_size for member in archive.infolist()))
        with python_warnings.catch_warnings(action="ignore"):  # about styles
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            yield book
    except (zipfile.BadZipFile, OSError, KeyError, ValueError, SyntaxError) as error:
        cause = first_line(error)
        raise BadInput(f"{path} can't be read as a workbook: {cause}. Save it again as .xlsx or .csv.") from None


def with_pairs(path: Path, options: ReadOptions) -> list[str]:
    """Returns the titles of the sheets with a header or a split's name or, if none has a header, with any table."""
    with _workbook(path) as book:
        return _with_pairs(book, path, options)


def _with_pairs(book: Any, path: Path, options: ReadOptions) -> list[str]:
    heads = {}
    for sheet in book:
        rows = (row for row in _rows(sheet, path) if grid.filled(row[1]))
        heads[sheet.title] = list(islice(rows, grid.HEAD))
    headed = [title for title, head in heads.items() if grid.header_at(head, options) is not None]
    tables = [title for title, head in heads.items() if any(grid.filled(cells) > 1 for _, cells in head)]
    if not headed:
        return tables or list(heads)[:1]
    return [title for title in tables if title in headed or splits.named_in(title)] or headed


def records(title: str, path: Path, options: ReadOptions, warnings: list[str]) -> Records:
    with _workbook(path) as book:
        origin = f"{path}, sheet {title}"
        yield from grid.records_of(_rows(book[title], path), origin, options, warnings, separated=False)
        read = _with_pairs(book, path, options)
        if title == read[0]:  # so that they are counted once
            for sheet in book:
                if sheet.title not in read:
                    yield from _passed_over(sheet, path)


def _passed_over(sheet: Any, path: Path) -> Records:
    """Counts the rows of a sheet that isn't read."""
    places = [place for place, cells in _rows(sheet, path) if grid.filled(cells) > 1]
    if len(places) >= _FEWEST_ROWS:
        for place in places:
            yield place, LeftOut(f"the sheet {sheet.title} has no header that names both sides")


def _rows(sheet: Any, path: Path) -> Iterator[grid.GridRow]:
    sheet.reset_dimensions()  # some writers state them wrongly, which would lose rows
    unpacked = 0  # a workbook stores a text once, however many cells have it
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = list(map(_text, row))
        unpacked += sum(len(cell) for cell in cells if isinstance(cell, str))
        limits.check_growth(path, unpacked)
        yield f"row {number}", cells


def _text(cell: Any) -> Any:
    """Returns a cell's text, a `NoText`, or None for an empty cell."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return NoText(f"the error {value}")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return NoText(f"the date {value}")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "General")
    return value and unescape(value)


def _number(value: float, number_format: str) -> str:
    """Writes a number as Excel shows it in English. Whether the typist saw 1.5 or 1,5 isn't stored."""
    plain = f"{value:.15g}"
    if number_format in ("General", "@"):
        return plain
    if re.fullmatch("0+", number_format) and value == int(value):
        return str(int(value)).zfill(len(number_format))  # 007
    simple = _SIMPLE_FORMAT.fullmatch(number_format)
    if not simple:
        return Changed(plain, "a number was read without its cell's format")
    number = Decimal(plain) * (100 if simple["percent"] else 1)
    thousands = "," if simple["thousands"] else ""
    with localcontext(rounding=ROUND_HALF_UP):
        digits = f"{number:{thousands}.{len(simple['decimals'] or '')}f}"
    return digits + (simple["space"] or "") + (simple["percent"] or "")
