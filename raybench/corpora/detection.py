"""Tells from the text's own language whether a corpus's sides are swapped. py3langid identifies it, offline."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from raybench import cache
from raybench.corpora.languages import Language
from raybench.corpora.store import PairStore
from raybench.digests import digest

Order = Literal["as asked", "swapped", "mixed", "unclear"]
TextPair = tuple[str, str]

_SAMPLE = 200  # pairs
_PASSAGE = 45  # bytes of letters on each side. Shorter strings are joined until they have so many
_LONGEST = 400  # characters of one text that are looked at
_MAJORITY = 5  # times as many passages must speak for an order as against it
_FEWEST_FOR_MIXED = 10  # passages in each order
_LEANING = 10  # how much likelier, in nats, short strings must be in the reverse order to cast doubt
_FEWEST_FOR_ONE_LANGUAGE = 5  # passages, where the detector knows only one of the two languages

# The detector takes these for one another, so each group counts as one language.
_CLOSE = (
    ("hr", "sr", "bs", "sh", "cnr"),
    ("id", "ms"),
    ("no", "nb", "nn", "da"),
    ("pt", "gl"),
    ("zh", "yue", "wuu"),
    ("ar", "ary", "arz"),
    ("tl", "fil"),
)
_GROUP = {code: group[0] for group in _CLOSE for code in group}


def order_of(pairs: Sequence[TextPair], source: Language | None, target: Language | None) -> Order:
    """Tells whether the first texts are in the source's language and the second in the target's, or the reverse.

    A wrong answer takes a mistake on both sides at once, in most passages.
    """
    asked = [_group_of(source), _group_of(target)]
    passages = list(_passages(pairs[:: max(1, len(pairs) // _SAMPLE)]))
    if asked[0] == asked[1] or not passages:
        return "unclear"
    known = {code for code in asked if code in _detector().labels}
    if not known or (len(known) == 1 and len(passages) < _FEWEST_FOR_ONE_LANGUAGE):
        return "unclear"
    # None stands for any other language.
    expected = [code if code in known else None for code in asked]
    found = [[_language_of(text, known) for text in passage] for passage in passages]
    right = found.count(expected)
    reverse = found.count(expected[::-1])
    if len(known) == 2 and min(right, reverse) >= max(_FEWEST_FOR_MIXED, len(found) / 10):
        return "mixed"
    # One language alone is weaker evidence, so nearly every passage must show it.
    enough = len(found) * (0.5 if len(known) == 2 else 0.8)
    if right >= max(enough, _MAJORITY * reverse):
        return "as asked"
    if reverse >= max(enough, _MAJORITY * right):
        return "swapped"
    return "unclear"


def leans_swapped(pairs: Sequence[TextPair], source: Language | None, target: Language | None) -> bool:
    """Tells whether the columns, each taken as one text, fit better with the languages exchanged.

    This is too weak to decide an order. It is enough to doubt one, where `order_of` finds the strings too short.
    """
    source_code, target_code = _group_of(source), _group_of(target)
    if source_code == target_code or not {source_code, target_code} <= set(_detector().labels):
        return False
    preferences = []
    for column in zip(*pairs[:_SAMPLE], strict=True):
        log_likelihoods = dict(_detector().rank(" ".join(text[:_LONGEST] for text in column)))
        preferences.append(log_likelihoods[source_code] - log_likelihoods[target_code])
    return bool(preferences and preferences[1] - preferences[0] > _LEANING)


def order_of_store(store: PairStore, source: Language, target: Language) -> Order:
    """Judges an evenly spaced sample. The answer is cached, since the detector takes a second to load."""

    def judge(folder: Path) -> None:
        size = min(len(store), _SAMPLE)
        rows = np.arange(size) * len(store) // max(size, 1)
        pairs = [(pair.source[:_LONGEST], pair.target[:_LONGEST]) for pair in store.read(rows)]
        (folder / "order.json").write_text(json.dumps(order_of(pairs, source, target)), "utf-8")

    folder = cache.built_once("orders", digest(store.key, source.code, target.code), judge)
    order: Order = json.loads((folder / "order.json").read_text("utf-8"))
    return order


def _group_of(language: Language | None) -> str | None:
    return _GROUP.get(language.code, language.code) if language else None


def _passages(pairs: Sequence[TextPair]) -> Iterator[TextPair]:
    """Joins pairs until both sides are long enough to judge. Copies and repeats add no evidence."""
    left = right = ""
    for one, other in dict.fromkeys(pairs):
        if one == other:
            continue
        left += one[:_LONGEST] + " "
        right += other[:_LONGEST] + " "
        if min(_letter_bytes(left), _letter_bytes(right)) >= _PASSAGE:
            yield left, right
            left = right = ""


def _letter_bytes(text: str) -> int:
    return len("".join(filter(str.isalpha, text)).encode())


def _language_of(text: str, among: set[str | None]) -> str | None:
    code, _ = _detector().classify(text)
    group: str = _GROUP.get(code, code)
    return group if group in among else None


@lru_cache
def _detector() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)
