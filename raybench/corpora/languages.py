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
# A word of a file's or column's name, with its script or region.
WORD = re.compile(
    r"[A-Za-z]{2,3}[_-](?:(?!Text|Test|Data|Sent)[A-Z][a-z]{3}|[A-Z]{2})(?![A-Za-z])|[A-Za-z][A-Za-z0-9]*"
)


class Language(NamedTuple):
    code: str  # two letters, if the language has them
    code3: str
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
            return Language(getattr(entry, "alpha_2", entry.alpha_3), entry.alpha_3, name)
    return None


def of_field(field: str | None) -> Language | None:
    """The language of `de`, `translation.de`, `text_de` or `German sentence`."""
    last = (field or "").rpartition(".")[2]
    named = {identify(word) for word in WORD.findall(last) if word.lower() not in ("id", "no", "to", "my")} - {None}
    return identify(last) or (named.pop() if len(named) == 1 else None)


def matches(label: str, wanted: str) -> bool:
    """Whether a file's language label is the wanted one. A script or region that was asked for must match."""
    if label.lower() == wanted.lower():
        return True
    language = identify(wanted)
    return wanted.isalpha() and language is not None and identify(label) == language
