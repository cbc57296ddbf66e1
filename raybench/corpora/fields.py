"""From records to pairs: which field is which side."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from raybench.corpora import languages, splits, values
from raybench.corpora.formats import chats
from raybench.corpora.parts import Marked, Wanted
from raybench.corpora.records import LeftOut, Record, flatten, is_list_of_records
from raybench.corpora.records import Records as Records
from raybench.corpora.store import Facts, Pair, Split
from raybench.errors import BadInput, unknown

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
# These name the sides only together, and only where the usual names don't give both.
_OF_CHATS = (("user", "assistant"), ("prompt", "completion"), ("prompt", "response"))
LISTS_OF_SENTENCES = ("highlights", "abstract", "abstract_text")
_ALSO_WORDS = ("id", "no")  # Indonesian and Norwegian, or a row's number
_SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_LANGUAGE_COLUMNS = {
    "source": ("source_lang", "source_language", "src_lang"),
    "target": ("target_lang", "target_language", "tgt_lang", "trg_lang"),
}


def plain(field: str) -> str:
    """`Source Text` and `data.source-text` are both `source_text`."""
    return re.sub(r"[\s_-]+", "_", field.rpartition(".")[2].strip().casefold())


def candidates(fields: Sequence[str], side: str, wanted: str | None) -> list[str]:
    """The fields that the name fits best, or those with a usual name."""
    if wanted is None:
        return [field for field in fields if plain(field) in USUAL[side]]
    language = languages.identify(wanted)
    if language and language.code in (*_ALSO_WORDS, "nb"):
        others = [field for field in fields if field.casefold() not in _ALSO_WORDS]
        if any(languages.matches(languages.word_in(field) or "", wanted) for field in others):
            fields = others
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
    named = [found for found, name in ((sources, wanted.source), (targets, wanted.target)) if found and name]
    if not (named or wanted.one_of_several) and only_languages(wanted):
        # The spec gave nothing, or languages for columns such as `source` and `target`.
        usual = _usual_sides(fields)
        if all(usual) or not (sources or targets):
            return usual
    in_languages = [field for field in fields if languages.of_field(field) and plain(field) not in _ALSO_WORDS]
    if wanted.target is None and set(sources) & set(in_languages):
        targets = targets + [field for field in in_languages if field not in sources + targets]
    if wanted.source is None and set(targets) & set(in_languages):
        sources = sources + [field for field in in_languages if field not in sources + targets]
    return _beside(sources, targets), _beside(targets, sources)


def _usual_sides(fields: Sequence[str]) -> tuple[list[str], list[str]]:
    sources, targets = candidates(fields, "source", None), candidates(fields, "target", None)
    for question, answer in () if sources and targets else _OF_CHATS:
        questions, answers = candidates(fields, "", question), candidates(fields, "", answer)
        if questions and answers:
            return questions, answers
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


def unnested(records: Records, wanted: Wanted) -> Records:
    """Gives a record for each exchange of a chat, and for each pair in a list. Other records pass as they are."""
    for place, record in records:
        if any(map(is_list_of_records, record.values())):
            yield from ((place, inner) for inner in _unnested(record, wanted))
        else:
            yield place, record


def _unnested(record: Record, wanted: Wanted) -> list[Record]:
    lists = {field: value for field, value in record.items() if is_list_of_records(value)}
    outer = {field: value for field, value in record.items() if field not in lists}
    if not lists or _holds_pair(outer, wanted):
        return [record]
    # Beside a list of pairs or a chat, a field such as `source` says where they came from.
    notes = [field for side in USUAL for field in candidates(list(outer), side, None)]
    shared = {field: value for field, value in outer.items() if field not in notes}
    found = []
    for field, items in lists.items():
        inner = [one for item in items for one in _unnested(dict(flatten(item, f"{field}.")), wanted)]
        if any(_holds_pair(one, wanted) for one in inner):
            found += [one if isinstance(one, LeftOut) else shared | one for one in inner]
    if not found and any(map(chats.is_chat, lists.values())):
        return list(chats.exchanges(shared | lists))
    return found or [record]


def _holds_pair(record: Record, wanted: Wanted) -> bool:
    """In `{"source": "en", "target": "de", "pairs": [...]}` the outer fields only name the languages."""
    if wanted.one_column:
        return any(candidates(list(record), "", name) for name in wanted.one_column)
    sources, targets = both_candidates(list(record), wanted)
    if not (sources and targets):
        return False
    return not all(languages.identify(str(record[field])[:40]) for field in sources + targets)


class _Side:
    """Finds one side in each record. `en` takes in en-US and en-GB, whichever of them a record has."""

    def __init__(self, key: str, found: list[str], fields: list[str], wanted: str | None, origin: str) -> None:
        self._key = key
        self._language = wanted if wanted and languages.identify(wanted) else None
        self.field = found[0] if self._are_regions(found) else _one(found, fields, key, wanted, origin)
        self._is_only_choice = len(found) == 1
        self._relatives: dict[str, bool] = {}

    def _are_regions(self, found: list[str]) -> bool:
        """Two scripts, as zh-Hans and zh-Hant, are never mixed unasked."""
        labels = [languages.word_in(field) or "" for field in found]
        variants = set(map(languages.variant_of, labels))
        scripts = set(map(languages.script_of, labels)) - {None}
        stems = {field.replace(label, "", 1) for field, label in zip(found, labels, strict=True)}
        tags_alone = all(re.fullmatch(r"[A-Za-z]{2,3}([_-].*)?", label) for label in labels)
        distinct = tags_alone or len(variants) == len(found)
        return bool(self._language) and all(labels) and len(stems) == 1 and distinct and len(scripts) < 2

    def _is_relative(self, field: str) -> bool:
        """Tells whether a field is this side's own in other letter case, or with another tag of its language."""
        if field not in self._relatives:
            own, other = languages.word_in(self.field), languages.word_in(field)
            same = field.casefold() == self.field.casefold()
            if own and other and languages.identify(own) == languages.identify(other):
                same = same or field.replace(other, "", 1) == self.field.replace(own, "", 1)
            self._relatives[field] = same
        return self._relatives[field]

    def _is_wanted(self, field: str) -> bool:
        if field.casefold() == self.field.casefold():
            return True
        label = languages.word_in(field) or ""
        scripts = {languages.script_of(label), languages.script_of(languages.word_in(self.field) or "")} - {None}
        return languages.matches(label, self._language or languages.word_in(self.field) or "") and len(scripts) < 2

    def value(self, record: Record, place: str) -> Any:
        own = record.get(self.field)
        if self._is_only_choice and _is_filled(own):
            return own
        filled = [field for field in self._filled_relatives(record) if self._is_wanted(field)]
        if any(record[field] != record[filled[0]] for field in filled):
            exact = [field for field in filled if field == self._language]
            if not exact:
                raise BadInput(
                    f"{place}: which field is the {self._key}? Set data.{self._key} to one of: {', '.join(filled)}. "
                    "A list of them trains each as a direction."
                )
            filled = exact
        return record[filled[0]] if filled else own

    def _filled_relatives(self, record: Record) -> list[str]:
        filled = [field for field, value in record.items() if self._is_relative(field) and _is_filled(value)]
        if self.field in record:  # then an `id` beside it is the row's, and not Indonesian
            return [field for field in filled if field == self.field or field.casefold() not in _ALSO_WORDS]
        return filled

    def why_empty(self, record: Record) -> str:
        """Returns a reason that can follow the word "because"."""
        name = self._language or self.field
        if self._filled_relatives(record):
            return f"its {self._key} is in another variant than {name}"
        if any(map(self._is_relative, record)) or sum(map(_is_filled, record.values())) < 2:
            return "one side is empty"
        return f"it has no field for {name}"


def _is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [])


def pairs_of(records: Records, origin: str, wanted: Wanted, facts: Facts) -> Marked:
    records = _counted(unnested(records, wanted), facts)
    head = list(islice(records, 1000))
    if not head:
        reasons = "".join(f" {count:,} were left out because {why}." for why, count in facts["left_out"].items())
        raise BadInput(f"{origin} holds no records.{reasons}")
    sample = [record for _, record in head]
    fields = list({field: None for record in sample for field in record})
    facts["fields"] = fields[:20]
    sources, targets = both_candidates(fields, wanted)
    source = _Side("source", sources, fields, wanted.source, origin)
    target = _Side("target", targets, fields, wanted.target, origin)
    facts["source"], facts["target"] = source.field, target.field
    if source.field == target.field:
        raise BadInput(f"{origin}: source and target are both {source.field!r}. Name two different sides.")
    others = [
        _one(candidates(fields, "", name), fields, "references", name, origin) for name in wanted.references or []
    ]
    marks = next((field for field in fields if _gives_splits(field, sample)), None)
    stated = _stated_languages(fields, wanted)
    for field in (source.field, target.field):
        if len(sample) >= 10 and all(re.fullmatch(r"[\d.,\s-]+", str(record.get(field))) for record in sample):
            facts["warnings"].append(
                f"{field!r} holds only numbers. If it is no side, set data.source and data.target."
            )
    one_text = {field: _lists_are_one_text(field, source.field, sample, wanted) for field in (target.field, *others)}
    in_doubt = not (wanted.target_lists or plain(target.field) in ("references", "targets", "summaries"))

    def texts(value: Any, place: str, field: str, *, join: bool) -> list[str]:
        what = f"{place}: {field!r}"
        found = values.texts_of(value, what)
        return [values.joined(found, what)] if join else found

    for line, record in chain(head, records):
        place = f"{origin}, {line}"
        _check_languages(record, stated, place)
        [text] = texts(source.value(record, place), place, source.field, join=True)
        references = texts(target.value(record, place), place, target.field, join=one_text[target.field])
        if in_doubt and len(references) > 1:
            in_doubt = False
            facts["warnings"].append(
                f"each list in {target.field!r} was read as several references, of which the first is trained on. "
                "If those are the sentences of one text, set data.target_lists: sentences."
            )
        for field in others:
            references += texts(record.get(field), place, field, join=one_text[field])
        if not (text.strip() and any(map(str.strip, references))):
            facts["left_out"][(target if text.strip() else source).why_empty(record)] += 1
            continue
        mark = _mark(record.get(marks)) if marks else None
        if marks and not mark:
            raise BadInput(f"{place}: {marks} is {record.get(marks)!r}. Use train, validation or test.")
        for reason in sorted(values.reasons_in([text, *references])):
            facts["changed"][reason] += 1
        yield Pair(text, references[0], tuple(references[1:])), mark


def _counted(records: Records, facts: Facts) -> Iterator[tuple[str, Record]]:
    for place, record in records:
        if isinstance(record, LeftOut):
            facts["left_out"][record.reason] += 1
        else:
            yield place, record


def _lists_are_one_text(field: str, source: str, sample: list[Record], wanted: Wanted) -> bool:
    """Tells whether a field's lists hold the words or sentences of one text, and not several references."""
    is_target = field not in (wanted.references or [])
    if wanted.target_lists and is_target:
        return wanted.target_lists == "sentences"
    if plain(field) in LISTS_OF_SENTENCES and is_target:
        return True
    own = [record.get(field) for record in sample]
    sources = [record.get(source) for record in sample]
    if values.are_words(own, sources):
        return True
    return plain(field) not in ("references", "summaries") and values.are_parallel_sentences(own, sources)


def _stated_languages(fields: list[str], wanted: Wanted) -> dict[str, str]:
    """Returns each field such as `tgt_lang`, with the language that the spec asks for on its side."""
    return {
        field: name
        for field in fields
        for side, name in (("source", wanted.source), ("target", wanted.target))
        if name and plain(field) in _LANGUAGE_COLUMNS[side] and languages.identify(name)
    }


def _check_languages(record: Record, stated: dict[str, str], place: str) -> None:
    for field, asked in stated.items():
        label = str(record.get(field))
        if languages.identify(label) and not (languages.matches(label, asked) or languages.matches(asked, label)):
            raise BadInput(
                f"{place}: {field} is {label!r}, and the spec says {asked}. "
                "Correct the spec, or give each direction a file of its own."
            )


def _gives_splits(field: str, sample: list[Record]) -> bool:
    return plain(field).rpartition("_")[2] in _SPLIT_COLUMNS and any(_mark(record.get(field)) for record in sample)


def _mark(value: Any) -> Split | None:
    named = splits.named_in(value) if isinstance(value, str) else []
    return named[0] if len(named) == 1 else None
