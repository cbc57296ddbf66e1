"""Turns a segment of TMX or XLIFF into plain text.

An inline code stands for something in the translated document. A placeholder such as `{0}` is kept, a break becomes a
space, and formatting is taken out.
"""

import html
import re
from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

FORMATTING_REMOVED = "formatting codes were taken out of its text"
PLACEHOLDER_REMOVED = "a placeholder with no text of its own was taken out"

# What a code leaves behind, until its neighbours are known. XML can hold none of these characters.
_BREAK = "\x01"  # It separates words.
_STYLE = "\x02"  # It may stand inside a word.
_UNKNOWN_STYLE = "\x03"  # It separates words only where a capital letter starts a new one.
_OBJECT = "\x04"  # It is a picture or a variable, and so separates words.
_MARKS = re.compile(r"[\x01-\x04]")

_PAIRED = ("bpt", "ept", "it", "bx", "ex", "sc", "ec")
_STANDALONE = ("ph", "x", "ut")
_BREAKS = re.compile(r"(?i)br|lb|pb|cb|p|div|li|[uod]l|d[dt]|t[dhr]|table|h[1-6r]|tab|par|line|cell|blockquote")
_STYLES = re.compile(r"(?i)[abius]|em|strong|span|font|su[bp]|small|code|mark|wbr|cf|bold|italic|underlined?|u?link")
_TAG = re.compile(r"</?([A-Za-z][\w:.-]*)[^<>]*>")
_RTF = re.compile(r"\{?(\\[a-z]+-?\d* ?)+\}?|[{}]")


def plain_text(segment: Element, original_data: Mapping[str, str] | None = None) -> tuple[str, set[str]]:
    """Returns the text, and the reasons for which it was changed. XLIFF 2 keeps its codes in `original_data`."""
    if not len(segment):
        return segment.text or "", set()
    text = "".join(_pieces(segment, original_data or {}))
    changes = {PLACEHOLDER_REMOVED if mark == _OBJECT else FORMATTING_REMOVED for mark in _MARKS.findall(text)}
    return re.sub(r"[ \x01-\x04]+", _close_gap, text), changes


def _pieces(parent: Element, original_data: Mapping[str, str]) -> Iterator[str]:
    """Yields an element's text in pieces, with a mark or a placeholder for each inline code."""
    yield parent.text or ""
    for child in parent:
        name = child.tag.rpartition("}")[2]
        if name in _STANDALONE:
            yield _standalone(child, _native_code(child, original_data))
        elif name in _PAIRED:
            yield _paired(child, _native_code(child, original_data))
        elif name == "cp":
            yield _BREAK  # It is a control character.
        elif child.get("mtype") == "x-sdl-deleted":
            yield _STYLE  # It is a tracked deletion.
        elif name in ("mrk", "sm", "em"):
            yield from _pieces(child, original_data)
        else:
            code = original_data.get(child.get("dataRefStart", "")) or child.get("dispStart") or f"<{name}>"
            mark = _paired(child, code)
            yield mark
            yield from _pieces(child, original_data)
            yield mark
        yield child.tail or ""


def _native_code(code: Element, original_data: Mapping[str, str]) -> str:
    """Returns what the document had in the code's place, without the text of a footnote or a title inside it."""
    content = (code.text or "") + "".join(child.tail or "" for child in code)
    stated = code.get("equiv-text") or code.get("equiv") or code.get("disp")
    return content or original_data.get(code.get("dataRef", "")) or stated or ""


def _mark_of(names: list[str]) -> str | None:
    """Returns the mark for tags or types with these names, if they are known."""
    names = [name.rpartition(":")[2].removeprefix("x-").removeprefix("html-") for name in names]
    if any(map(_BREAKS.fullmatch, names)):
        return _BREAK
    return _STYLE if names and all(map(_STYLES.fullmatch, names)) else None


def _stated_mark(code: Element) -> str | None:
    """Returns the mark for the type that a code's attributes give, if that is known."""
    return _mark_of([code.attrib[key] for key in ("ctype", "subType", "type") if key in code.attrib][:1])


def _paired(code: Element, native: str) -> str:
    """Returns the mark for a code that opens or closes a span."""
    names = _TAG.findall(native) or re.findall(r"\\([a-z]+)", native)
    return _mark_of(names) or _stated_mark(code) or _UNKNOWN_STYLE


def _standalone(code: Element, native: str) -> str:
    """Returns what stands in for a code with no span: a mark, or the placeholder's own text."""
    if re.fullmatch(r"(\s|\\[nrt~])+", html.unescape(native)):
        return f" {_BREAK}"  # It stays a space even before punctuation, as French needs.
    if _stated_mark(code) == _BREAK:
        return _BREAK
    if not native:
        return _stated_mark(code) or _OBJECT
    if _RTF.fullmatch(native):
        return _mark_of(re.findall(r"\\([a-z]+)", native)) or _OBJECT
    return html.unescape(_TAG.sub(lambda tag: _mark_of([tag[1]]) or _OBJECT, native))


def _close_gap(gap: re.Match[str]) -> str:
    """Decides whether a run of marks and spaces is one space or none."""
    if not _MARKS.search(gap[0]):
        return gap[0]
    before = gap.string[gap.start() - 1 : gap.start()]
    after = gap.string[gap.end() : gap.end() + 1]
    if " " in gap[0]:
        return " "
    if not (before.strip() and after.strip()) or before in "([" or after in ".,;:!?)]":
        return ""
    if _BREAK in gap[0] or _OBJECT in gap[0]:
        return " "
    starts_a_word = after.isupper() and (before.islower() or before in ".,;:!?")
    return " " if _UNKNOWN_STYLE in gap[0] and starts_a_word else ""
