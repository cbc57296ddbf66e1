"""BLEU and chrF, through sacreBLEU."""

from typing import Any

# Languages written without spaces. sacreBLEU's own choice for Japanese needs MeCab.
_TOKENIZERS = {"zh": "zh"} | dict.fromkeys(("ja", "th", "lo", "km", "my"), "char")


def bleu(outputs: list[str], references: list[str], language: str | None, lowercase: bool) -> tuple[float, str]:
    from sacrebleu.metrics.bleu import BLEU

    tokenizer = _TOKENIZERS.get(language or "", "13a")
    return _score(BLEU(lowercase=lowercase, tokenize=tokenizer, force=True), outputs, references)


def chrf(outputs: list[str], references: list[str], language: str | None, lowercase: bool) -> tuple[float, str]:
    from sacrebleu.metrics.chrf import CHRF

    return _score(CHRF(lowercase=lowercase), outputs, references)


def _score(metric: Any, outputs: list[str], references: list[str]) -> tuple[float, str]:
    # One list for each set of references, not one for each sentence: the other nesting scores without complaint.
    return metric.corpus_score(outputs, [references]).score, str(metric.get_signature())
