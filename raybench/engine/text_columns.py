"""Reads the files of `score` and `generate`: lines of text, or one field of a table, with the empty ones in place."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from raybench.corpora import fields, files, languages, pairing
from raybench.corpora.formats import catalogs, chats, delimited, json_records, sheets, unsupported
from raybench.corpora.parts import ReadOptions
from raybench.corpora.records import LeftOut, Record, Records, are_words, joined, texts_of
from raybench.corpora.store import with_system_message
from raybench.corpora.text import TextFile, suffix_of
from raybench.errors import BadInput, unknown
from raybench.spec.data import Data

TABLES = (*files.FORMATS, *files.WORKBOOKS)
_MARKUP = (".sgm", ".sgml", ".xml", ".tmx", *catalogs.SUFFIXES)

HEAD_LINES = 5  # within which inputs that have no suffix must show that they are records
_JSON_START = re.compile(r'\s*[\[{][\s\[{]*("|$)')
_NAME = re.compile(r"\w([\w .-]{0,30}\w)?")

_IDS = ("id", "idx", "index", "doc_id", "segment_id")
_OUTPUTS = (
    *("prediction", "predictions", "predict", "pred", "hypothesis", "hypotheses", "hyp", "candidate", "mt"),
    *("generated", "generated_text", "generation", "model_output", "system_output", "translation_text", "summary_text"),
)
_SEVERAL_REFERENCES = ("references", "refs")
_REFERENCES = (*_SEVERAL_REFERENCES, "reference", "ref", "gold", "target", "targets", "tgt", "trg", "target_text")
_EITHER = ("translation", "assistant", "completion", "response", *fields.SUMMARIES)


class Role(NamedTuple):
    """What a file holds for a command: the outputs, references or sources of a score, or the inputs of a model."""

    noun: str
    option: str  # the option that names its field
    usual: tuple[tuple[str, ...], ...]  # the usual names of its field, in groups from the surest to the least sure


OUTPUTS = Role("outputs", "--hyp-field", (_OUTPUTS, ("output", "outputs"), _EITHER))
REFERENCES = Role("references", "--ref-field", (_REFERENCES, (*_EITHER, "output", "outputs", "label")))
SOURCES = Role("sources", "--src-field", (("source", "src"), (*fields.USUAL["source"], "user", "prompt")))
INPUTS = Role("sources", "--field", (fields.USUAL["source"], ("user", "prompt")))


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
    groups: list[tuple[str, ...]]
    if field:
        groups = [(field,)]
        names = [field]
    else:
        groups = [*role.usual, (language,)] if language else [*role.usual]
        names = [*chain(*groups), "text"]
    options = ReadOptions(
        target=None if role in (SOURCES, INPUTS) else language, encoding=data.encoding, one_column=names
    )
    suffix = suffix_of(path)
    if suffix in TABLES:
        records = _records(path, suffix, options, warnings)
    else:
        _refuse_markup(path, role)
        lines = list(TextFile(path, options, warnings))
        if _are_json_records(lines, names) or (role is INPUTS and _are_json(lines)):
            records = json_records.records(path, options, [])
        elif field or _start_with_a_header(lines, names) or (role is INPUTS and _have_a_header(lines, language)):
            records = delimited.records(path, options, [])
        else:
            return Column(path, [[line.strip()] for line in lines])

    every_row = list(_one_each(records, path, options) if role is INPUTS else pairing.unnested(records, options))
    rows = [(place, record) for place, record in every_row if not isinstance(record, LeftOut)]
    if not rows:
        raise BadInput(f"{path} holds no records. Give one for each example.")
    left_out = Counter(record.reason for _, record in every_row if isinstance(record, LeftOut))
    warnings += [f"{path}: examples left out because {reason}: {count:,}." for reason, count in left_out.items()]
    present = list({name: None for _, record in rows for name in record})
    chosen = _choose(present, groups, path, role, field)
    return Column(path, _texts(rows, chosen, path, role, data), chosen, _ids(rows, present))


def _one_each(records: Records, path: Path, options: ReadOptions) -> Records:
    """Yields the one example of each record, such as a chat's question, so that outputs and records stay in step."""
    for place, record in records:
        inner = [one for _, one in pairing.unnested([(place, record)], options)]
        examples = [one for one in inner if not isinstance(one, LeftOut)]
        if not examples:
            reason = next(one.reason for one in inner if isinstance(one, LeftOut))
            raise BadInput(f"{path}, {place}: this record has no source, because {reason}. Remove it.")
        if len(examples) > 1:
            raise BadInput(
                f"{path}, {place}: this record has a list of {len(examples)} texts, and gets one output. "
                "Join them into one text, or give each a record of its own."
            )
        yield place, examples[0]


def _refuse_markup(path: Path, role: Role) -> None:
    """Refuses a file whose tags, keys or time codes would be taken for words."""
    suffix = suffix_of(path)
    verb = "read" if role is INPUTS else "scored"
    if suffix in _MARKUP:
        raise BadInput(
            f"{path} is a {suffix} file, whose markup would be {verb} as words. Save one text on each line. "
            f"`raybench data PATH --dump` writes a corpus as JSON Lines, which can be {verb}."
        )
    refusal = unsupported.refusal(path, ReadOptions())
    if refusal and not languages.identify(suffix[1:]):  # test.arb is Arabic
        raise refusal


def _records(path: Path, suffix: str, options: ReadOptions, warnings: list[str]) -> Records:
    if suffix not in files.WORKBOOKS:
        return files.FORMATS[suffix](path, options, warnings)
    titles = sheets.with_pairs(path, options)
    if len(titles) > 1:
        raise BadInput(
            f"{path} has several sheets with such texts: {', '.join(titles)}. Save one as a file of its own."
        )
    return sheets.records(titles[0], path, options, warnings)


def _are_json_records(lines: list[str], names: list[str]) -> bool:
    """Tells JSON Lines under another suffix from outputs that are JSON themselves, by the names of the fields."""
    try:
        parsed = [json.loads(line) for line in lines if line.strip()]
    except (ValueError, RecursionError):
        return False
    return bool(parsed) and all(isinstance(one, dict) and bool(_fitting(list(one), names)) for one in parsed)


def may_be_records(head: list[str], language: str | None) -> bool:
    """Tells whether inputs that start with these HEAD_LINES may be more than lines of plain text."""
    first = next((line for line in head if line.strip()), "")
    return bool(_JSON_START.match(first)) or _have_a_header(head, language)


def _are_json(lines: list[str]) -> bool:
    """Tells whether the lines are meant as JSON, valid or not, and don't just begin with a bracket and a quote mark."""
    first = next((line.strip() for line in lines if line.strip()), "")
    if not _JSON_START.match(first):
        return False
    with suppress(ValueError, RecursionError):
        json.loads("\n".join(lines), strict=False)
        return True
    return first.endswith(("{", "[", "}", ","))


def _have_a_header(lines: list[str], language: str | None) -> bool:
    """Tells whether one of the first lines is like `id,dialogue,summary`: bare names, with a source's among them."""
    sources = [*chain(*INPUTS.usual), *filter(None, [language])]
    for number, line in enumerate(lines[:HEAD_LINES]):
        cells = re.split(r"[,;\t]", line.strip())
        labels = list(filter(None, (cell.strip(' "') for cell in cells)))
        if len(labels) > 1 and all(map(_NAME.fullmatch, labels)) and _fitting(labels, sources):
            # Prose, such as "Text, please", has a space after its comma, and one usual name at most.
            is_tight = not any(cell.startswith(" ") for cell in cells)
            has_two_usual = len(_fitting(labels, [*sources, *_IDS, *fields.USUAL["target"]])) > 1
            return is_tight or has_two_usual if number == 0 else is_tight and has_two_usual
    return False


def _start_with_a_header(lines: list[str], names: list[str]) -> bool:
    """Tells whether the first line is, between tabs, nothing but the usual names of fields."""
    known = {*_IDS, *names, *(name for role in (OUTPUTS, REFERENCES, SOURCES) for name in chain(*role.usual))}
    labels = [fields.plain(label) for label in lines[0].split("\t")] if lines else []
    return len(labels) > 1 and known.issuperset(labels)


def _fitting(present: list[str], names: list[str] | tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(field for name in names for field in fields.candidates(present, "", name)))


def _choose(present: list[str], groups: list[tuple[str, ...]], path: Path, role: Role, stated: str | None) -> str:
    """Returns the field that holds the texts: the only one that fits the first group of names that any fits."""
    found = next(filter(None, (_fitting(present, group) for group in groups)), [])
    if stated and not found:
        raise BadInput(f"{path}: {role.option} is an {unknown('field', stated, present)}")
    if not found:
        # No name is a usual one. A field that is all that is left beside the ids and the sources will do.
        texts = [field for field in present if fields.plain(field) not in _IDS]
        sources = [] if role in (SOURCES, INPUTS) else _fitting(texts, SOURCES.usual[0])
        found = [field for field in texts if field not in sources]
    if len(found) != 1:
        choices = ", ".join(found or present)
        raise BadInput(f"{path}: which field holds the {role.noun}? Give {role.option} with one of: {choices}.")
    return found[0]


def _texts(rows: list[tuple[str, Record]], field: str, path: Path, role: Role, data: Data) -> list[list[str]]:
    """Returns each record's texts in a field. A list is either joined into one text, or is several references."""
    cells = [record.get(field) for _, record in rows]
    name = fields.plain(field)
    if role in (SOURCES, INPUTS):
        one_text = True
    elif role is REFERENCES and name in _SEVERAL_REFERENCES:
        one_text = False
    elif data.target_lists:
        one_text = data.target_lists != "references"
    else:
        one_text = name in fields.LISTS_OF_SENTENCES or are_words(cells)

    column = []
    for (place, _), cell in zip(rows, cells, strict=True):
        what = f"{path}, {place}: {field!r}"
        texts = texts_of(cell, what)
        if one_text:
            texts = [joined(texts, what)]
        if len(texts) > 1 and role is OUTPUTS:
            raise BadInput(
                f"{what} holds {len(texts)} texts, and an example has one output. Keep one, or if they are its "
                "sentences, add --set data.target_lists=sentences."
            )
        system = cell.system if isinstance(cell, chats.Question) else ""
        column.append([with_system_message(text.strip(), system) for text in texts])
    return column


def _ids(rows: list[tuple[str, Record]], present: list[str]) -> list[str] | None:
    """Returns the records' ids, if a field such as `id` has a different value for each."""
    for field in present:
        if fields.plain(field) in _IDS:
            ids = [str(record.get(field)) for _, record in rows]
            if len(set(ids)) == len(ids):
                return ids
    return None


def texts_in(values: Iterable[Any], name: str) -> list[str]:
    """Returns the texts that a Python caller gave as the argument `name`, and refuses anything else."""
    texts = listed(values, name)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise BadInput(f'{name}[{index}] is {reprlib.repr(text)}, which is not text. For an empty one, give "".')
    return texts


def listed(values: Iterable[Any], name: str) -> list[Any]:
    """Refuses what would silently be read by its characters, keys or columns, or in no order."""
    if isinstance(values, str):
        raise BadInput(f"{name} is one string. Give a list, as in [text], or a pathlib.Path for a file.")
    if isinstance(values, Mapping | Set) or hasattr(values, "columns") or not isinstance(values, Iterable):
        raise BadInput(f"{name} is a {type(values).__name__}. Give a list of texts, or one column of a table.")
    return list(values)


def in_order_of(column: Column, first: Column) -> Column:
    """Puts a table's records into the order of another's, if the two have the same ids."""
    if not (column.ids and first.ids):
        return column
    shared = set(column.ids) & set(first.ids)
    if len(shared) < max(len(column.ids), len(first.ids)):
        # Ids that count from 0 and from 1 differ too, and then position is the right match.
        if [one for one in column.ids if one in shared] != [one for one in first.ids if one in shared]:
            raise BadInput(
                f"{column.path} and {first.path} share only {len(shared):,} of their ids, and those are in another "
                "order. Give both the same ids, or remove the ids to match the records by position."
            )
        return column
    by_id = dict(zip(column.ids, column.texts, strict=True))
    return column._replace(texts=[by_id[one] for one in first.ids], ids=first.ids)
