"""What a metric is given, and what it gives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import regex

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"  # scripts with no spaces

_SHORT = (
    r"\p{L}|Mrs?|Ms|Drs?|Prof|St|Mt|[JS]r|Gen|Gov|Sen|Rep|Rev|Lt|Col|Sgt|Capt|No|Fig|Inc|Co|Corp|Ltd|vs|etc|al|bzw|Nr"
)
_SENTENCE_END = regex.compile(rf"(?<=(?:(?<!(?:^|[\s.(])(?:{_SHORT}))\.|[!?।؟])[\"'”’)]?)\s+|(?<=[。！？])")
# Where nobody said the language, these are told by their script. Japanese has Han too, so it comes first.
_SCRIPTS = {
    "ja": (r"\p{Hiragana}\p{Katakana}", 0.1),
    "zh": (r"\p{Han}", 0.3),
    "ko": (r"\p{Hangul}", 0.3),
    "th": (r"\p{Thai}", 0.3),
    "lo": (r"\p{Lao}", 0.3),
    "km": (r"\p{Khmer}", 0.3),
    "my": (r"\p{Myanmar}", 0.3),
    "und": (r"\p{L}--\p{Latin}", 0.5),  # undetermined, but not English
}


class Texts(NamedTuple):
    outputs: Sequence[str]
    references: Sequence[Sequence[str]]  # one or more for each output
    language: str | None = None  # of the references, as a two-letter code. Unknown is treated as English
    sources: Sequence[str] | None = None
    on_progress: Callable[[], None] = lambda: None  # a slow metric calls it, to show that it doesn't hang

    @property
    def english(self) -> bool:
        return self.language in (None, "en")


class Score(NamedTuple):
    value: float
    signature: str
    # Each example's own score, computed only when it is asked for.
    examples: Callable[[], Sequence[float]] | None = None


def by_sentence(text: str) -> str:
    """A sentence on each line. A text that has lines is taken to be so already."""
    return text if "\n" in text else str(_SENTENCE_END.sub("\n", text))


def language_for(texts: Texts) -> str | None:
    """The stated one. If that is unknown or rare, its script may call for another's treatment, as Cantonese's does."""
    if texts.language and len(texts.language) == 2:
        return texts.language
    return _language_by_script([references[0] for references in texts.references]) or texts.language


def _language_by_script(texts: Sequence[str]) -> str | None:
    text = "".join(texts)
    if not text.isascii():
        letters = len(regex.sub(r"\P{L}+", "", text))
        for language, (script, share) in _SCRIPTS.items():
            if len(regex.sub(rf"(?V1)[^[{script}]]+", "", text)) > share * letters:
                return language
    return None


def reference_count(texts: Texts) -> str:
    """As sacreBLEU's signatures give it."""
    counts = set(map(len, texts.references))
    return f"nrefs:{counts.pop() if len(counts) == 1 else 'var'}"
