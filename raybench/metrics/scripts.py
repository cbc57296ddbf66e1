"""What scoring has to know of languages and scripts: which have no spaces, and which have a dotless i."""

from collections.abc import Sequence

import regex

# The patterns in capitals are the insides of character classes.
_SOUTHEAST_ASIAN = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
RARE_UNSPACED = r"\p{Tai_Tham}\p{Tai_Le}\p{New_Tai_Lue}\p{Tai_Viet}\p{Javanese}\p{Balinese}\p{Yi}"
UNSPACED = rf"\p{{Han}}\p{{Hiragana}}\p{{Katakana}}{_SOUTHEAST_ASIAN}{RARE_UNSPACED}"
# Punctuation that Unicode files under these scripts. Burmese's other signs, such as ၏, stand for words.
UNSPACED_PUNCTUATION = rf"[[{UNSPACED}]&&\p{{P}}]--[၌-၏]"

_OTHER_UNSPACED = "und-unspaced"  # stands for the language of a text in one of the rare scripts
# The languages without spaces for which sacreBLEU has no tokenizer.
WITHOUT_TOKENIZER = ("th", "lo", "km", "my", "bo", "dz", _OTHER_UNSPACED)
DOTLESS_I = ("tr", "az", "crh", "gag")

# Each language's script, and the share of the letters that tells it. Japanese has Han too, so it comes first.
_SCRIPTS = {
    "ja": (r"\p{Hiragana}\p{Katakana}", 0.1),
    "zh": (r"\p{Han}", 0.3),
    "ko": (r"\p{Hangul}", 0.3),
    "th": (r"\p{Thai}", 0.3),
    "lo": (r"\p{Lao}", 0.3),
    "km": (r"\p{Khmer}", 0.3),
    "my": (r"\p{Myanmar}", 0.3),
    "bo": (r"\p{Tibetan}", 0.3),
    _OTHER_UNSPACED: (RARE_UNSPACED, 0.3),
    "und": (r"\p{L}--\p{Latin}", 0.5),  # undetermined, but not English
}
_TURKISH_LETTER = regex.compile(r"[ıİğĞşŞəƏ]")
# Signs of the languages that share some of those letters: Romanian, Kurdish, and English with Turkish names.
_NOT_TURKISH = regex.compile(r"(?i).*[ăţțê].*|şi|the|and|of|with|was|is|to|in|for")
_TIBETAN_SEPARATORS = regex.compile(r"[་༌]")  # the tsheg, between syllables
_UNIT = regex.compile(rf"(?V1)[{UNSPACED}]\p{{M}}*|[\p{{Tibetan}}&&\p{{P}}]")


def language_of(stated: str | None, references: Sequence[str]) -> str | None:
    """Returns the language as which texts are scored: the stated one, without its script or region.

    If that is unknown or rare, the references' letters may call for another's treatment, as Cantonese's do. A script
    without spaces gets its treatment in any language, as when Pali is written in Thai letters.
    """
    code = stated.replace("_", "-").partition("-")[0].lower() if stated else None
    if code in WITHOUT_TOKENIZER or code in DOTLESS_I:
        return code
    text = " ".join(references)
    shown = None if text.isascii() else _language_by_script(text)
    if code and len(code) == 2 and shown not in WITHOUT_TOKENIZER:
        return code
    return shown or code or _turkish_or_azerbaijani(text)


def _language_by_script(text: str) -> str | None:
    letters = len(regex.sub(r"\P{L}+", "", text))
    for language, (script, share) in _SCRIPTS.items():
        if len(regex.sub(rf"(?V1)[^[{script}]]+", "", text)) > share * letters:
            return language
    return None


def _turkish_or_azerbaijani(text: str) -> str | None:
    if not _TURKISH_LETTER.search(text):
        return None
    words = regex.findall(r"\p{L}+", text)
    turkish = sum(bool(_TURKISH_LETTER.search(word)) for word in words)
    others = sum(bool(_NOT_TURKISH.fullmatch(word)) for word in words)
    if turkish < 0.15 * len(words) or turkish <= 2 * others:
        return None
    return "az" if text.lower().count("ə") > 0.1 * len(words) else "tr"


def lower_i(text: str, language: str | None) -> str:
    """Lowers İ and I as Turkish does, where `str.lower` would give i with a second dot, and i for ı."""
    if language in DOTLESS_I or language is None:
        text = text.replace("İ", "i").replace("i\u0307", "i")
    return text.replace("I", "ı") if language in DOTLESS_I else text


def with_spaces(text: str) -> str:
    """Puts spaces around each character, with its marks, of a script that has none. Tibetan is cut into syllables."""
    return str(_UNIT.sub(r" \g<0> ", _TIBETAN_SEPARATORS.sub(" ", text)))
