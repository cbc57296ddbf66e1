"""TMX, and the XML and SGML of IWSLT's and WMT's test sets. No entity is ever expanded or fetched."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from raybench.corpora import limits
from raybench.corpora.fields import Records
from raybench.corpora.parts import Wanted
from raybench.corpora.text import TextFile, opened
from raybench.errors import BadInput

_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_CODES = ("bpt", "ept", "ph", "it", "ut")  # these hold the original file's formatting, not its text


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except DefusedXmlException:
        raise BadInput(f"{path} declares XML entities, which are never expanded. Write their text out.") from None
    except (ElementTree.ParseError, ValueError, LookupError, RecursionError) as error:
        raise BadInput(f"{path} is not well-formed XML: {error}. Mend it there.") from None


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _text(element: Element) -> str:
    inner = (("" if _name(child) in _CODES else _text(child)) + (child.tail or "") for child in element)
    return (element.text or "") + "".join(inner)


def tmx_records(path: Path, wanted: Wanted, warnings: list[str]) -> Records:
    with opened(path) as file:
        while file.read(2**20):
            limits.check_growth(path, file.tell())
    number, body = 0, None
    with opened(path) as file, _parsing(path):
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            if event == "start":
                body = element if _name(element) == "body" else body
            elif _name(element) == "tu" and body is not None:
                number += 1
                record: dict[str, str] = {}
                for variant in element.iterfind("{*}tuv"):
                    language, _, region = (variant.get(_LANGUAGE) or variant.get("lang") or "").partition("-")
                    label = f"{language.lower()}-{region.upper() if len(region) == 2 else region}".rstrip("-")
                    record.setdefault(label, "".join(map(_text, variant.iterfind("{*}seg"))))
                yield f"unit {number}", record
                body.clear()


def segments(text: TextFile) -> dict[str, str]:
    """By document and number."""
    found: dict[str, str] = {}
    document = ""
    for tag, name, content in _sgml(text) if ".sgm" in text.path.name else _xml(text):
        if tag == "doc":
            document = name
        elif tag == "seg":
            label = f"segment {name} of document {document}"
            found[f"{label} ({len(found)})" if label in found else label] = content
    if not found:
        raise BadInput(f"{text.path} has no <seg> elements. Give IWSLT's XML, WMT's SGML, or a TMX file.")
    return found


def _xml(text: TextFile) -> Iterator[tuple[str, str, str]]:
    # The makers' files leave some ampersands bare.
    mended = re.sub(r"(?s)(<!\[CDATA\[.*?]]>)|&(?!#?\w+;)", lambda match: match[1] or "&amp;", text.whole())
    with _parsing(text.path):
        for element in ElementTree.parse(io.StringIO(mended.lstrip())).iter():
            tag = _name(element)
            yield tag, element.get("docid") or element.get("id", ""), _text(element) if tag == "seg" else ""


def _sgml(text: TextFile) -> Iterator[tuple[str, str, str]]:
    """It is no XML: each segment is on one line, with its text as it is."""
    for line in text:
        if match := re.match(r'(?i)\s*<(doc|seg)\b[^>]*?\b(?:doc)?id="?([^">]*)[^>]*>(.*)', line):
            yield match[1].lower(), match[2], match[3].rstrip().removesuffix("</seg>")
