"""Finds the marks that corpora and models put between sentences, such as `<n>` and `<t> ... </t>`.

The same letters can be real text: `<s>` and `<q>` are HTML, and `<n>` is a placeholder in "Retry <n> times". So each
text shows how it uses a tag, and the texts of a test set decide together what the tag is. It is a marker if at least
half of the texts that hold it use it as one, or if nearly all of a large set hold it.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from enum import Enum

import regex

from raybench.metrics.scripts import UNSPACED

_SPECIAL = "special"  # the tokens of tokenizers and summarizers, which are never anything else
_TAGS = {
    "n": regex.compile(r"<n>"),
    "nl": regex.compile(r"<(?i:nl|newline)>"),
    "q": regex.compile(r"</?q>"),
    "s": regex.compile(r"</?[sS]>"),
    "t": regex.compile(r"</?t>"),
    _SPECIAL: regex.compile(
        r"<(?i:sep|s_sep|bos|sos|eos|eop|pad|\|endoftext\|)>|\[(?:X_SEP|SEP|CLS)\]|\bNEWLINE_CHAR\b"
    ),
}
_ENDS_A_SENTENCE = regex.compile(r"(?:\p{Sentence_Terminal}|[…។།])[\s\"'”’“»)\]]*$")
_ENDS_A_PHRASE = regex.compile(rf"(?V1)\s\S*[\w--[{UNSPACED}]]{{2}}[\"'”’)%]?$")
_STARTS_A_PHRASE = regex.compile(rf"(?V1)[\"'“‘(]?[\w--[{UNSPACED}\p{{Hangul}}]]\S*\s")
_MANY = 20  # among this many texts or more, a tag that nine in ten hold is a marker, wherever it stands


class _MarkerRole(Enum):
    """How one text uses a tag."""

    MARKER = "marker"
    MARKUP = "markup"
    UNCLEAR = "unclear"


def tags_in(texts: Iterable[str]) -> set[str]:
    """Returns the names of the tags that the texts hold, as markers or as real text."""
    joined = "\n".join(texts)
    return {name for name, pattern in _TAGS.items() if pattern.search(joined)}


def markers_in(texts: Sequence[str]) -> set[str]:
    """Returns the names of the tags with which these texts mark their sentences."""
    found = set()
    for name in tags_in(texts):
        uses = Counter(_role_in(name, text) for text in texts if _TAGS[name].search(text))
        mostly_markers = 2 * uses[_MarkerRole.MARKER] >= uses.total()
        everywhere = len(texts) >= _MANY and uses[_MarkerRole.MARKER] + uses[_MarkerRole.UNCLEAR] >= 0.9 * len(texts)
        if mostly_markers or everywhere:
            found.add(name)
    return found


def replace_markers(text: str, markers: Collection[str], boundary: str) -> str:
    """Puts one `boundary` in place of the markers between two sentences, and drops those at the text's ends."""
    present = [
        name for name in sorted(markers) if _TAGS[name].search(text) and _role_in(name, text) != _MarkerRole.MARKUP
    ]
    if not present:
        return text
    sentences = regex.split("|".join(_TAGS[name].pattern for name in present), text)
    return boundary.join(sentence.strip() for sentence in sentences if sentence.strip())


def _role_in(name: str, text: str) -> _MarkerRole:
    """Returns the role that the tag `name` has in one text."""
    if name == _SPECIAL:
        return _MarkerRole.MARKER
    text = _TAGS[_SPECIAL].sub(" ", text).strip()
    tags = _TAGS[name].findall(text)
    pieces = _TAGS[name].split(text)  # one more than there are tags
    closing = [tag.startswith("</") for tag in tags]
    if not any(closing):
        opens_a_cut_text = name == "t" and text.startswith("<t> ")
        separates = any(map(_between_sentences, pieces, pieces[1:]))
        return _MarkerRole.MARKER if opens_a_cut_text or separates else _MarkerRole.UNCLEAR
    if name == "q":
        return _MarkerRole.MARKUP
    if closing != [False, True] * (len(tags) // 2):
        return _MarkerRole.MARKER  # markup comes in pairs, and an end token or an output that was cut off doesn't

    inside, outside = pieces[1::2], pieces[::2]
    spaced = all(piece[:1].isspace() and piece[-1:].isspace() for piece in inside)
    if any(piece.strip() for piece in outside):
        return _MarkerRole.UNCLEAR if spaced else _MarkerRole.MARKUP
    whole_sentences = len(inside) > 1 or _ENDS_A_SENTENCE.search(inside[0])
    return _MarkerRole.MARKER if name == "t" or spaced or whole_sentences else _MarkerRole.UNCLEAR


def _between_sentences(before: str, after: str) -> bool:
    """Tells whether a tag between these two pieces of a text separates sentences."""
    before = before[-200:]
    if _ENDS_A_SENTENCE.search(before):
        starts_the_next = regex.match(r" \p{Ll}", after) and before != before.lower() and not before.endswith(" . ")
        return not starts_the_next  # as the placeholder in "Done. <n> files were copied."
    return bool(_ENDS_A_PHRASE.search(before) and _STARTS_A_PHRASE.match(after))
