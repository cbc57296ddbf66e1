"""BLEU, chrF and TER, through sacreBLEU."""

import logging
from functools import cache
from importlib.util import find_spec
from itertools import zip_longest
from typing import Any

from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF
from sacrebleu.metrics.ter import TER

from raybench.metrics.texts import Score, Texts

_NO_SPACES = ("th", "lo", "km", "my")
_MECAB = {"ja": ("MeCab", "char"), "ko": ("mecab_ko", "13a")}  # the module, and what serves without it

log = logging.getLogger(__name__)


@cache
def usual_tokenizer(language: str | None) -> str:
    if language in _MECAB:
        module, fallback = _MECAB[language]
        if find_spec(module):
            return f"{language}-mecab"
        log.warning(
            "BLEU for %s is usually tokenized by MeCab, and here by %s. For that, pip install 'sacrebleu[%s]'.",
            *(language, fallback, language),
        )
        return fallback
    return "zh" if language == "zh" else "char" if language in _NO_SPACES else "13a"


def bleu(texts: Texts, lowercase: bool, tokenize: str | None, smooth: str) -> Score:
    for name, value, valid in (("tokenize", tokenize, BLEU.TOKENIZERS), ("smooth", smooth, BLEU.SMOOTH_DEFAULTS)):
        if value is not None and value not in valid:
            raise ValueError(f"{name} is one of {', '.join(valid)}, not {value!r}")
    tokenize = tokenize or usual_tokenizer(texts.language)
    whole = BLEU(lowercase, force=True, tokenize=tokenize, smooth_method=smooth)
    return _score(whole, texts, BLEU(lowercase, force=True, tokenize=tokenize, effective_order=True))


def chrf(texts: Texts, lowercase: bool) -> Score:
    return _score(CHRF(lowercase=lowercase), texts)


def chrf_with_words(texts: Texts, lowercase: bool) -> Score:
    return _score(CHRF(word_order=2, lowercase=lowercase), texts)


def ter(texts: Texts, lowercase: bool) -> Score:
    asian = texts.language in ("zh", "ja")  # or a whole sentence would be one word
    return _score(TER(normalized=asian, asian_support=asian, case_sensitive=not lowercase), texts)


def _score(metric: Any, texts: Texts, for_sentences: Any = None) -> Score:
    # One list for each set of references, not one for each sentence: the other nesting scores without complaint.
    value = metric.corpus_score(texts.outputs, list(zip_longest(*texts.references))).score
    one = (for_sentences or metric).sentence_score
    pairs = list(zip(texts.outputs, texts.references, strict=True))
    return Score(value, str(metric.get_signature()), lambda: [one(*pair).score for pair in pairs])
