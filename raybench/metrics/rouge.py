"""ROUGE through `rouge-score`, with a tokenizer for every script.

The library's own keeps a-z and 0-9 alone, so identical Greek texts would score 0. On ASCII text the two agree.
"""

import statistics
import unicodedata
from functools import cache, lru_cache
from importlib.metadata import version
from typing import Any

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"(?V1)[{_UNSPACED}]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+")
_SENTENCE_END = regex.compile(r"(?<=[.!?।؟][\"'”’)]?)\s+|(?<=[。！？])")


@cache
def _porter() -> Any:
    from nltk.stem.porter import PorterStemmer

    return PorterStemmer()


@lru_cache(maxsize=100_000)
def _stem(word: str) -> str:
    return str(_porter().stem(word)) if len(word) > 3 and word.isascii() else word


class _Tokenizer:
    def __init__(self, stem: bool) -> None:
        self.stem = stem

    def tokenize(self, text: str) -> list[str]:
        words: list[str] = _WORD.findall(unicodedata.normalize("NFC", text).lower())
        return list(map(_stem, words)) if self.stem else words


def score(kind: str, outputs: list[str], references: list[str], language: str | None, stem: bool) -> tuple[float, str]:
    from rouge_score.rouge_scorer import RougeScorer

    stem = stem and language in (None, "en")  # Porter's rules are for English
    scorer = RougeScorer([kind], tokenizer=_Tokenizer(stem))
    # rougeLsum reads each line as a sentence. To the others, a line break is a space.
    value = statistics.fmean(
        scorer.score(_SENTENCE_END.sub("\n", reference), _SENTENCE_END.sub("\n", output))[kind].fmeasure
        for output, reference in zip(outputs, references, strict=True)
    )
    return (
        value,
        f"{kind}|f1|tok:unicode|stem:{'porter' if stem else 'no'}|rouge-score:{version('rouge-score')}",
    )
