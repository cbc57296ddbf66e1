"""Excel workbooks."""

import datetime
import re
import warnings as python_warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from raybench.corpora import limits, splits
from raybench.corpora.fields import Records
from raybench.corpora.formats import grid
from raybench.corpora.parts import Wanted
from raybench.errors import BadInput, first_line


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


def with_pairs(path: Path, wanted: Wanted) -> list[str]:
    """The sheets whose header names both sides, or whose title names a split. Failing those, any with a table."""
    with _workbook(path) as book:
        heads = {sheet.title: list(islice((r for r in _rows(sheet) if grid.filled(r[1])), grid.HEAD)) for sheet in book}
    headed = [title for title, head in heads.items() if grid.header_at(head, wanted) is not None]
    tables = [title for title, head in heads.items() if any(grid.filled(cells) > 1 for _, cells in head)]
    named = [title for title in tables if title in headed or splits.named_in(title)] if headed else tables
    return named or headed or list(heads)[:1]


def records(title: str, path: Path, wanted: Wanted, warnings: list[str]) -> Records:
    with _workbook(path) as book:
        yield from grid.records_of(_rows(book[title]), f"{path}, sheet {title}", wanted, warnings, separated=False)


def _rows(sheet: Any) -> Iterator[grid.Row]:
    sheet.reset_dimensions()  # some writers state them wrongly, which would lose rows
    for number, row in enumerate(sheet.iter_rows(), 1):
        yield f"row {number}", list(map(_text, row))


def _text(cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return NoText(f"the error {value}")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return NoText(f"the date {value}")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if re.fullmatch("0+", cell.number_format or "") and value == int(value):
            return str(int(value)).zfill(len(cell.number_format))  # 007
        return f"{value:.15g}" if cell.number_format in ("General", "@", None) else NoText(f"the number {value}")
    return value and unescape(value)
