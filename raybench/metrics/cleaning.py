"""Brings texts into the form in which every metric scores them. Text that needs none of this is left as it is."""

import unicodedata
from collections.abc import Callable, Sequence

import regex

from raybench.metrics import markers, scripts
from raybench.metrics.texts import Texts

UNWRITABLE = "⁇"  # what a pretrained model shows for a character that its vocabulary lacks

# The note that is added to a score's signature when a cleaning step has changed any text.
NFC = "unicode:nfc"
MARKERS = "markers:boundaries"
ZERO_WIDTH = "zwsp:space"
DOTTED_I = "lower:turkish"
NO_UNWRITABLE = "unwritable:dropped"

_UNSPACED = rf"[{scripts.UNSPACED}\p{{Tibetan}}]"
_ZERO_WIDTH_SPACES = regex.compile(rf"(?<={_UNSPACED})\u200b+|\u200b+(?={_UNSPACED})")

TextChange = Callable[[str], str]


def clean(texts: Texts, *, boundary: str, lowercases: bool) -> tuple[Texts, list[str]]:
    """Returns the texts for a metric, with their language, and a note for each step that changed any of them.

    `boundary` stands between two sentences in place of a marker. `lowercases` says that the metric ignores case.
    """
    notes: list[str] = []

    def apply(note: str, to_output: TextChange, to_reference: TextChange) -> None:
        nonlocal texts
        outputs = [to_output(output) for output in texts.outputs]
        references = [[to_reference(reference) for reference in row] for row in texts.references]
        if outputs != list(texts.outputs) or references != [list(row) for row in texts.references]:
            notes.append(note)
            texts = texts._replace(outputs=outputs, references=references)

    apply(NFC, _composed, _composed)
    apply(NO_UNWRITABLE, _without_unwritable, str)

    # The references alone decide about the tags that they hold, so that every model is scored against the same text.
    references = [reference for row in texts.references for reference in row]
    in_references = markers.markers_in(references)
    in_outputs = in_references | (markers.markers_in(texts.outputs) - markers.tags_in(references))
    apply(
        MARKERS,
        lambda output: markers.replace_markers(output, in_outputs, boundary),
        lambda reference: markers.replace_markers(reference, in_references, boundary),
    )
    apply(ZERO_WIDTH, _with_visible_spaces, _with_visible_spaces)

    language = scripts.language_of(texts.language, [row[0] for row in texts.references])
    if lowercases:
        apply(DOTTED_I, lambda text: scripts.lower_i(text, language), lambda text: scripts.lower_i(text, language))
    sources = None if texts.sources is None else _clean_sources(texts.sources, boundary)
    return texts._replace(language=language, sources=sources), notes


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _without_unwritable(text: str) -> str:
    """Removes the marks for unknown tokens, so that they earn no score."""
    if UNWRITABLE not in text:
        return text
    return str(regex.sub(rf"(?<!\S){UNWRITABLE}+(?: |$)|{UNWRITABLE}", "", text)).strip()


def _with_visible_spaces(text: str) -> str:
    """Turns into spaces the zero-width spaces that separate words in Khmer, Lao and Burmese."""
    return str(_ZERO_WIDTH_SPACES.sub(" ", text)) if "\u200b" in text else text


def _clean_sources(sources: Sequence[str], boundary: str) -> list[str]:
    found = markers.markers_in(sources)
    return [markers.replace_markers(_composed(source), found, boundary) for source in sources]
