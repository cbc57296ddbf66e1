"""Language codes: `de`, `deu`, `ger`, `deu_Latn`, `de-CH` and `German` are one language."""

import re
from typing import NamedTuple

import pycountry


class Language(NamedTuple):
    code: str  # two letters, if the language has them
    code3: str
    name: str


def identify(label: str) -> Language | None:
    """The language that a label names. Columns such as `src` and `text` name none."""
    match = re.fullmatch(r"([A-Za-z]+)(?:[_-]([A-Z][a-z]{3})|[_-][A-Z]{2})?", label)
    if not match:
        return None
    word, script = match.groups()
    for field in ("alpha_2", "alpha_3", "bibliographic", "name"):
        entry = pycountry.languages.get(**{field: word})
        # Most three-letter words are the code of some rare language: believe those only with a script.
        if entry and (hasattr(entry, "alpha_2") or script):
            name = re.sub(r" \(.*\)", "", entry.name).removeprefix("Modern ")
            return Language(getattr(entry, "alpha_2", entry.alpha_3), entry.alpha_3, name)
    return None


def matches(label: str, wanted: str) -> bool:
    """Whether a file's language label is the wanted one. A script or region that was asked for must match."""
    if label.lower() == wanted.lower():
        return True
    language = identify(wanted)
    return wanted.isalpha() and language is not None and identify(label) == language
