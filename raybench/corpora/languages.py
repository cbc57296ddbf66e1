"""Identifies language labels: `de`, `deu`, `ger`, `deu_Latn`, `de_CH` and `German (de-DE)` are all German.

langcodes parses the BCP 47 tags. pycountry gives ISO 639's English names, which become part of a model's prefix.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import langcodes
import pycountry

# ISO 639 knows these by other names, or gives the two-letter code to the macrolanguage alone.
_COMMON = {
    **{"greek": "el", "malay": "ms", "nepali": "ne", "swahili": "sw", "farsi": "fa", "mandarin": "zh"},
    **{"deutsch": "de", "englisch": "en", "cmn": "zh", "arb": "ar", "pes": "fa", "swh": "sw", "zsm": "ms"},
    **{"npi": "ne", "lvs": "lv", "ekk": "et", "khk": "mn", "uzn": "uz", "azj": "az", "als": "sq", "ory": "or"},
    **{"cantonese": "yue", "iw": "he", "simplified chinese": "zh-Hans", "traditional chinese": "zh-Hant"},
    **{"brazilian portuguese": "pt-BR", "american english": "en-US", "british english": "en-GB"},
}
# Most three-letter words are the code of some rare language. These have no shorter code, and aren't ordinary words.
_THREE_LETTERS = {"ceb", "ckb", "dsb", "fil", "gsw", "haw", "hsb", "nds", "yue"}
# These are taken for locales even in lower case, although `pt-br` could also mean Portuguese to Breton.
_LOCALES = {"ar-sa", "de-ch", "et-ee", "fr-be", "fr-ca", "fr-ch", "it-ch", "ko-kr", "ms-my", "nl-be", "pt-br"}
_LOCALES |= {"sl-si", "sv-se", "zh-sg", "zh-tw", "zh-hk", "de-at", "en-au", "en-gb", "en-nz", "es-mx", "pt-pt"}
_DESCRIBED = {"simplified": "Hans", "traditional": "Hant", "latin": "Latn", "cyrillic": "Cyrl", "latin america": "419"}
# These words may stand beside a language in the name of a field that holds text, as in `text_de`.
_FOR_TEXT = {
    *("text", "texts", "txt", "sentence", "sentences", "sent", "segment", "phrase", "phrases", "words", "in"),
    *("source", "src", "target", "tgt", "trg", "input", "output", "original", "translation", "reference"),
    *("summary", "article", "document", "tokens"),
}
_SCRIPT = r"[_-](?!Text|Test|Data|Sent)[A-Z][a-z]{3}"
_REGION = r"[_-](?:[A-Z]{2}|419)"
# A word of a file's or column's name, with its script and region.
WORD = re.compile(rf"[A-Za-z]{{2,3}}(?:{_SCRIPT}{_REGION}|{_SCRIPT}|{_REGION})(?![A-Za-z])|[A-Za-z][A-Za-z0-9]*")


class Language(NamedTuple):
    """A language's ISO 639 code and English name, without a script or region."""

    code: str  # two letters, if the language has them
    name: str


class _Tag(NamedTuple):
    language: Language
    script: str | None = None
    region: str | None = None
    variants: tuple[str, ...] = ()  # as in ca-valencia


def identify(label: str) -> Language | None:
    """Returns the language that a label names, whatever its script or region. `src` and `text` name none."""
    tag = _parse(label)
    return tag.language if tag else None


def variant_of(label: str) -> str:
    """Returns what a label says beyond its language, in BCP 47's spelling: `CH` for `de_ch`, and "" for `de`."""
    tag = _parse(label)
    return "-".join(filter(None, (tag.script, tag.region, *tag.variants))) if tag else ""


def differ_in_script(labels: Iterable[str]) -> bool:
    """Tells whether labels are for more than one script, as `zh-Hans` and `zh-TW` are. A bare `zh` fits any."""
    tags = filter(None, map(_parse, labels))
    return len({_likely(tag).script for tag in tags if tag.script or tag.region}) > 1


@lru_cache(maxsize=4096)
def _parse(label: str) -> _Tag | None:
    label = label.strip()
    described = re.fullmatch(r"(.+?) ?[(\[](.+)[)\]]", label)
    if described:
        return _parse_described(described[1], described[2])
    label = _COMMON.get(label.lower(), label)
    entry = _iso_entry(label)
    if entry:
        return _Tag(entry) if len(entry.code) == 2 or entry.code in _THREE_LETTERS else None
    subtags = re.fullmatch(r"([A-Za-z]+)[_-]([\w-]+)", label, re.ASCII)
    if not subtags or subtags[1].lower() in _FOR_TEXT:
        return None
    language = _iso_entry(_COMMON.get(subtags[1].lower(), subtags[1]))
    tag = _with_subtags(language, subtags[2]) if language else None
    return tag if tag and _is_plausible(tag, label) else None


def _iso_entry(word: str) -> Language | None:
    for field in ("alpha_2", "alpha_3", "bibliographic", "name"):
        entry = pycountry.languages.get(**{field: word})
        if entry:
            name = re.sub(r" \(.*\)", "", entry.name).removeprefix("Modern ")
            return Language(getattr(entry, "alpha_2", entry.alpha_3), name)
    return None


def _with_subtags(language: Language, subtags: str) -> _Tag | None:
    try:
        parsed = langcodes.Language.get(f"{language.code}-{subtags}", normalize=False)
    except langcodes.tag_parser.LanguageTagError:
        return None
    variants = tuple(parsed.variants or ())
    # Any long word has the form of a variant, so `de_score` would be one.
    if parsed.extlangs or parsed.extensions or set(variants) - {"valencia", "1901", "1996", "tarask", "polyton"}:
        return None
    if parsed.script and not pycountry.scripts.get(alpha_4=parsed.script):
        return None
    if parsed.territory and parsed.territory.isdigit() and parsed.territory not in ("419", "150"):
        return None
    return _Tag(language, parsed.script, parsed.territory, variants)


def _is_plausible(tag: _Tag, label: str) -> bool:
    """Tells a tag from a name that only has its form, such as `en_ID`, `doc_NO`, `is_ok` or `en_de`."""
    if tag.script:
        return True
    code = tag.language.code
    if tag.region in ("ID", "NO") or (len(code) == 3 and code not in _THREE_LETTERS):
        return tag.region == _likely(tag._replace(region=None)).territory
    first, _, second = label.partition("_")
    if not (tag.region and second.islower()) or f"{first}-{second}".lower() in _LOCALES:
        return True
    return tag.region == _likely(tag._replace(region=None)).territory and not _is_a_direction(first, second)


def _parse_described(name: str, description: str) -> _Tag | None:
    """Parses `English (en-US)`, `English (US)`, `Portuguese (Brazil)` and `Chinese (Simplified)`."""
    outer, inner = _parse(name), _parse(description)
    if not outer:
        return None
    if inner and _same_language(inner.language, outer.language):
        return inner if variant_of(description) else outer
    subtags = []
    for words in map(str.strip, description.split(",")):
        country = pycountry.countries.get(name=words) or pycountry.countries.get(common_name=words)
        subtag = country.alpha_2 if country else _DESCRIBED.get(words.lower(), words)
        if subtag in ("MT", "ID"):  # a machine translation, or a row's id
            return None
        subtags.append(subtag)
    return _with_subtags(outer.language, "-".join(subtags))


@lru_cache(maxsize=4096)
def _likely(tag: _Tag) -> langcodes.Language:
    """Returns the tag with its likeliest script and region filled in."""
    return langcodes.Language.make(tag.language.code, script=tag.script, territory=tag.region).maximize()


def _same_language(one: Language, other: Language) -> bool:
    return one == other or {one.code, other.code} == {"no", "nb"}  # Norwegian is Bokmål, unless it says otherwise


def of_field(field: str | None) -> Language | None:
    """Returns the language of `de`, `translation.de`, `text_de` or `German sentence`."""
    return identify(word_in(field or "") or "")


@lru_cache(maxsize=4096)
def word_in(field: str) -> str | None:
    """Returns the label of a field's language. `de_score` and `doc_id` have none, since they hold no text."""
    last = field.rpartition(".")[2].strip()
    if identify(last):
        return last
    words = [word for word in re.findall(r"[A-Za-z][A-Za-z0-9]*|419", last) if word.lower() not in _FOR_TEXT]
    label = "_".join(words)
    if label not in last:
        label = "-".join(words)
    if label not in last or label.lower() in ("id", "no"):
        return None
    return label if identify(label) else None


def directions_in(name: str) -> list[re.Match[str]]:
    """Finds each `de-en` or `eng_fra` in a file's name. A match's groups are the direction and its two codes."""
    found = re.finditer(r"(?<![A-Za-z])(?=(([a-z]{2,3})[_-]([a-z]{2,3}))(?![A-Za-z]))", name)
    return [match for match in found if _is_a_direction(match[2], match[3])]


def _is_a_direction(first: str, second: str) -> bool:
    source, target = identify(first), identify(second)
    return bool(source and target and source != target) and f"{first}-{second}".lower() not in _LOCALES


def matches(label: str, wanted: str) -> bool:
    """Tells whether a label is the wanted language. A script or region that was asked for must match."""
    if label.lower() == wanted.lower():
        return True
    found, asked = _parse(label), _parse(wanted)
    if not (found and asked and _same_language(found.language, asked.language)):
        return False
    if asked.script and asked.script != _likely(found).script:  # zh-TW is written in Hant
        return False
    return asked.region in (None, found.region) and asked.variants in ((), found.variants)
