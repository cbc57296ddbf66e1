"""ROUGE through `rouge-score`, with a tokenizer for every script.

The library's own keeps a-z and 0-9 alone, so identical Greek texts would score 0. On ASCII text the two agree.
"""

import statistics
from functools import lru_cache, partial
from importlib.metadata import version

import regex
from nltk.stem.porter import PorterStemmer
from rouge_score.rouge_scorer import RougeScorer

from raybench.metrics.scripts import RARE_UNSPACED, UNSPACED, UNSPACED_PUNCTUATION
from raybench.metrics.texts import NEW_SENTENCE_ENDS, Score, Texts, any_holds, by_sentence, reference_count

_WORD = regex.compile(
    rf"(?V1)[[{UNSPACED}]--[{UNSPACED_PUNCTUATION}]]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]+"
)
_PORTER = PorterStemmer()


@lru_cache(maxsize=100_000)
def _stem(word: str) -> str:
    return str(_PORTER.stem(word)) if len(word) > 3 and word.isascii() else word


class _Tokenizer:
    """Splits text of any script into lower-cased words, or into characters where the script has no spaces."""

    def __init__(self, stem: bool) -> None:
        self.stem = stem

    def tokenize(self, text: str) -> list[str]:
        words: list[str] = _WORD.findall(text.lower())
        return list(map(_stem, words)) if self.stem else words


def _score(kind: str, texts: Texts, stem: bool, ascii: bool, split: bool = False) -> Score:
    # Porter's rules are for English, but the classic ASCII form of ROUGE applies them to any language.
    stem = stem and (ascii or texts.english)
    scorer = RougeScorer([kind], use_stemmer=stem, tokenizer=None if ascii else _Tokenizer(stem))
    split_lines = by_sentence if split else str  # rougeLsum reads each line as a sentence
    values = [
        float(scorer.score_multi(list(map(split_lines, references)), split_lines(output))[kind].fmeasure)
        for output, references in zip(texts.outputs, texts.references, strict=True)
    ]
    settings = f"tok:{'ascii' if ascii else 'unicode'}|stem:{'porter' if stem else 'no'}"
    if kind == "rougeLsum":
        settings += f"|split:{'sentences' if split else 'lines'}"
    has_unspaced_script = not ascii and any_holds(texts, f"[{UNSPACED_PUNCTUATION}]{RARE_UNSPACED}")
    if has_unspaced_script or (split and any_holds(texts, NEW_SENTENCE_ENDS)):
        settings += "|unspaced:2"  # the second version of the rules for these scripts
    signature = f"{kind}|f1|{reference_count(texts)}|{settings}|rouge-score:{version('rouge-score')}"
    return Score(statistics.fmean(values), signature, lambda: values)


rouge1 = partial(_score, "rouge1")
rouge2 = partial(_score, "rouge2")
rouge_l = partial(_score, "rougeL")
rouge_lsum = partial(_score, "rougeLsum")
