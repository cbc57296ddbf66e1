"""Reads the files of `raybench score`: lines of plain text, or one field of a table, with the empty ones in place."""

import json
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from raybench.corpora import fields, files, values
from raybench.corpora.formats import delimited, json_records, sheets
from raybench.corpora.parts import Wanted
from raybench.corpora.records import LeftOut, Record, Records
from raybench.corpora.text import TextFile, plain_name
from raybench.errors import BadInput, unknown
from raybench.spec.data import Data

WORKBOOKS = (".xlsx", ".xlsm")
TABLES = (*files.FORMATS, *WORKBOOKS)

_IDS = ("id", "idx", "index", "doc_id", "segment_id")
_OUTPUTS = (
    *("prediction", "predictions", "predict", "pred", "hypothesis", "hypotheses", "hyp", "candidate", "mt"),
    *("generated", "generated_text", "generation", "model_output", "system_output", "translation_text", "summary_text"),
)
_SEVERAL_REFERENCES = ("references", "refs")
_REFERENCES = (*_SEVERAL_REFERENCES, "reference", "ref", "gold", "target", "targets", "tgt", "trg", "target_text")
_EITHER = ("translation", "assistant", "completion", "response", *fields.SUMMARIES)


class Role(NamedTuple):
    """What a file is read as."""

    noun: str
    option: str  # that names its field
    usual: tuple[tuple[str, ...], ...]  # the usual names of its field, in groups from the surest to the least sure


OUTPUTS = Role("outputs", "--hyp-field", (_OUTPUTS, ("output", "outputs"), _EITHER))
REFERENCES = Role("references", "--ref-field", (_REFERENCES, (*_EITHER, "output", "outputs", "label")))
SOURCES = Role("sources", "--src-field", (("source", "src"), (*fields.USUAL["source"], "user", "prompt")))


class Column(NamedTuple):
    """The texts of one file, with a list for each example, since an example may have several references."""

    path: Path
    texts: list[list[str]]
    field: str | None = None  # None for plain text
    ids: list[str] | None = None  # where a table has a different one for each record

    def describe(self) -> str:
        return f"{self.path} has {len(self.texts):,} {'records' if self.field else 'lines'}"


def read(path: Path, role: Role, field: str | None, language: str | None, data: Data, warnings: list[str]) -> Column:
    """Reads a file. `field` is the user's choice. Without one, a usual name decides, or else the texts' `language`."""
    groups: list[tuple[str, ...]] = [(field,)] if field else [*role.usual, *([(language,)] if language else [])]
    names = [*chain(*groups), *([] if field else ["text"])]
    wanted = Wanted(target=None if role is SOURCES else language, encoding=data.encoding, one_column=names)
    suffix = Path(plain_name(path)).suffix.lower()
    if suffix in TABLES:
        records = _records(path, suffix, wanted, warnings)
    else:
        lines = list(TextFile(path, wanted, warnings))
        if _are_json_records(lines, names):
            records = json_records.records(path, wanted, [])
        elif field or _start_with_a_header(lines, names):
            records = delimited.records(path, wanted, [])
        else:
            return Column(path, [[line.strip()] for line in lines])

    rows = [(place, record) for place, record in fields.unnested(records, wanted) if not isinstance(record, LeftOut)]
    if not rows:
        raise BadInput(f"{path} holds no records. Give one for each example.")
    present = list({name: None for _, record in rows for name in record})
    chosen = _choose(present, groups, path, role, field)
    return Column(path, _texts(rows, chosen, path, role, data), chosen, _ids(rows, present))


def _records(path: Path, suffix: str, wanted: Wanted, warnings: list[str]) -> Records:
    if suffix not in WORKBOOKS:
        return files.FORMATS[suffix](path, wanted, warnings)
    titles = sheets.with_pairs(path, wanted)
    if len(titles) > 1:
        raise BadInput(f"{path} has several sheets to score: {', '.join(titles)}. Save one as a file of its own.")
    return sheets.records(titles[0], path, wanted, warnings)


def _are_json_records(lines: list[str], names: list[str]) -> bool:
    """Tells JSON Lines under another suffix from outputs that are JSON themselves, by the names of the fields."""
    try:
        parsed = [json.loads(line) for line in lines if line.strip()]
    except (ValueError, RecursionError):
        return False
    return bool(parsed) and all(isinstance(one, dict) and bool(_fitting(list(one), names)) for one in parsed)


def _start_with_a_header(lines: list[str], names: list[str]) -> bool:
    """Tells whether the first line is, between tabs, nothing but the usual names of fields."""
    known = {*_IDS, *names, *(name for role in (OUTPUTS, REFERENCES, SOURCES) for name in chain(*role.usual))}
    labels = [fields.plain(label) for label in lines[0].split("\t")] if lines else []
    return len(labels) > 1 and known.issuperset(labels)


def _fitting(present: list[str], names: list[str] | tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(field for name in names for field in fields.candidates(present, "", name)))


def _choose(present: list[str], groups: list[tuple[str, ...]], path: Path, role: Role, stated: str | None) -> str:
    found = next(filter(None, (_fitting(present, group) for group in groups)), [])
    if stated and not found:
        raise BadInput(f"{path}: {role.option} is an {unknown('field', stated, present)}")
    if not found:
        # No name is a usual one. A field that is all that is left beside the ids and the sources will do.
        texts = [field for field in present if fields.plain(field) not in _IDS]
        sources = [] if role is SOURCES else _fitting(texts, SOURCES.usual[0])
        found = [field for field in texts if field not in sources]
    if len(found) != 1:
        choices = ", ".join(found or present)
        raise BadInput(f"{path}: which field holds the {role.noun}? Give {role.option} with one of: {choices}.")
    return found[0]


def _texts(rows: list[tuple[str, Record]], field: str, path: Path, role: Role, data: Data) -> list[list[str]]:
    cells = [record.get(field) for _, record in rows]
    name = fields.plain(field)
    if role is SOURCES:
        one_text = True
    elif role is REFERENCES and name in _SEVERAL_REFERENCES:
        one_text = False
    elif data.target_lists:
        one_text = data.target_lists != "references"
    else:
        one_text = name in fields.LISTS_OF_SENTENCES or values.are_words(cells)

    column = []
    for (place, _), cell in zip(rows, cells, strict=True):
        what = f"{path}, {place}: {field!r}"
        texts = values.texts_of(cell, what)
        if one_text:
            texts = [values.joined(texts, what)]
        if len(texts) > 1 and role is OUTPUTS:
            raise BadInput(
                f"{what} holds {len(texts)} texts, and an example has one output. Keep one, or if they are its "
                "sentences, add --set data.target_lists=sentences."
            )
        column.append([text.strip() for text in texts])
    return column


def _ids(rows: list[tuple[str, Record]], present: list[str]) -> list[str] | None:
    for field in present:
        ids = [str(record.get(field)) for _, record in rows] if fields.plain(field) in _IDS else []
        if ids and len(set(ids)) == len(ids):
            return ids
    return None


def in_order_of(column: Column, first: Column) -> Column:
    """Puts a table's records into the order of another's, if the two have the same ids."""
    if not (column.ids and first.ids) or set(column.ids) != set(first.ids):
        return column
    by_id = dict(zip(column.ids, column.texts, strict=True))
    return column._replace(texts=[by_id[one] for one in first.ids], ids=first.ids)
