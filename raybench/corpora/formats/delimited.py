"""Reads CSV and TSV with the csv module, after finding the separator and whether quote marks are syntax or text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from raybench.corpora import limits
from raybench.corpora.formats import grid
from raybench.corpora.parts import ReadOptions
from raybench.corpora.records import Records
from raybench.corpora.text import TextFile, suffix_of
from raybench.errors import BadInput

_SEPARATORS = "\t,;|"
_BARS = " ||| "  # as word aligners have it
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


def records(path: Path, options: ReadOptions, warnings: list[str]) -> Records:
    text = TextFile(path, options, warnings)
    separator = _separator(list(islice(text, 500)), path, options)
    quoted = _tabs_are_quoted(text) if separator == "\t" else separator != _BARS
    rows = _rows(text, separator, path, quoted=quoted)
    return grid.records_of(rows, str(path), options, warnings)


def _rows(lines: Iterable[str], separator: str, path: Path, *, quoted: bool) -> Iterator[grid.GridRow]:
    if not quoted:
        yield from ((f"line {number}", line.split(separator)) for number, line in enumerate(lines, 1))
        return
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE))
    # The csv module would end a row at a lone CR. It travels as NUL, which no text holds.
    masked = (line.replace("\r", "\0") + "\n" for line in lines)
    reader = csv.reader(masked, delimiter=separator, strict=True, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            yield f"line {start}", [cell.replace("\0", "\r") for cell in cells]
            start = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(
            f"{path}, line {start}: the quoting is broken ({error}). A field that starts with a quote mark "
            'must end with one, and those inside it are doubled: "He said ""no"".".'
        ) from None


def _separator(head: list[str], path: Path, options: ReadOptions) -> str:
    """Returns the separator that gives a header, or else the one that gives the most rows the same width."""
    is_csv = suffix_of(path) == ".csv"
    if head and all(_BARS in line for line in head if line.strip()):
        return _BARS
    if options.one_column and head and not any(separator in head[0] for separator in _SEPARATORS):
        only_label = head[0].strip('"')
        if grid.header_at([("line 1", [only_label])], options) == 0:
            return "," if is_csv else "\t"
    even_rows: dict[str, int] = {}  # for each separator, the number of rows with the commonest width
    for separator in _SEPARATORS:
        rows: list[grid.GridRow] = []
        with suppress(BadInput):  # the head may end inside a field
            for place, cells in _rows(head, separator, path, quoted=separator != "\t"):
                if grid.filled(cells):
                    rows.append((place, cells))
        if not rows and separator == "\t":
            return separator
        start = grid.header_at(rows[:10], options)
        if start is not None and len(rows[start][1]) > 1 and not options.columns:
            return separator
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        even_rows[separator] = max(widths.values(), default=0)
    # Outside a .csv file, a comma must be on every line to be more than prose.
    filled_lines = sum(bool(line.strip()) for line in head)
    if not is_csv and (even_rows["\t"] or max(even_rows.values()) < filled_lines):
        return "\t"
    return max(even_rows, key=even_rows.__getitem__)


def _tabs_are_quoted(text: TextFile) -> bool:
    """Tells whether a TSV is quoted as spreadsheets do it. Corpus tools write quote marks as plain text.

    It counts as quoted only if that explains every quote mark, swallows no row, and shows a need for quoting.
    """
    tabs = next((line.count("\t") for line in text if "\t" in line), 0)
    needed = for_commas = bare_commas = bare_text = False
    for record in _by_balanced_quotes(text):
        outside = _QUOTED.sub('"', record)
        lines = record.split("\n")
        if record.count('"') % 2 or re.search(r'[^\t]"|"[^\t]', outside):
            return False  # a mark that doesn't enclose a whole field
        if len(lines) > 1 and all(line.count("\t") == tabs for line in lines):
            return False  # these are rows, not the lines of one field
        inside = "".join(field[1:-1] for field in _QUOTED.findall(record))
        needed |= bool(re.search(r'["\n\t]', inside))
        for_commas |= "," in inside
        bare_commas |= "," in outside
        bare_text |= "\t" in outside and bool(re.search(r'(^|\t)(?!\d*(\t|$))[^"]', outside))
    # Some programs quote all text, and Excel quotes whatever has a comma.
    return needed or not bare_text or (for_commas and not bare_commas)


def _by_balanced_quotes(lines: Iterable[str]) -> Iterator[str]:
    """Joins lines while a quote mark is open, up to 1,000 of them."""
    held: list[str] = []
    marks = 0
    for line in lines:
        held.append(line)
        marks += line.count('"')
        if marks % 2 == 0 or len(held) > 1000:
            yield "\n".join(held)
            held = []
            marks = 0
    if held:
        yield "\n".join(held)
