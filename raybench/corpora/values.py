"""What a field's value means as text: one text, its words or sentences, or several references."""

import math
import re
import statistics
from collections.abc import Sequence
from typing import Any

from raybench.corpora import limits
from raybench.corpora.records import Changed
from raybench.errors import BadInput

_NO_CHARACTER = re.compile(r"[\0\ud800-\udfff]")  # NUL, or half of an emoji that was cut off
_WITHOUT_SPACES = re.compile(r"[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")  # Thai to Chinese
_SENTENCE_ENDS = tuple(".!?。！？")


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
        raise BadInput(f"{what} holds {str(value)[:60]}, which is no text. Make it text.")
    text = value if isinstance(value, str) else str(value)
    limits.check_text(len(text), what)
    if _NO_CHARACTER.search(text):
        return Changed(_NO_CHARACTER.sub("\ufffd", text), *reasons_in([text]), "a broken character became \ufffd")
    return text


def joined(texts: Sequence[str], what: str) -> str:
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
    if all(item.endswith(_SENTENCE_ENDS) for item in items):
        return False
    longest_word = 5 if statistics.fmean(bool(_WITHOUT_SPACES.search(item)) for item in items) > 0.5 else 15
    if statistics.median(map(len, items)) > longest_word:
        return False
    if sources is None:
        return True
    votes = []
    for number, value in lists.items():
        source, whole = _size(sources[number]), _size(value)
        votes.append(abs(math.log(source / whole)) < abs(math.log(source / (whole / len(value)))))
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
    """In bytes, which differ less between scripts than characters do. Each text counts with a space after it."""
    items = value if isinstance(value, list) else [value]
    return max(1, sum(len(str(item).encode(errors="replace")) + 1 for item in items))
