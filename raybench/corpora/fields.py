"""From records to pairs: which field is which side, and what a value means as text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from raybench.corpora import languages, limits, splits
from raybench.corpora.parts import Marked, Wanted
from raybench.corpora.store import Facts, Pair, Split
from raybench.errors import BadInput, unknown

Record = dict[str, Any]
Records = Iterable[tuple[str, Record]]  # each with its place in the file, such as "line 7"

SUMMARIES = ("summary", "summaries", "highlights", "abstract", "tldr")
USUAL = {
    "source": (
        *("source", "src", "input", "inputs", "original", "source_text", "src_text", "input_text", "source_sentence"),
        *("document", "article", "dialogue", "dialog", "conversation", "text", "content", "body"),
    ),
    "target": (
        *("target", "tgt", "trg", "output", "outputs", "targets", "translation", "reference", "references"),
        *("target_text", "tgt_text", "output_text", "target_sentence", *SUMMARIES),
    ),
}
_LISTS_OF_SENTENCES = ("highlights", "abstract", "abstract_text")
_SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_LANGUAGE_COLUMNS = {
    "source": ("source_lang", "source_language", "src_lang"),
    "target": ("target_lang", "target_language", "tgt_lang", "trg_lang"),
}

_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")  # as of an emoji that was cut off. No encoding can write it


def plain(field: str) -> str:
    """`Source Text` and `data.source-text` are both `source_text`."""
    return re.sub(r"[\s_-]+", "_", field.rpartition(".")[2].strip().casefold())


def candidates(fields: Sequence[str], side: str, wanted: str | None) -> list[str]:
    """The fields that the name fits best, or those with a usual name."""
    if wanted is None:
        return [field for field in fields if plain(field) in USUAL[side]]
    language = languages.identify(wanted)
    # `id` may be Indonesian, and `translation.id` certainly is. The other side settles which.
    nested = [field for field in fields if language and field.endswith(f".{wanted}")]
    fits = (
        [field for field in fields if field == wanted] + nested,
        [field for field in fields if field.strip().casefold() == wanted.casefold()],
        [field for field in fields if plain(field) == plain(wanted) and "." not in wanted],
        [field for field in fields if language and languages.matches(field.rpartition(".")[2], wanted)],
        [field for field in fields if language and languages.matches(languages.word_in(field) or "", wanted)],
    )
    return next(filter(None, fits), [])


def both_candidates(fields: Sequence[str], wanted: Wanted) -> tuple[list[str], list[str]]:
    sources, targets = candidates(fields, "source", wanted.source), candidates(fields, "target", wanted.target)
    if not (sources or targets or wanted.one_of_several) and only_languages(wanted):
        # The spec gave languages, for columns such as `source` and `target`.
        return candidates(fields, "source", None), candidates(fields, "target", None)
    in_languages = [field for field in fields if languages.of_field(field) and plain(field) not in ("id", "no")]
    if wanted.target is None and set(sources) & set(in_languages):
        targets = targets + [field for field in in_languages if field not in sources + targets]
    if wanted.source is None and set(targets) & set(in_languages):
        sources = sources + [field for field in in_languages if field not in sources + targets]
    return _beside(sources, targets), _beside(targets, sources)


def _beside(found: list[str], others: list[str]) -> list[str]:
    """Those that are nested as the other side is."""
    parents = {other.rpartition(".")[0] for other in others}
    return [field for field in found if field.rpartition(".")[0] in parents] or found


def only_languages(wanted: Wanted) -> bool:
    return all(name is None or languages.identify(name) for name in (wanted.source, wanted.target))


def _one(found: list[str], fields: Sequence[str], key: str, wanted: str | None, origin: str) -> str:
    if len(found) == 1:
        return found[0]
    if wanted and not found:
        raise BadInput(f"{origin}: data.{key} is an {unknown('field', wanted, fields)}")
    raise BadInput(f"{origin}: which field is the {key}? Set data.{key} to one of: {', '.join(found or fields)}.")


def flatten(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def pairs_of(records: Records, origin: str, wanted: Wanted, facts: Facts) -> Marked:
    records = iter(records)
    if not (head := list(islice(records, 1000))):
        raise BadInput(f"{origin} holds no records.")
    fields = list({field: None for _, record in head for field in record})
    facts["fields"] = fields[:20]
    sources, targets = both_candidates(fields, wanted)
    source = facts["source"] = _one(sources, fields, "source", wanted.source, origin)
    target = facts["target"] = _one(targets, fields, "target", wanted.target, origin)
    if source == target:
        raise BadInput(f"{origin}: source and target are both {source!r}. Name two different sides.")
    others = [
        _one(candidates(fields, "", name), fields, "references", name, origin) for name in wanted.references or []
    ]
    marks = next((field for field in fields if _gives_splits(field, head)), None)
    tags = [
        (field, language)
        for field in fields
        for side, name in (("source", wanted.source), ("target", wanted.target))
        if plain(field) in _LANGUAGE_COLUMNS[side] and (language := languages.identify(name or ""))
    ]
    for field in (source, target):
        if len(head) >= 10 and all(re.fullmatch(r"[\d.,\s-]+", str(record.get(field))) for _, record in head):
            facts["warnings"].append(
                f"{field!r} holds only numbers. If it is no side, set data.source and data.target."
            )
    joined = wanted.target_lists == "sentences" or (not wanted.target_lists and plain(target) in _LISTS_OF_SENTENCES)
    in_doubt = not (wanted.target_lists or joined or plain(target) in ("references", "targets", "summaries"))

    def texts(place: str, record: Record, field: str) -> list[str]:
        if field not in record:  # as in files that were joined, and differ in letter case
            field = next((key for key in record if key.casefold() == field.casefold()), field)
        values = value if isinstance(value := record.get(field), list) else [value]
        for value in values:
            if isinstance(value, bool) or not isinstance(value, str | int | None):
                raise BadInput(f"{origin}, {place}: {field!r} holds {str(value)[:60]}, which is no text. Make it text.")
            if isinstance(value, str) and len(value) > limits.LINE:
                raise BadInput(f"{origin}, {place}: {field!r} has over {limits.LINE:,} characters. Split it up.")
        return [_HALF_A_CHARACTER.sub("\ufffd", str(value)).strip() for value in values if value is not None] or [""]

    for place, record in chain(head, records):
        for field, language in tags:
            if languages.identify(str(record.get(field))) not in (None, language):
                raise BadInput(
                    f"{origin}, {place}: {field} is {record[field]!r}, and the spec says {language.code}. "
                    "Correct the spec, or give each direction a file of its own."
                )
        references = texts(place, record, target)
        if in_doubt and len(references) > 1:
            in_doubt = False
            facts["warnings"].append(
                f"each list in {target!r} was read as several references, of which the first is trained on. "
                "If those are the sentences of one text, set data.target_lists: sentences."
            )
        references = [" ".join(references)] if joined else references
        references += [text for field in others for text in texts(place, record, field)]
        mark = _mark(record.get(marks)) if marks else None
        if marks and not mark and any(references):
            raise BadInput(f"{origin}, {place}: {marks} is {record.get(marks)!r}. Use train, validation or test.")
        yield Pair(" ".join(texts(place, record, source)), references[0], tuple(references[1:])), mark


def _gives_splits(field: str, head: list[tuple[str, Record]]) -> bool:
    return plain(field).rpartition("_")[2] in _SPLIT_COLUMNS and any(_mark(record.get(field)) for _, record in head)


def _mark(value: Any) -> Split | None:
    named = splits.named_in(value) if isinstance(value, str) else []
    return named[0] if len(named) == 1 else None
