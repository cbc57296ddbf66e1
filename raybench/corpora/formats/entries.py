"""Reads the entries of a bilingual file: XLIFF 1.2 or 2, or gettext's PO."""

import gettext
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import polib

from raybench.corpora.formats import markup
from raybench.corpora.formats.inline_codes import plain_text
from raybench.corpora.formats.units import LanguageText
from raybench.corpora.parts import ReadOptions
from raybench.corpora.text import TextFile, first_bytes
from raybench.errors import BadInput

NOT_TRANSLATED = "it is not translated yet"


class CatalogEntry(NamedTuple):
    """An original text with its translation."""

    original: LanguageText
    translation: LanguageText
    left_out: str | None = None  # The reason for which it gives no pair.
    context: str = ""  # It tells entries with the same original apart.


def of_xliff(path: Path, options: ReadOptions, warnings: list[str]) -> Iterator[CatalogEntry]:
    """Yields an entry for each segment. The suggestions in `alt-trans` and `matches` are never read."""
    for unit, ancestors in markup.elements(path, ("trans-unit", "unit")):
        stated = {key: value for element in (*ancestors, unit) for key, value in element.attrib.items()}
        original_data = {data.get("id", ""): data.text or "" for data in unit.iterfind("{*}originalData/{*}data")}
        for source, target, state in _segments(unit):
            source_language = stated.get("source-language") or stated.get("srcLang", "")
            target_language = stated.get("target-language") or stated.get("trgLang") or target.get(markup.XML_LANG, "")
            with markup.parsing(path):
                original = LanguageText(source_language, *plain_text(source, original_data))
                translation = LanguageText(target_language, *plain_text(target, original_data))
            is_a_copy = state == "initial" and translation.text == original.text
            if stated.get("translate") == "no":
                yield CatalogEntry(original, translation, "it is marked as not to be translated")
            elif is_a_copy or not translation.text.strip():
                yield CatalogEntry(original, translation, NOT_TRANSLATED)
            elif state in ("new", "needs-translation"):
                yield CatalogEntry(original, translation, f"its state is {state}")
            else:
                yield CatalogEntry(original, translation)


def _segments(unit: Element) -> Iterator[tuple[Element, Element, str]]:
    """Yields each source, its target and its state."""
    for segment in unit.findall("{*}segment") if markup.name_of(unit) == "unit" else [unit]:
        source, target = _child(segment, "source"), _child(segment, "target")
        state = target.get("state") or segment.get("state", "")
        sources, targets = _sentences(_child(segment, "seg-source")), _sentences(target)
        if sources and targets and targets.keys() <= sources.keys():
            for number, sentence in sources.items():
                yield sentence, targets.get(number, Element("target")), state
        else:
            yield source, target, state


def _child(parent: Element, name: str) -> Element:
    return next(parent.iterfind(f"{{*}}{name}"), Element(name))


def _sentences(text: Element) -> dict[str, Element]:
    """Returns the sentences that a CAT tool has marked in XLIFF 1.2, by their ids."""
    return {mark.get("mid", ""): mark for mark in text.iterfind(".//{*}mrk[@mtype='seg']")}


def of_po(path: Path, options: ReadOptions, warnings: list[str]) -> Iterator[CatalogEntry]:
    """Yields an entry for each message, and one for each form of a message with a plural."""
    catalog = _parse_po(path, _po_text(path, options, warnings))
    source_language = catalog.metadata.get("X-Source-Language", "")
    language = catalog.metadata.get("Language", "").partition("@")[0]
    singular, plural = _plural_forms(catalog.metadata.get("Plural-Forms", ""))
    for message in catalog:
        forms = {"singular": (message.msgid, message.msgstr_plural.get(singular, message.msgstr))}
        if message.msgid_plural:
            forms["plural"] = (message.msgid_plural, message.msgstr_plural.get(plural, ""))
            for number in sorted(message.msgstr_plural.keys() - {singular, plural}):
                forms[f"form {number}"] = (message.msgid_plural, message.msgstr_plural[number])
        for form, (original, translation) in forms.items():
            reason = None
            if message.obsolete:
                reason = "it is marked as obsolete"
            elif not translation.strip():
                reason = NOT_TRANSLATED
            elif message.fuzzy:
                reason = "it is marked as fuzzy"
            elif form not in ("singular", "plural"):
                reason = "it is a further plural form, with no source of its own"
            context = f"{message.msgctxt} {form} {bool(message.obsolete)}"
            yield CatalogEntry(
                LanguageText(source_language, original), LanguageText(language, translation), reason, context
            )


def _po_text(path: Path, options: ReadOptions, warnings: list[str]) -> str:
    """Returns the file's text. The header's charset counts as data.encoding would, so UTF-8 overrules a stale one."""
    charset = polib.detect_encoding(first_bytes(path, 2**16).decode("latin-1"))
    if not options.encoding and charset.lower() != "utf-8":
        options = options._replace(encoding=charset)
    return TextFile(path, options, warnings).whole()


def _parse_po(path: Path, text: str) -> polib.POFile:
    remedy = "this is not valid PO. `msgfmt --check` says what to fix."
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        # polib would drop the last letter of a string that isn't closed.
        if line.startswith(("msg", '"')) and not re.fullmatch(r'[^"]*"(?:[^"\\]|\\.)*+"', line):
            raise BadInput(f"{path}, line {number}: {remedy}")
    with tempfile.TemporaryDirectory() as folder:
        # Given a string, polib would also end lines at characters such as U+2028.
        copy = Path(folder, "copy.po")
        copy.write_text(text, "utf-8")
        try:
            return polib.pofile(str(copy), encoding="utf-8")
        except OSError as error:
            place = "".join(f", {line}" for line in re.findall(r"line \d+", str(error)))
            raise BadInput(f"{path}{place}: {remedy}") from None


def _plural_forms(header: str) -> tuple[int, int]:
    """Returns the numbers of the forms for one thing and for five. They vary: Arabic's first form is for zero."""
    try:
        form_for = gettext.c2py(header.partition("plural=")[2].partition(";")[0])
        return form_for(1), form_for(5)
    except (ValueError, ZeroDivisionError):
        return 0, 1  # gettext does the same for a file with no rule.
