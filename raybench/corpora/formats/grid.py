"""Turns rows of cells, from a CSV file or a sheet, into records. It finds the header, or names the columns itself."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice
from typing import Any

from raybench.corpora import detection, fields, languages
from raybench.corpora.parts import ReadOptions
from raybench.corpora.records import SENTENCE_ENDS, LeftOut, Records
from raybench.errors import BadInput

GridRow = tuple[str, Sequence[Any]]  # its place in the file, and its cells

_REMEDY = "If it has no header, name its columns in order, as in data.columns: [en, de]."

HEAD = 50  # rows in which the header is looked for
_SAMPLE = 1000  # rows whose text tells the columns' languages
_LABEL = re.compile(r"(?:[^\s!?]*[^\s!?.。](?: |$)){0,3}")  # three words at most, and no sentence


def _labels(cells: Sequence[Any]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in cells]


def filled(cells: Sequence[Any]) -> int:
    """Returns the number of cells that aren't blank."""
    return sum(map(bool, _labels(cells)))


def header_at(head: Sequence[GridRow], options: ReadOptions) -> int | None:
    """Returns the position of the first row that names both sides, or of one just below that names them better."""
    if options.one_column:
        return _header_of_one_column(head, options.one_column)
    fitting = [number for number, (_, cells) in enumerate(head) if _side_columns(cells, options)]
    if len({tuple(_labels(head[number][1])) for number in fitting}) > 2:  # pairs that are tagged with their languages
        first = next(number for number, (_, cells) in enumerate(head) if filled(cells) > 1)
        return first if _like_a_header(_labels(head[first][1])) else None
    if fitting and fitting[0] + 1 in fitting:
        upper, lower = head[fitting[0]][1], head[fitting[0] + 1][1]
        # Below a header, `Source, Target` may well be a pair. `en, de` is none.
        if _like_a_header(_labels(lower)) and (_names_languages(lower, options) or filled(lower) > filled(upper)):
            return fitting[0] + 1
    return fitting[0] if fitting else None


def _header_of_one_column(head: Sequence[GridRow], names: list[str]) -> int | None:
    """Returns the header's position. Only a title may be above it, since a later "output" is a text."""
    width = max((filled(cells) for _, cells in head), default=0)
    for number, (_, cells) in enumerate(head):
        labels = [label for label in _labels(cells) if _LABEL.fullmatch(label) or label in names]
        if any(fields.candidates(labels, "", name) for name in names):
            return number
        if filled(cells) >= min(width, 2):
            break
    return None


def _side_columns(cells: Sequence[Any], options: ReadOptions) -> tuple[int, int] | None:
    """Returns the positions of the source and the target, if this row names both."""
    every = _labels(cells)
    labels = [label for label in every if _is_label(label) or label in (options.source, options.target)]
    sources, targets = fields.both_candidates(labels, options)
    if sources and targets and len({*sources, *targets}) > 1:
        return every.index(sources[0]), every.index(targets[-1])
    return None


def _is_label(text: str) -> bool:
    return len(text) < 200 and bool(_LABEL.fullmatch(text) or ("(" in text and languages.identify(text)))


def _names_languages(cells: Sequence[Any], options: ReadOptions) -> bool:
    columns = _side_columns(cells, options)
    return columns is not None and all(languages.of_field(str(cells[column])) for column in columns)


def _above_header(head: Sequence[GridRow], start: int, origin: str, options: ReadOptions) -> Records:
    """Counts the rows of a title that fill both sides' columns. If they may be pairs, the header is in doubt."""
    place, header = head[start]
    columns = _side_columns(header, options)
    if columns is None:
        return
    suspects = []
    for own_place, cells in head[:start]:
        labels = _labels(cells)
        sides = [labels[column] for column in columns if column < len(labels) and labels[column]]
        if len(sides) == 2 and not _side_columns(cells, options):
            yield own_place, LeftOut("it stands above the header")
            if _are_sentences(sides) or not _like_a_note(sides):
                suspects.append(sides)
    # Two languages' names don't translate each other, so such a row is surely a header, and may have a plain title.
    short = len(suspects) == 1 or all(map(_like_a_header, suspects))
    is_a_title = short and _names_languages(header, options) and not any(map(_are_sentences, suspects))
    many = sum(filled(cells) > 1 for _, cells in head[:start]) > 8
    if many or (suspects and not is_a_title):
        raise BadInput(
            f"{origin}, {place}: this looks like a header, but the rows above it may be pairs. If it is the header, "
            f"move it to the top, and remove any title. {_REMEDY}"
        )


def _like_a_note(sides: list[str]) -> bool:
    """Tells whether one cell has a mark that the other lacks, as in `Author:, Ann` and `Exported, 2024-05-01`."""
    marks = (r":$", r"^#", r"\d")
    return any(bool(re.search(mark, sides[0])) != bool(re.search(mark, sides[1])) for mark in marks)


def _are_sentences(sides: list[str]) -> bool:
    return all(side.endswith(SENTENCE_ENDS) for side in sides)


def _like_a_header(labels: list[str]) -> bool:
    """Tells whether the cells are short labels, or longer ones that each name a language, and not sentences."""

    def names_a_language(label: str) -> bool:
        return label[-1:].isalpha() and any(languages.identify(word) for word in re.findall(r"[A-Z][a-z]{4,}", label))

    return all(map(_is_label, labels)) or all(map(names_a_language, labels))


def records_of(
    rows: Iterable[GridRow], origin: str, options: ReadOptions, warnings: list[str], *, separated: bool = True
) -> Records:
    """Yields a record for each row. If a separator made the cells, a row of another width is refused as badly cut."""
    width_warnings = warnings if separated else None
    if options.one_column:
        yield from _every_record(iter(rows), origin, options, width_warnings)
        return
    rows = (row for row in rows if any(cell is not None and str(cell).strip() for cell in row[1]))
    head = list(islice(rows, _SAMPLE))
    if not head:
        return
    start = header_at(head[: 1 if options.columns else HEAD], options)
    if options.columns:
        names = options.columns
        first = _labels(head[0][1])
        if start == 0:
            head = head[1:]
        elif _like_a_header(first) and not any(_like_a_header(_labels(cells)) for _, cells in head[1:5]):
            warnings.append(
                f"the first row, {', '.join(first)}, was read as a pair. If it is a header, drop data.columns."
            )
    elif start is not None:
        yield from _above_header(head, start, origin, options)
        names = _labels(head[start][1])
        head = head[start + 1 :]
    else:
        names = _unnamed(head, origin, options, warnings)
        head = list(dropwhile(lambda row: len(row[1]) < 2, head))  # skips a title
    records = _records(chain(head, rows), names, origin, options, width_warnings)
    yield from records if start is None else _follow_repeated_headers(records, names)


def _follow_repeated_headers(records: Records, names: list[str]) -> Records:
    """Leaves out the headers of files that were concatenated. Each gives the order of the columns below it."""
    names = [name for name in names if name]
    labels = set(names)
    renamed: dict[str, str] = {}
    for place, record in records:
        if str(record.get(names[0])).strip() in labels:
            header = {name: str(record.get(name)).strip() for name in names}
            if set(header.values()) == labels:
                renamed = {name: label for name, label in header.items() if name != label}
                yield place, LeftOut("the row repeats the header")
                continue
        if renamed:
            record = {renamed.get(name, name): cell for name, cell in record.items()}
        yield place, record


def _every_record(rows: Iterator[GridRow], origin: str, options: ReadOptions, warnings: list[str] | None) -> Records:
    """Yields a record for each row, even an empty one, which is an empty output.

    In a text file with several columns, a blank line is not a row.
    """
    head = list(islice(rows, HEAD))
    start = header_at(head, options)
    if start is None:
        first = next((_labels(cells) for _, cells in head if filled(cells)), [])
        raise BadInput(
            f"{origin} has no header that names one of: {', '.join(options.one_column or [])}. "
            f"Its first row is: {', '.join(first)[:100]}. Name the column so, or save the texts as a .txt file."
        )
    names = _labels(head[start][1])
    body = chain(head[start + 1 :], rows)
    if len(names) == 1:
        lines = ((place, cells or [""]) for place, cells in body)
    else:
        lines = ((place, cells) for place, cells in body if warnings is None or len(cells) > 1 or filled(cells))
    yield from _records(lines, names, origin, options, warnings)


def _records(
    rows: Iterable[GridRow], names: list[str], origin: str, options: ReadOptions, warnings: list[str] | None
) -> Records:
    """Yields each row's cells by their columns' names. The rows' widths are checked only if `warnings` is a list."""
    sides = [name for found in fields.both_candidates(names, options) for name in found]
    twice = [name for name in sides if names.count(name) > 1]
    if twice:
        raise BadInput(f"{origin} has two columns called {twice[0]!r}. Rename one.")
    needed = max(map(names.index, sides), default=0) + 1
    width = max(number for number, name in enumerate(names, 1) if name)
    short = False
    for place, cells in rows:
        too_wide = len(cells) > width and filled(cells[width:])
        if warnings is not None and (len(cells) < needed or too_wide):
            raise BadInput(
                f"{origin}, {place}: this row has {len(cells)} fields, and the table has {width} columns. "
                "Put quotes around any text that holds the separator or a line break, or remove the row."
            )
        if warnings is not None and len(cells) < width and not short:
            short = True
            warnings.append(f"{place} has {len(cells)} of the {width} fields. The last ones were taken to be empty.")
        yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _unnamed(head: Sequence[GridRow], origin: str, options: ReadOptions, warnings: list[str]) -> list[str]:
    """Returns names for the columns of a table in which no row names the sides."""
    wide = [_labels(cells) for _, cells in head[:HEAD] if filled(cells) > 1]
    if not wide:
        raise BadInput(f"{origin} has one column. Separate each source from its target by a tab, comma or semicolon.")
    _refuse_unknown_header(wide, origin, options)
    used = sorted({number for row in wide for number, cell in enumerate(row) if cell})
    inherited = options.first_columns if len(options.first_columns or []) == len(used) else None
    if len(used) == 2:
        rows = (_labels(cells) for _, cells in head if len(cells) > used[1])
        texts = [(row[used[0]], row[used[1]]) for row in rows]
        order = _order_of_two(texts, inherited, origin, options, warnings)
    elif inherited:
        order = inherited
    else:
        first_row = " | ".join(filter(None, wide[0]))[:200]
        raise BadInput(
            f"{origin} has {len(used)} columns, and no header that names both sides. Its first row is: {first_row}. "
            f"If that is the header, set data.source and data.target to two of those names. {_REMEDY}"
        )
    names = dict(zip(used, order, strict=True))
    return [names.get(number, "") for number in range(used[-1] + 1)]


def _refuse_unknown_header(rows: list[list[str]], origin: str, options: ReadOptions) -> None:
    """Refuses a table that seems to have a header, although none of its rows names both sides."""
    header = next(filter(_like_a_header, rows[:3]), None)
    if header is None:
        return
    has_usual_name = any(fields.candidates(header, side, None) for side in fields.USUAL)
    names_languages = sum(bool(languages.identify(label)) for label in header) > 1
    if header is rows[0] or has_usual_name or names_languages:
        missing = "".join(
            f" It has no column {name!r}."
            for name in (options.source, options.target)
            if name and not fields.candidates(header, "", name)
        )
        raise BadInput(
            f"{origin}: which columns are the sides?{missing} Set data.source and data.target to two of: "
            f"{', '.join(filter(None, header))}. {_REMEDY}"
        )


def _order_of_two(
    texts: list[detection.TextPair], inherited: list[str] | None, origin: str, options: ReadOptions, warnings: list[str]
) -> list[str]:
    """Returns two columns' names in order. `inherited` has those of the corpus's first part.

    The text's own language decides. A name such as `deu-eng` never does, since many such files have English first.
    """
    sides = [options.source or "source", options.target or "target"]
    if inherited and not all(map(languages.identify, sides)):
        return inherited
    if not all(side in fields.USUAL or languages.identify(side) for side in sides):
        raise BadInput(f"{origin} has 2 columns, and no header that names both sides. {_REMEDY}")
    named = _languages_in_name(origin, sides)
    if options.one_of_several and not (named or inherited):
        raise BadInput(f"{origin} doesn't say which column is in which language. {_REMEDY}")
    asked = {languages.identify(side) for side in sides}
    unasked = [code for code in named if languages.identify(code) not in asked]
    sides = [unasked[0] if unasked and side in fields.USUAL else side for side in sides]
    source, target = map(languages.identify, sides)
    order = detection.order_of(texts, source, target)
    if order == "as asked":
        return sides
    if order == "swapped":
        warnings.append(f"there is no header. By their text, the columns were read as {sides[1]}, {sides[0]}.")
        return sides[::-1]
    if inherited:
        return inherited
    name_disagrees = named and languages.identify(named[0]) != source
    if name_disagrees or detection.leans_swapped(texts, source, target):
        raise BadInput(
            f"{origin} has no header, and its text doesn't show which column is in which language. Name its columns "
            f"in order: data.columns: [{sides[0]}, {sides[1]}], or [{sides[1]}, {sides[0]}]."
        )
    warnings.append(f"there is no header, so the columns were read as {', '.join(sides)}. data.columns can say.")
    return sides


def _languages_in_name(origin: str, sides: list[str]) -> list[str]:
    """Returns the two codes in a name such as `news.de-en.tsv`, which must include the languages asked for."""
    asked = [side for side in sides if side not in fields.USUAL]
    found = languages.directions_in("/".join(origin.split("/")[-2:]))
    if not (asked and found):
        return []
    codes = [found[-1][2], found[-1][3]]
    if not all(any(languages.matches(side, code) for code in codes) for side in asked):
        raise BadInput(f"{origin} is named for {found[-1][1]}, and the spec says {' and '.join(asked)}. {_REMEDY}")
    return codes
