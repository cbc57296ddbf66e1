"""Language codes: `de`, `deu`, `ger`, `deu_Latn`, `de-CH` and `German` are one language."""

import re
from functools import lru_cache
from typing import NamedTuple

import pycountry

# ISO 639 knows these by other names, or gives the two-letter code to the macrolanguage alone.
_COMMON = {
    **{"greek": "el", "malay": "ms", "nepali": "ne", "swahili": "sw", "farsi": "fa", "mandarin": "zh"},
    **{"deutsch": "de", "englisch": "en", "cmn": "zh", "arb": "ar", "pes": "fa", "swh": "sw", "zsm": "ms"},
    **{"npi": "ne", "lvs": "lv", "ekk": "et", "khk": "mn", "uzn": "uz", "azj": "az", "als": "sq", "ory": "or"},
}
_FOR_TEXT = {
    *("text", "texts", "txt", "sentence", "sentences", "sent", "segment", "phrase", "phrases", "words", "in"),
    *("source", "src", "target", "tgt", "trg", "input", "output", "original", "translation", "reference"),
    *("summary", "article", "document"),
}
# A word of a file's or column's name, with its script or region.
WORD = re.compile(
    r"[A-Za-z]{2,3}[_-](?:(?!Text|Test|Data|Sent)[A-Z][a-z]{3}|[A-Z]{2})(?![A-Za-z])|[A-Za-z][A-Za-z0-9]*"
)


class Language(NamedTuple):
    code: str  # two letters, if the language has them
    name: str


@lru_cache(maxsize=4096)
def identify(label: str) -> Language | None:
    """The language that a label names. Columns such as `src` and `text` name none."""
    match = re.fullmatch(r"([A-Za-z]+)(?:[_-]([A-Z][a-z]{3})|[_-](?!ID|NO)[A-Z]{2}|-[a-z]{2})?", label.strip())
    if not match:
        return None
    word, script = match.groups()
    for field in ("alpha_2", "alpha_3", "bibliographic", "name"):
        entry = pycountry.languages.get(**{field: _COMMON.get(word.lower(), word)})
        # Most three-letter words are the code of some rare language: believe those only with a script.
        if entry and (hasattr(entry, "alpha_2") or script):
            name = re.sub(r" \(.*\)", "", entry.name).removeprefix("Modern ")
            return Language(getattr(entry, "alpha_2", entry.alpha_3), name)
    return None


def of_field(field: str | None) -> Language | None:
    """The language of `de`, `translation.de`, `text_de` or `German sentence`."""
    return identify(word_in(field or "") or "")


def word_in(field: str) -> str | None:
    """The word that names a field's language. `de_score` and `doc_id` have none, since they hold no text."""
    last = field.rpartition(".")[2].strip()
    words = [word for word in WORD.findall(last) if word.lower() not in _FOR_TEXT]
    if identify(last):
        return last
    return words[0] if len(words) == 1 and words[0].lower() not in ("id", "no") and identify(words[0]) else None


def directions_in(name: str) -> list[re.Match[str]]:
    """Each `de-en` or `eng_fra` in a file's name."""
    found = re.finditer(r"(?<![A-Za-z])(?=(([a-z]{2,3})[_-]([a-z]{2,3}))(?![A-Za-z]))", name)
    return [match for match in found if identify(match[2]) and identify(match[3]) not in (None, identify(match[2]))]


def matches(label: str, wanted: str) -> bool:
    """Whether a file's language label is the wanted one. A script or region that was asked for must match."""
    if label.lower() == wanted.lower():
        return True
    language = identify(wanted)
    return wanted.isalpha() and language is not None and identify(label) == language
