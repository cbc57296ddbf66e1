"""Says which scores differ from those of raybench 0.1, so that a resumed experiment never compares the two."""

from collections.abc import Iterator, Sequence

import regex

from raybench.metrics import cleaning, scripts
from raybench.metrics.registry import LOSS, cleaned_for, metric_info
from raybench.metrics.texts import NEW_SENTENCE_ENDS, Texts
from raybench.spec.metric import Metric

_BY_NOTE = {
    cleaning.NFC: "canonically equal Unicode is now one text",
    cleaning.MARKERS: "sentence markers such as <n> and <t> are now boundaries, and no longer words",
    cleaning.ZERO_WIDTH: "a zero-width space in a script without spaces is now a space",
    cleaning.DOTTED_I: "İ and I are now lowercased as in Turkish",
}
_NO_SPACES = "text in a script without spaces is now cut into characters or syllables"
_PUNCTUATION = "the punctuation of scripts without spaces now ends sentences, and is no word"
_RECOGNIZED = "Turkish and Azerbaijani are now recognized by their letters, and no longer scored as English"
_KNOWN_BEFORE = ("th", "lo", "km", "my")  # the languages whose BLEU was always by characters


def changed_scores(metrics: Sequence[Metric], language: str | None, references: Sequence[str]) -> list[str]:
    """Returns a sentence for each correction that changes these metrics' scores against these references.

    `language` is the references' stated language. A correction that only a model's outputs call for can't be foreseen.
    """
    affected: dict[str, list[str]] = {}
    for metric in metrics:
        if metric.name != LOSS and references:
            for correction in _corrections(metric, language, references):
                affected.setdefault(correction, []).append(metric.name)
    return [f"The scores of {', '.join(names)} have changed: {correction}." for correction, names in affected.items()]


def _corrections(metric: Metric, stated: str | None, references: Sequence[str]) -> Iterator[str]:
    """Yields each correction that affects one metric. `stated` is the references' stated language."""
    texts, notes = cleaned_for(metric, Texts([""] * len(references), [[text] for text in references], stated))
    options = metric_info(metric).defaults | metric.options
    unicode_rouge = metric.name.startswith("rouge") and options.get("ascii") is False
    text = " ".join(references)

    for note in notes:
        # ROUGE always composed its text, and never read a zero-width space as part of a word.
        if not (unicode_rouge and note in (cleaning.NFC, cleaning.ZERO_WIDTH)):
            yield _BY_NOTE[note]

    by_characters = texts.language in scripts.WITHOUT_TOKENIZER
    if metric.name == "bleu" and options["tokenize"] is None and by_characters:
        stated_another = stated is not None and len(stated) == 2 and stated not in _KNOWN_BEFORE
        if texts.language not in _KNOWN_BEFORE or stated_another:
            yield _NO_SPACES
    if metric.name in ("chrf++", "ter") and by_characters:
        yield _NO_SPACES
    if metric.name == "meteor" and regex.search(rf"[\p{{Tibetan}}{scripts.RARE_UNSPACED}]", text):
        yield _NO_SPACES
    if unicode_rouge and regex.search(rf"[{scripts.RARE_UNSPACED}]", text):
        yield _NO_SPACES

    counted_as_words = unicode_rouge and regex.search(rf"(?V1)[{scripts.UNSPACED_PUNCTUATION}]", text)
    ends_sentences = metric.name == "rougeLsum" and options["split"] and regex.search(f"[{NEW_SENTENCE_ENDS}]", text)
    if counted_as_words or ends_sentences:
        yield _PUNCTUATION

    stemmed = metric.name == "meteor" or (unicode_rouge and options["stem"])
    default_model = metric.name == "bertscore" and options["model"] is None
    if stated is None and texts.language in scripts.DOTLESS_I and (stemmed or default_model):
        yield _RECOGNIZED
