"""Reads XML that holds any number of languages in one file: TMX, and WMT's test sets since 2021."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from raybench.corpora.formats import markup, units
from raybench.corpora.formats.inline_codes import plain_text
from raybench.corpora.formats.units import LanguageText, TranslationUnit
from raybench.corpora.parts import Part
from raybench.corpora.text import suffix_of


def _reader(path: Path) -> Callable[[Path], Iterator[TranslationUnit]] | None:
    kind = markup.root_name(path) if suffix_of(path) == ".xml" else suffix_of(path)
    return {".tmx": _tmx_units, "tmx": _tmx_units, "dataset": _wmt_units}.get(kind)


def is_multilingual(path: Path) -> bool:
    return _reader(path) is not None


def part(name: str, shards: list[Path]) -> Part:
    def read_units() -> Iterator[TranslationUnit]:
        for path in shards:
            read = _reader(path)
            assert read is not None
            yield from read(path)

    return Part(name, shards, partial(units.pairs_of, read_units, str(shards[0])))


def _tmx_units(path: Path) -> Iterator[TranslationUnit]:
    original = ""
    for element, _ in markup.elements(path, ("header", "tu")):
        if markup.name_of(element) == "header":
            original = element.get("srclang", "")
            continue
        with markup.parsing(path):
            texts = [
                LanguageText(variant.get(markup.XML_LANG) or variant.get("lang", ""), *plain_text(segment))
                for variant in element.iterfind("{*}tuv")
                for segment in variant.iterfind("{*}seg")
            ]
        yield TranslationUnit(texts, element.get("srclang", original))


def _wmt_units(path: Path) -> Iterator[TranslationUnit]:
    """Matches each document's source and references by their segments' ids. Systems' outputs are never read."""
    for document, _ in markup.elements(path, ("doc",)):
        originals = document.findall("{*}src")
        texts: dict[tuple[str, int], list[LanguageText]] = {}
        for version in originals + document.findall("{*}ref"):
            seen: Counter[str] = Counter()
            for segment in version.iterfind(".//{*}seg"):
                number = segment.get("id", "")
                seen[number] += 1
                with markup.parsing(path):
                    text = LanguageText(version.get("lang", ""), *plain_text(segment))
                texts.setdefault((number, seen[number]), []).append(text)
        for own in texts.values():
            yield TranslationUnit(own, originals[0].get("lang", "") if originals else "")
