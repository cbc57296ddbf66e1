"""Fits a table to the line of a portrait page: by wrapping its words, then by smaller type, then by splitting it.

Scaling a box would need a package, and could make the type unreadable. Widths are in em, as Computer Modern has them.
The usual fonts of papers are narrower.
"""

import math
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from raybench.report.formats import Column, Entry, Number, Sheet, Spread, bold_of, entry_text
from raybench.report.wrapping import width_of, words_of, wrap

# The line of the class `article`, at its narrowest of 10, 11 and 12 points, less a little for kerning.
LINE_WIDTHS = {"footnotesize": 38.3, "scriptsize": 41.7}
COLUMN_WIDTH = 23.5  # of a paper in two columns
GAP = 0.9  # between two columns of a table

_LONGEST_WORD = 9.0  # a longer one is broken where its table doesn't fit otherwise
_ATTEMPTS = [  # a size of type, and the width at which words are wrapped
    *(("footnotesize", width) for width in (math.inf, 18, 12, 8)),
    *(("scriptsize", width) for width in (8, 6, 4)),
]


class SetColumn(NamedTuple):
    """One column with its words wrapped."""

    heading: tuple[str, ...]
    cells: list[tuple[str, ...] | Number | Spread]  # lines of words, or a number, which is never wrapped
    is_numeric: bool
    width: float


class Layout(NamedTuple):
    """A table that fits the line. Its blocks stand one below the other, and each has all the rows."""

    size: str  # LaTeX's name for the size of the type
    blocks: list[list[SetColumn]]


def block_width(columns: list[SetColumn]) -> float:
    return sum(column.width for column in columns) + GAP * (len(columns) - 1)


def fit(sheet: Sheet) -> Layout:
    """Returns the first layout that fits, in order of how well they read."""
    for size, wrap_at in _ATTEMPTS:
        columns = _set_columns(sheet, wrap_at, _LONGEST_WORD)
        if block_width(columns) <= LINE_WIDTHS[size]:
            return Layout(size, [columns])
    return Layout("footnotesize", _split(sheet))


def _split(sheet: Sheet) -> list[list[SetColumn]]:
    """Spreads the value columns evenly over as few blocks as hold them. Each block repeats the name columns."""
    count = sum(heading.role == "name" for heading in sheet.headings)
    line = LINE_WIDTHS["footnotesize"]
    identities = {(row.group, *map(entry_text, row.entries[:count])) for row in sheet.rows}
    numbering = []
    if len(identities) < len(sheet.rows):  # then only a number tells which rows of two blocks belong together
        numbering = [_set_column(Column("row", "Row"), [*range(1, len(sheet.rows) + 1)], True, math.inf, math.inf)]

    for longest_word in (_LONGEST_WORD, 7, 5, 3):
        columns = _set_columns(sheet, min(8, longest_word), longest_word)
        names, values = numbering + columns[:count], columns[count:]
        if block_width(names) <= 0.7 * line:
            break
    for per_block in range(len(values), 0, -1):
        even = math.ceil(len(values) / math.ceil(len(values) / per_block))
        blocks = [names + values[start : start + even] for start in range(0, len(values), even)]
        if per_block == 1 or max(map(block_width, blocks)) <= line:
            return blocks
    return [names]


def _set_columns(sheet: Sheet, wrap_at: float, longest_word: float) -> list[SetColumn]:
    return [
        _set_column(heading, [row.entries[index] for row in sheet.rows], sheet.numeric[index], wrap_at, longest_word)
        for index, heading in enumerate(sheet.headings)
    ]


def _set_column(
    heading: Column, entries: list[Entry], is_numeric: bool, wrap_at: float, longest_word: float
) -> SetColumn:
    """Wraps at `wrap_at`, or wider where a number, a word of up to `longest_word` or much text needs the room."""
    numbers = [entry for entry in entries if isinstance(entry, Number | Spread)]
    texts = {entry_text(entry) for entry in entries if not isinstance(entry, Number | Spread)}
    number_width = max(map(_number_width, numbers), default=0)
    limit = max(wrap_at, number_width, _least_width(texts, longest_word))
    cells = [entry if isinstance(entry, Number | Spread) else wrap(entry_text(entry), limit) for entry in entries]
    width = max([number_width, *(width_of(line) for words in texts for line in wrap(words, limit))])

    heading_limit = math.inf if math.isinf(wrap_at) else max(width, _least_width([heading.label], longest_word))
    heading_lines = wrap(heading.label, heading_limit)
    return SetColumn(heading_lines, cells, is_numeric, max(width, *map(width_of, heading_lines)))


def _least_width(texts: Collection[str], most: float) -> float:
    """Returns the width in which no word is broken and each text takes about three lines, but no more than `most`."""
    word_widths = [width_of(word) for words in texts for word in words_of(words)]
    return min(most, max([*word_widths, *(width_of(words) / 3 for words in texts)], default=0))


@lru_cache(maxsize=10_000)  # each attempt asks again
def _number_width(entry: Number | Spread) -> float:
    """Follows latex.py: a true minus, a power of ten in place of `e-05`, a bold mean, and thin spaces round ±."""
    widths = [width_of(part.replace("-", "−")) + 0.3 * ("e" in part) for part in entry_text(entry).split(" ± ")]
    if bold_of(entry):
        widths[0] *= 1.16
    return sum(widths) + 1.13 * (len(widths) - 1)
