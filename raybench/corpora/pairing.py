"""Turns a table's records into pairs, and counts those that are left out or changed."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from raybench.corpora import languages, splits
from raybench.corpora.fields import (
    ALSO_WORDS,
    LISTS_OF_SENTENCES,
    USUAL,
    both_candidates,
    candidates,
    only_candidate,
    plain,
)
from raybench.corpora.formats import chats
from raybench.corpora.parts import PairsWithSplits, ReadOptions
from raybench.corpora.records import (
    LeftOut,
    Record,
    Records,
    are_parallel_sentences,
    are_words,
    flatten,
    is_list_of_records,
    joined,
    reasons_in,
    texts_of,
)
from raybench.corpora.store import Facts, Pair, Split, with_system_message
from raybench.errors import BadInput

_SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_LANGUAGE_COLUMNS = {
    "source": ("source_lang", "source_language", "src_lang"),
    "target": ("target_lang", "target_language", "tgt_lang", "trg_lang"),
}


def unnested(records: Records, options: ReadOptions) -> Records:
    """Yields a record for each exchange of a chat, and for each pair in a list. Other records pass as they are."""
    for place, record in records:
        if any(map(is_list_of_records, record.values())):
            yield from ((place, inner) for inner in _unnested(record, options))
        else:
            yield place, record


def _unnested(record: Record, options: ReadOptions) -> list[Record]:
    lists = {
        field: [item for item in value if item is not None]
        for field, value in record.items()
        if is_list_of_records(value)
    }
    if not lists:
        return [record]
    outer = {field: value for field, value in record.items() if field not in lists}
    nested = []
    for field, items in lists.items():
        inner = [one for item in items for one in _unnested(dict(flatten(item, f"{field}.")), options)]
        if any(_holds_pair(one, options) for one in inner):
            nested += inner
    if _holds_pair(outer, options):
        return [record, *(LeftOut("it is nested in a record that holds a pair itself") for _ in nested)]

    # Beside a list of pairs or a chat, a field such as `source` says where they came from.
    notes = [field for side in USUAL for field in candidates(list(outer), side, None)]
    shared = {field: value for field, value in outer.items() if field not in notes}
    if nested:
        return [one if isinstance(one, LeftOut) else shared | one for one in nested]
    if any(map(chats.is_chat, lists.values())):
        return list(chats.exchanges(shared | lists))
    return [record]


def _holds_pair(record: Record, options: ReadOptions) -> bool:
    """Tells whether a record has both sides. In `{"source": "en", "target": "de"}`, they only name languages."""
    if options.one_column:
        return any(candidates(list(record), "", name) for name in options.one_column)
    sources, targets = both_candidates(list(record), options)
    if not (sources and targets):
        return False
    return not all(languages.identify(str(record[field])[:40]) for field in sources + targets)


class _Side:
    """Finds one side in each record. `en` takes in en-US and en-GB, whichever of them a record has."""

    def __init__(self, key: str, found: list[str], fields: list[str], wanted: str | None, origin: str) -> None:
        self._key = key
        self._language = wanted if wanted and languages.identify(wanted) else None
        self.field = found[0] if self._are_regions(found) else only_candidate(found, fields, key, wanted, origin)
        self._is_only_choice = len(found) == 1
        self._relatives: dict[str, bool] = {}

    def _are_regions(self, found: list[str]) -> bool:
        """Tells whether the fields differ in their language's region alone. Two scripts are never mixed unasked."""
        labels = [languages.word_in(field) or "" for field in found]
        if not (self._language and all(labels)) or languages.differ_in_script(labels):
            return False
        stems = {field.replace(label, "", 1) for field, label in zip(found, labels, strict=True)}
        are_tags = all(re.fullmatch(r"[A-Za-z]{2,3}([_-].*)?", label) for label in labels)
        are_distinct = len(set(map(languages.variant_of, labels))) == len(found)
        return len(stems) == 1 and (are_tags or are_distinct)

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
        own_label = languages.word_in(self.field) or ""
        return languages.matches(label, self._language or own_label) and not languages.differ_in_script(
            [label, own_label]
        )

    def value(self, record: Record, place: str) -> Any:
        """Returns the record's value for this side, and refuses a record with two that differ."""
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
            return [field for field in filled if field == self.field or field.casefold() not in ALSO_WORDS]
        return filled

    def why_empty(self, record: Record) -> str:
        """Returns a reason that can follow the word "because"."""
        name = self._language or self.field
        if self._filled_relatives(record):
            return f"its {self._key} is in another variant than {name}"
        if any(map(self._is_relative, record)) or sum(map(_is_filled, record.values())) < 2:
            return "one side is empty"
        return f"it has no field for {name if languages.of_field(self.field) else repr(self.field)}"


def _is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [])


def pairs_of(records: Records, origin: str, options: ReadOptions, facts: Facts) -> PairsWithSplits:
    """Yields each record's pair. The first 1,000 records decide which field is which. `origin` names the file."""
    records = _count_left_out(unnested(records, options), facts)
    head = list(islice(records, 1000))
    if not head:
        reasons = "".join(f" {count:,} were left out because {why}." for why, count in facts["left_out"].items())
        raise BadInput(f"{origin} holds no records.{reasons}")
    sample = [record for _, record in head]
    fields = list({field: None for record in sample for field in record})
    source, target = _find_sides(fields, sample, origin, options, facts)
    reference_fields = [
        only_candidate(candidates(fields, "", name), fields, "references", name, origin)
        for name in options.references or []
    ]
    split_field = next((field for field in fields if _gives_splits(field, sample)), None)
    stated = _stated_languages(fields, options)
    one_text = {
        field: _lists_are_one_text(field, source.field, sample, options) for field in (target.field, *reference_fields)
    }
    warn_of_lists = not (options.target_lists or plain(target.field) in ("references", "targets", "summaries"))

    def texts(value: Any, place: str, field: str, *, join: bool) -> list[str]:
        what = f"{place}: {field!r}"
        found = texts_of(value, what)
        return [joined(found, what)] if join else found

    for line, record in chain(head, records):
        place = f"{origin}, {line}"
        _check_languages(record, stated, place)
        source_value = source.value(record, place)
        [text] = texts(source_value, place, source.field, join=True)
        references = texts(target.value(record, place), place, target.field, join=one_text[target.field])
        if warn_of_lists and len(references) > 1:
            warn_of_lists = False
            facts["warnings"].append(
                f"each list in {target.field!r} was read as several references, of which the first is trained on. "
                "If those are the sentences of one text, set data.target_lists: sentences."
            )
        for field in reference_fields:
            references += texts(record.get(field), place, field, join=one_text[field])
        if not (text.strip() and any(map(str.strip, references))):
            empty_side = target if text.strip() else source
            facts["left_out"][empty_side.why_empty(record)] += 1
            continue
        split = _split_in(record.get(split_field)) if split_field else None
        if split_field and not split:
            raise BadInput(f"{place}: {split_field} is {record.get(split_field)!r}. Use train, validation or test.")
        for reason in sorted(reasons_in([text, *references])):
            facts["changed"][reason] += 1
        if isinstance(source_value, chats.Question):
            [system] = texts(source_value.system, place, "the system message", join=True)
            text = with_system_message(text, system)
        yield Pair(text, references[0], tuple(references[1:])), split


def _find_sides(
    fields: list[str], sample: list[Record], origin: str, options: ReadOptions, facts: Facts
) -> tuple[_Side, _Side]:
    sources, targets = both_candidates(fields, options)
    source = _Side("source", sources, fields, options.source, origin)
    target = _Side("target", targets, fields, options.target, origin)
    if source.field == target.field:
        raise BadInput(f"{origin}: source and target are both {source.field!r}. Name two different sides.")
    facts.update(fields=fields[:20], source=source.field, target=target.field)
    for field in (source.field, target.field):
        if len(sample) >= 10 and all(re.fullmatch(r"[\d.,\s-]+", str(record.get(field))) for record in sample):
            facts["warnings"].append(
                f"{field!r} holds only numbers. If it is the wrong field, set data.source and data.target."
            )
    return source, target


def _count_left_out(records: Records, facts: Facts) -> Iterator[tuple[str, Record]]:
    for place, record in records:
        if isinstance(record, LeftOut):
            facts["left_out"][record.reason] += 1
        else:
            yield place, record


def _lists_are_one_text(field: str, source: str, sample: list[Record], options: ReadOptions) -> bool:
    """Tells whether a field's lists hold the words or sentences of one text, and not several references."""
    is_target = field not in (options.references or [])
    if options.target_lists and is_target:
        return options.target_lists == "sentences"
    if plain(field) in LISTS_OF_SENTENCES and is_target:
        return True
    own = [record.get(field) for record in sample]
    sources = [record.get(source) for record in sample]
    if are_words(own, sources):
        return True
    return plain(field) not in ("references", "summaries") and are_parallel_sentences(own, sources)


def _stated_languages(fields: list[str], options: ReadOptions) -> dict[str, str]:
    """Returns each field such as `tgt_lang`, with the language that the spec asks for on its side."""
    return {
        field: name
        for field in fields
        for side, name in (("source", options.source), ("target", options.target))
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
    return plain(field).rpartition("_")[2] in _SPLIT_COLUMNS and any(_split_in(record.get(field)) for record in sample)


def _split_in(value: Any) -> Split | None:
    named = splits.named_in(value) if isinstance(value, str) else []
    return named[0] if len(named) == 1 else None
