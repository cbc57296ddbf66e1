"""Parses XML, and reads the segments of IWSLT's and WMT's test sets. No entity is ever expanded or fetched."""

import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from raybench.corpora.formats.inline_codes import plain_text
from raybench.corpora.formats.units import LanguageText
from raybench.corpora.text import TextFile, blocks, first_bytes, open_decompressed
from raybench.errors import BadInput

XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"

Tag = tuple[str, dict[str, str], LanguageText]  # An element's name, its attributes and its text.


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turns the XML parser's errors into `BadInput`."""
    try:
        yield
    except DefusedXmlException:
        raise BadInput(f"{path} declares XML entities, which are never expanded. Write their text out.") from None
    except (ElementTree.ParseError, ValueError, LookupError, RecursionError) as error:
        raise BadInput(f"{path} is not well-formed XML: {error}. Fix it there.") from None


def name_of(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def root_name(path: Path) -> str:
    """Returns the name of the first element, which tells what kind of XML a file is, even if it is broken."""
    start = first_bytes(path, 2**14).replace(b"\0", b"")  # UTF-16 has a NUL beside each ASCII letter
    names = re.findall(rb"(?s)<!--.*?-->|<([A-Za-z][\w.-]*)", start)
    return next((name.decode() for name in names if name), "")


def elements(path: Path, names: Collection[str]) -> Iterator[tuple[Element, list[Element]]]:
    """Yields each element with one of the names, and its ancestors from the root down. Only one is held in memory."""
    for _ in blocks(path):
        pass  # this refuses a file that is damaged or unpacks without bound
    ancestors: list[Element] = []
    with open_decompressed(path) as file, parsing(path):
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            if event == "start":
                ancestors.append(element)
                continue
            ancestors.pop()
            if ancestors and name_of(element) in names:
                yield element, ancestors
                ancestors[-1].remove(element)


def segments(file: TextFile) -> dict[str, list[LanguageText]]:
    """Returns the texts by document and number. A segment has one for each translator, whom `sysid` names."""
    found: dict[str, list[LanguageText]] = {}
    seen: Counter[tuple[str, str]] = Counter()
    document = translator = ""
    for name, attributes, text in _sgml(file) if ".sgm" in file.path.name.lower() else _xml(file):
        if name == "refset":
            translator = attributes.get("refid", "")
        elif name == "doc":
            document = attributes.get("docid") or attributes.get("id", "")
            translator = attributes.get("sysid", translator)
        elif name == "seg":
            label = f"segment {attributes.get('id', '')} of document {document}"
            seen[translator, label] += 1
            repeats = seen[translator, label]
            found.setdefault(f"{label} ({repeats})" if repeats > 1 else label, []).append(text)
    if not found:
        raise BadInput(
            f"{file.path} has no <seg> elements. The XML that can be read is IWSLT's, WMT's, TMX and XLIFF. "
            "Export the pairs as one of those, or as CSV."
        )
    return found


def _xml(file: TextFile) -> Iterator[Tag]:
    # The makers' files leave some ampersands bare.
    escaped = re.sub(r"(?s)(<!\[CDATA\[.*?]]>)|&(?!#?\w+;)", lambda match: match[1] or "&amp;", file.whole())
    with parsing(file.path):
        for element in ElementTree.parse(io.StringIO(escaped.lstrip())).iter():
            name = name_of(element)
            text = LanguageText("", *plain_text(element)) if name == "seg" else LanguageText("", "")
            yield name, element.attrib, text


def _sgml(file: TextFile) -> Iterator[Tag]:
    """Yields the tags of WMT's SGML. Unlike in XML, a segment's text isn't escaped, and its end tag may be missing."""
    _, *pieces = re.split(r"(?i)<(doc|seg)((?:\s[^<>]*)?)>", file.whole())
    for name, attributes, rest in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        found = re.findall(r"""(\w+)\s*=\s*("[^"]*"|'[^']*'|\S+)""", attributes)
        text, *after_end_tag = re.split(r"(?i)</seg>", rest)
        if not after_end_tag:
            text = re.split(r"(?im)^\s*</?(?:p|hl|h1|doc|srcset|refset)>", text)[0]
        yield name.lower(), {key.lower(): value.strip("\"'") for key, value in found}, LanguageText("", text)
