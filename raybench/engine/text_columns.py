"""Reads the files of `score` and `generate`: lines of text, or one field of a table, with the empty ones in place."""

import json
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from raybench.corpora import fields, files, languages, pairing
from raybench.corpora.formats import catalogs, chats, delimited, json_records, sheets, unsupported
from raybench.corpora.parts import ReadOptions
from raybench.corpora.records import LeftOut, Record, Records, are_words, joined, texts_of
from raybench.corpora.store import with_system_message
from raybench.corpora.text import TextFile, suffix_of
from raybench.engine import table_signs
from raybench.engine.table_signs import IDS, QUESTIONS, fitting
from raybench.errors import BadInput, unknown
from raybench.spec.data import Data

TABLES = (*files.FORMATS, *files.WORKBOOKS)
_MARKUP = (".sgm", ".sgml", ".xml", ".tmx", *catalogs.SUFFIXES)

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
SOURCES = Role("sources", "--src-field", (("source", "src"), (*fields.USUAL["source"], *QUESTIONS)))
INPUTS = Role("sources", "--field", (fields.USUAL["source"], QUESTIONS))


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
        if role is INPUTS and language and language not in fields.ALSO_WORDS:
            groups[0] += (language,)  # beside a field `en`, `source` may only say where the text came from
        names = [*chain(*groups), "text"]
    options = ReadOptions(
        target=None if role in (SOURCES, INPUTS) else language, encoding=data.encoding, one_column=names
    )
    of_delimited = options._replace(one_column=[*names, *IDS]) if role is INPUTS else options  # ids show a header too
    suffix = suffix_of(path)
    if suffix in TABLES:
        records = _records(path, suffix, of_delimited if suffix in (".csv", ".tsv") else options, warnings)
    else:
        _refuse_markup(path, role)
        lines = list(TextFile(path, options, warnings))
        if role is INPUTS and table_signs.are_one_quoted_column(lines, language):
            raise BadInput(f"{path} looks like a table of one column. Give it as a file whose name ends in .csv.")
        has_header = _start_with_a_header(lines, names) or (
            role is INPUTS and table_signs.have_a_header(lines, language)
        )
        if _are_json_records(lines, names) or (role is INPUTS and table_signs.are_json(lines)):
            records = json_records.records(path, options, [])
        elif field or has_header:
            records = delimited.records(path, of_delimited, [])
        else:
            return Column(path, [[line.strip()] for line in lines])

    every_row = []
    for place, record in records:
        examples = _examples_in(record, role, field, options)
        if role is INPUTS:
            examples = [_only_one(examples, f"{path}, {place}")]
        every_row += [(place, example) for example in examples]
    rows = [(place, record) for place, record in every_row if not isinstance(record, LeftOut)]
    if not rows:
        raise BadInput(f"{path} holds no records. Give one for each example.")
    left_out = Counter(record.reason for _, record in every_row if isinstance(record, LeftOut))
    warnings += [f"{path}: examples left out because {reason}: {count:,}." for reason, count in left_out.items()]
    present = list({name: None for _, record in rows for name in record})
    chosen = _choose(present, groups, path, role, field)
    return Column(path, _texts(rows, chosen, path, role, data), chosen, _ids(rows, present))


def _examples_in(record: Record, role: Role, field: str | None, options: ReadOptions) -> list[Record]:
    """Returns a record's examples. A chat's sources are its questions, and not the `content` of all its messages."""
    is_chat = any(map(chats.is_chat, record.values()))
    names_own_field = bool(field and isinstance(record.get(field), str))
    if role not in (SOURCES, INPUTS) or not is_chat or names_own_field:
        return [one for _, one in pairing.unnested([("", record)], options)]
    # As in training, a field such as `source` beside a chat says where that came from.
    notes = [name for name in fields.candidates(list(record), "source", None) if not chats.is_chat(record[name])]
    return list(chats.exchanges({name: value for name, value in record.items() if name not in notes}))


def _only_one(found: list[Record], where: str) -> Record:
    """Refuses a record that hasn't exactly one example, so that outputs and records stay in step."""
    examples = [one for one in found if not isinstance(one, LeftOut)]
    if not examples:
        reason = next(one.reason for one in found if isinstance(one, LeftOut))
        raise BadInput(f"{where}: this record has no source, because {reason}. Remove it.")
    if len(examples) > 1:
        raise BadInput(
            f"{where}: this record has a list of {len(examples)} texts, and gets one output. "
            "Join them into one text, or give each a record of its own."
        )
    return examples[0]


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
    return bool(parsed) and all(isinstance(one, dict) and bool(fitting(list(one), names)) for one in parsed)


def _start_with_a_header(lines: list[str], names: list[str]) -> bool:
    """Tells whether the first line is, between tabs, nothing but the usual names of fields."""
    known = {*IDS, *names, *(name for role in (OUTPUTS, REFERENCES, SOURCES) for name in chain(*role.usual))}
    labels = [fields.plain(label) for label in lines[0].split("\t")] if lines else []
    return len(labels) > 1 and known.issuperset(labels)


def _choose(present: list[str], groups: list[tuple[str, ...]], path: Path, role: Role, stated: str | None) -> str:
    """Returns the field that holds the texts: the only one that fits the first group of names that any fits."""
    found = next(filter(None, (fitting(present, group) for group in groups)), [])
    if stated and not found:
        raise BadInput(f"{path}: {role.option} is an {unknown('field', stated, present)}")
    if not found:
        # No name is a usual one. A field that is all that is left beside the ids and the sources will do.
        texts = [field for field in present if fields.plain(field) not in IDS]
        sources = [] if role in (SOURCES, INPUTS) else fitting(texts, SOURCES.usual[0])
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
        if fields.plain(field) in IDS:
            ids = [str(record.get(field)) for _, record in rows]
            if len(set(ids)) == len(ids):
                return ids
    return None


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
