"""CSV and TSV."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from raybench.corpora import limits
from raybench.corpora.formats import grid
from raybench.corpora.parts import Wanted
from raybench.corpora.records import Records
from raybench.corpora.text import TextFile, plain_name
from raybench.errors import BadInput

_SEPARATORS = "\t,;|"
_BARS = " ||| "  # as word aligners have it
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


def records(path: Path, wanted: Wanted, warnings: list[str]) -> Records:
    text = TextFile(path, wanted, warnings)
    separator = _separator(list(islice(text, 500)), path, wanted)
    rows = _rows(text, separator, path, quoted=_tabs_are_quoted(text) if separator == "\t" else separator != _BARS)
    return grid.records_of(rows, str(path), wanted, warnings)


def _rows(lines: Iterable[str], separator: str, path: Path, *, quoted: bool) -> Iterator[grid.GridRow]:
    if not quoted:
        yield from ((f"line {number}", line.split(separator)) for number, line in enumerate(lines, 1))
        return
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE))
    # The csv module would end a row at a lone CR. It travels as NUL, which no text holds.
    masked = (line.replace("\r", "\0") + "\n" for line in lines)
    reader, start = csv.reader(masked, delimiter=separator, strict=True, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield f"line {start}", [cell.replace("\0", "\r") for cell in cells]
            start = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(
            f"{path}, line {start}: the quoting is broken ({error}). A field that starts with a quote mark "
            'must end with one, and those inside it are doubled: "He said ""no"".".'
        ) from None


def _separator(head: list[str], path: Path, wanted: Wanted) -> str:
    """The one that gives a header. Or else the one that gives most rows the same width."""
    if head and all(_BARS in line for line in head if line.strip()):
        return _BARS
    if wanted.one_column and head and not any(separator in head[0] for separator in _SEPARATORS):
        only_label = head[0].strip('"')
        if grid.header_at([("line 1", [only_label])], wanted) == 0:
            return "," if plain_name(path).lower().endswith(".csv") else "\t"
    widths: dict[str, int] = {}
    for separator in _SEPARATORS:
        rows: list[grid.GridRow] = []
        with suppress(BadInput):  # the head may end inside a field
            for row in _rows(head, separator, path, quoted=separator != "\t"):
                rows += [row] if grid.filled(row[1]) else []
        if not rows and separator == "\t":
            return separator
        start = grid.header_at(rows[:10], wanted)
        if start is not None and len(rows[start][1]) > 1 and not wanted.columns:
            return separator
        counts = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        widths[separator] = max(counts.values(), default=0)
    # Outside a .csv file, a comma must be on every line to be more than prose.
    a_csv = plain_name(path).lower().endswith(".csv")
    if not a_csv and (widths["\t"] or max(widths.values()) < sum(bool(line.strip()) for line in head)):
        return "\t"
    return max(widths, key=widths.__getitem__)


def _tabs_are_quoted(text: TextFile) -> bool:
    """Corpus tools write a TSV's quote marks as they are, and spreadsheets quote as in a CSV.

    It is read as quoted only if that explains every quote mark, swallows no row, and shows a need for quoting.
    """
    tabs = next((line.count("\t") for line in text if "\t" in line), 0)
    needed = for_commas = bare_commas = bare_text = False
    for record in _by_balanced_quotes(text):
        outside = _QUOTED.sub('"', record)
        lines = record.split("\n")
        if record.count('"') % 2 or re.search(r'[^\t]"|"[^\t]', outside):
            return False  # a mark that doesn't enclose a whole field
        if lines[1:] and all(line.count("\t") == tabs for line in lines):
            return False  # these are rows, not the lines of one field
        inside = "".join(field[1:-1] for field in _QUOTED.findall(record))
        needed |= bool(re.search(r'["\n\t]', inside))
        for_commas |= "," in inside
        bare_commas |= "," in outside
        bare_text |= "\t" in outside and bool(re.search(r'(^|\t)(?!\d*(\t|$))[^"]', outside))
    # Some programs quote all text, and Excel quotes whatever has a comma.
    return needed or not bare_text or (for_commas and not bare_commas)


def _by_balanced_quotes(lines: Iterable[str]) -> Iterator[str]:
    """Joins lines while a quote mark is open, within reason."""
    held: list[str] = []
    marks = 0
    for line in lines:
        held.append(line)
        marks += line.count('"')
        if marks % 2 == 0 or len(held) > 1000:
            yield "\n".join(held)
            held, marks = [], 0
    if held:
        yield "\n".join(held)
