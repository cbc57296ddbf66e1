"""One field of every record of a file, in order and with the empty ones: outputs or references to be scored."""

from collections.abc import Sequence
from pathlib import Path

from raybench.corpora import fields, files, values
from raybench.corpora.formats import sheets
from raybench.corpora.parts import Wanted
from raybench.corpora.records import LeftOut, Record
from raybench.corpora.text import plain_name
from raybench.errors import BadInput

_WORKBOOKS = (".xlsx", ".xlsm")
_OF_CHATS = {"source": ("user", "prompt"), "target": ("assistant", "completion")}


def is_table(path: Path) -> bool:
    return _suffix(path) in (*files.FORMATS, *_WORKBOOKS)


def read_column(
    path: Path, names: Sequence[str], *, remedy: str, encoding: str | None = None, warnings: list[str]
) -> list[list[str]]:
    """Returns each record's texts in the first of the named fields or languages that the file has.

    A record has several texts where it holds a list of references, and `[""]` where it has none.
    `remedy` ends the message if no field fits.
    """
    names = [*names, *(alias for name in names for alias in _OF_CHATS.get(name, ()))]
    wanted = Wanted(encoding=encoding, one_column=names)
    if _suffix(path) in _WORKBOOKS:
        titles = sheets.with_pairs(path, wanted)
        if len(titles) > 1:
            raise BadInput(f"{path} has several sheets to score: {', '.join(titles)}. Save one as a file of its own.")
        found = sheets.records(titles[0], path, wanted, warnings)
    else:
        found = files.FORMATS[_suffix(path)](path, wanted, warnings)
    records = [(place, record) for place, record in fields.unnested(found, wanted) if not isinstance(record, LeftOut)]
    if not records:
        return []
    field = _choose([record for _, record in records], names, path, remedy)
    cells = [record.get(field) for _, record in records]
    one_text = fields.plain(field) in fields.LISTS_OF_SENTENCES or values.are_words(cells)
    column = []
    for (place, _), cell in zip(records, cells, strict=True):
        what = f"{path}, {place}: {field!r}"
        texts = values.texts_of(cell, what)
        column.append([text.strip() for text in ([values.joined(texts, what)] if one_text else texts)])
    return column


def _choose(records: list[Record], names: Sequence[str], path: Path, remedy: str) -> str:
    present = list({field: None for record in records for field in record})
    fitting = next(filter(None, (fields.candidates(present, "", name) for name in names)), present)
    if len(fitting) != 1:
        raise BadInput(f"{path}: which field holds the texts? It has: {', '.join(fitting) or 'none'}. {remedy}")
    return fitting[0]


def _suffix(path: Path) -> str:
    return Path(plain_name(path)).suffix.lower()
