"""BLEU, chrF and TER, through sacreBLEU."""

import logging
from functools import cache
from importlib.util import find_spec
from itertools import zip_longest
from typing import Any

import numpy as np
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF
from sacrebleu.metrics.ter import TER

from raybench.metrics.scripts import WITHOUT_TOKENIZER, with_spaces
from raybench.metrics.texts import Score, Texts

BLEU_CHOICES = {"tokenize": list(BLEU.TOKENIZERS), "smooth": list(BLEU.SMOOTH_DEFAULTS)}
_MECAB = {"ja": ("MeCab", "char"), "ko": ("mecab_ko", "13a")}  # the module, and the tokenizer to use without it

log = logging.getLogger(__name__)


@cache
def usual_tokenizer(language: str | None) -> str:
    """Returns the name of the sacreBLEU tokenizer that suits a language."""
    if language in _MECAB:
        module, fallback = _MECAB[language]
        if find_spec(module):
            return f"{language}-mecab"
        log.warning(
            "BLEU for %s is usually tokenized by MeCab, and here by %s. For that, pip install 'sacrebleu[%s]'.",
            language,
            fallback,
            language,
        )
        return fallback
    if language == "zh":
        return "zh"
    return "char" if language in WITHOUT_TOKENIZER else "13a"


def bleu(texts: Texts, lowercase: bool, tokenize: str | None, smooth: str) -> Score:
    tokenize = tokenize or usual_tokenizer(texts.language)
    whole = BLEU(lowercase, force=True, tokenize=tokenize, smooth_method=smooth)
    return _score(whole, texts, BLEU(lowercase, force=True, tokenize=tokenize, effective_order=True))


def chrf(texts: Texts, lowercase: bool) -> Score:
    return _score(CHRF(lowercase=lowercase), texts)


def chrf_with_words(texts: Texts, lowercase: bool) -> Score:
    return _score_words(CHRF(word_order=2, lowercase=lowercase), texts)


def ter(texts: Texts, lowercase: bool) -> Score:
    asian = texts.language in ("zh", "ja")  # or a whole sentence would be one word
    return _score_words(TER(normalized=asian, asian_support=asian, case_sensitive=not lowercase), texts)


def _score_words(metric: Any, texts: Texts) -> Score:
    """Scores with a metric that finds words by spaces, which are first put into a script that has none."""
    if texts.language not in WITHOUT_TOKENIZER:
        return _score(metric, texts)
    outputs = [with_spaces(output) for output in texts.outputs]
    references = [[with_spaces(reference) for reference in row] for row in texts.references]
    result = _score(metric, texts._replace(outputs=outputs, references=references))
    return result._replace(signature=f"{result.signature}|words:characters")


def _score(metric: Any, texts: Texts, for_sentences: Any = None) -> Score:
    """Scores the corpus with a sacreBLEU metric. `for_sentences` replaces that metric for single examples."""
    # sacreBLEU wants one list for each set of references. Given one for each sentence, it silently scores nonsense.
    value = metric.corpus_score(texts.outputs, list(zip_longest(*texts.references))).score
    sentence_score = (for_sentences or metric).sentence_score
    pairs = list(zip(texts.outputs, texts.references, strict=True))
    return Score(
        value,
        str(metric.get_signature()),
        lambda: [sentence_score(*pair).score for pair in pairs],
        lambda: _pseudo_values(metric, texts, value),
    )


def _pseudo_values(metric: Any, texts: Texts, value: float) -> list[float]:
    """Scores the corpus without each example in turn, through the two methods that sacreBLEU's own bootstrap uses."""
    counts = np.array(metric._extract_corpus_statistics(texts.outputs, list(zip_longest(*texts.references))))
    without = [metric._compute_score_from_stats(rest).score for rest in (counts.sum(axis=0) - counts).tolist()]
    return [len(counts) * value - (len(counts) - 1) * score for score in without]
