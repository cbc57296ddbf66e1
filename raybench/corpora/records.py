"""A record is one row of a table, or one object of a JSON file. This module says what its values mean as text."""

import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from raybench.corpora import limits
from raybench.errors import BadInput

Record = dict[str, Any]
Records = Iterable[tuple[str, Record]]  # each with its place in the file, such as "line 7"

_NO_CHARACTER = re.compile(r"[\0\ud800-\udfff]")  # NUL, or half of an emoji that was cut off
_WITHOUT_SPACES = re.compile(r"[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")  # Thai to Chinese
SENTENCE_ENDS = tuple(".!?。！？")


class LeftOut(dict[str, Any]):
    """Stands in for a record that gives no pair, so that it is counted. `reason` can follow the word "because"."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason


class Changed(str):
    """A text that differs from the file's, so that its pair is counted. Each reason can follow the word "because"."""

    reasons: tuple[str, ...]

    def __new__(cls, text: str, *reasons: str) -> Self:
        changed = super().__new__(cls, text)
        changed.reasons = reasons
        return changed


def flatten(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each field with its value. A nested field is named by its path, as in `translation.de`."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def is_list_of_records(value: Any) -> bool:
    """Tells whether a value is a list of objects. It may have nulls among them."""
    if not isinstance(value, list):
        return False
    return any(isinstance(item, dict) for item in value) and all(isinstance(item, dict | None) for item in value)


def texts_of(value: Any, what: str) -> list[str]:
    """Returns a value's texts: one, or each of a list. `what` names the value's place and field, for messages."""
    texts = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, list):  # the words of one sentence or reference
            texts.append(joined(texts_of(item, what), what))
        elif item is not None:
            texts.append(_text(item, what))
    return texts or [""]


def _text(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise BadInput(f"{what} holds {str(value)[:60]}, which is not text. Store it as a string.")
    text = value if isinstance(value, str) else str(value)
    limits.check_text(len(text), what)
    if _NO_CHARACTER.search(text):
        return Changed(_NO_CHARACTER.sub("\ufffd", text), *reasons_in([text]), "a broken character became \ufffd")
    return text


def joined(texts: Sequence[str], what: str) -> str:
    """Joins words or sentences into one text, with spaces between them."""
    if len(texts) == 1:
        return texts[0]
    limits.check_text(sum(map(len, texts)), what)
    return Changed(" ".join(text.strip() for text in texts), *reasons_in(texts))


def reasons_in(texts: Sequence[str]) -> set[str]:
    """Returns why these texts differ from the file's."""
    return {reason for text in texts if isinstance(text, Changed) for reason in text.reasons}


def are_words(values: Sequence[Any], sources: Sequence[Any] | None = None) -> bool:
    """Tells whether a field's lists are the words of one text, and not several references.

    References of one word each, as in a glossary, differ in that each alone is about as long as its source.
    """
    lists = {number: value for number, value in enumerate(values) if _is_list_of_texts(value)}
    items = [item.strip() for value in lists.values() for item in value]
    if not items or statistics.fmean(" " in item for item in items) > 0.1:
        return False
    if all(item.endswith(SENTENCE_ENDS) for item in items):
        return False
    longest_word = 5 if statistics.fmean(bool(_WITHOUT_SPACES.search(item)) for item in items) > 0.5 else 15
    if statistics.median(map(len, items)) > longest_word:
        return False
    if sources is None:
        return True
    votes = []
    for number, value in lists.items():
        source_size = _size(sources[number])
        list_size = _size(value)
        item_size = list_size / len(value)
        votes.append(abs(math.log(source_size / list_size)) < abs(math.log(source_size / item_size)))
    return statistics.fmean(votes) >= 0.5


def are_parallel_sentences(values: Sequence[Any], sources: Sequence[Any]) -> bool:
    """Tells whether a field's lists have a sentence for each of their sources' sentences."""
    lengths = [
        (len(value), len(source) if isinstance(source, list) else 1)
        for value, source in zip(values, sources, strict=True)
        if _is_list_of_texts(value)
    ]
    return len(lengths) > 1 and statistics.fmean(one == other for one, other in lengths) >= 0.6


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)


def _size(value: Any) -> int:
    """Returns a size in bytes, which vary less between scripts than characters do. Each text counts with a space."""
    items = value if isinstance(value, list) else [value]
    return max(1, sum(len(str(item).encode(errors="replace")) + 1 for item in items))
