"""Finds and reads XLIFF and PO files: one bilingual file, or a file for each language with the same originals."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from raybench.corpora import languages
from raybench.corpora.formats import entries, file_names, markup, units
from raybench.corpora.formats.entries import CatalogEntry
from raybench.corpora.formats.file_names import FileSide
from raybench.corpora.formats.units import TranslationUnit, has_language
from raybench.corpora.parts import PairsWithSplits, Part, ReadOptions
from raybench.corpora.store import Facts
from raybench.corpora.text import suffix_of
from raybench.errors import BadInput

SUFFIXES = (".po", ".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff", ".txlf")

_KEY = re.compile(r"(?a)\w+([.:/-]\w+)+|\w*(_|[a-z][A-Z]|[A-Za-z]\d)\w*")  # As in menu.open, MENU_OPEN and key7.


class NamedFile(NamedTuple):
    """An XLIFF or PO file, with what its name says."""

    name: str  # This is its path below the corpus's.
    path: Path
    language: str = ""  # It is the one wanted language that the name gives, if there is one.


def is_a_catalog(path: Path) -> bool:
    return suffix_of(path) in SUFFIXES or (suffix_of(path) == ".xml" and markup.root_name(path) == "xliff")


def find(files: Mapping[str, Path], options: ReadOptions) -> list[Part]:
    """Returns a part for each file or two, without those that are named for other languages."""
    groups: dict[str, list[NamedFile]] = {}
    others = []
    asked = [side for side in (options.source, options.target) if side]
    for name, path in files.items():
        sides = [_named_side(name, path, side) for side in asked]
        found = [side for side in sides if side]
        if len(found) == 1:
            group = groups.setdefault(file_names.name_of(found[0].exact_around), [])
            group.append(NamedFile(name, path, found[0].word))
        elif found:
            groups[name] = [NamedFile(name, path)]
        else:
            others.append(NamedFile(name, path))
    differ_in_language = len({_languages_in(name) for name in files}) > 1
    for file in others:
        if not (differ_in_language and _languages_in(file.name)):
            # If the name is in use, this is only the template, as messages.xlf is beside messages.de.xlf.
            groups.setdefault(file.name, [file])
    chosen = [_one_for_each_side(group, options) for group in groups.values()]
    if any(len(group) > 1 for group in chosen) and not any(_same_language(side, "en") for side in asked):
        # The originals are in a third language, so a file without its other side gives no pairs.
        chosen = [group for group in chosen if len(group) > 1 or not group[0].language]
    return list(map(_part, chosen))


def are_two_sides(one: Path, other: Path, options: ReadOptions) -> bool:
    """Tells whether one file is named for the source and the other for the target, and their names are else alike."""
    for first, second in ((one, other), (other, one)):
        source = _named_side(first.name, first, options.source or "?")
        target = _named_side(second.name, second, options.target or "?")
        if source and target and source.exact_around == target.exact_around:
            return True
    return False


def _named_side(name: str, path: Path, side: str) -> FileSide | None:
    """Returns what a file's name says of the side, if it names that side."""
    found = [file for own in file_names.sides_of({name: path}, side, "").values() for file in own]
    return max(found, key=lambda file: len(file.word), default=None)


def _languages_in(name: str) -> tuple[str, ...]:
    return tuple(word for word in languages.WORD.findall(name) if languages.identify(word))


def _one_for_each_side(group: list[NamedFile], options: ReadOptions) -> list[NamedFile]:
    chosen = []
    for side in filter(None, (options.source, options.target)):
        found = [file for file in group if languages.matches(file.language, side)]
        found = [file for file in found if file.language == side] or found
        if len(found) > 1:
            raise BadInput(f"{found[0].path} and {found[1].path} could both be {side}. Name one, or move one away.")
        chosen += found
    return chosen or group


def _part(group: list[NamedFile]) -> Part:
    def read(options: ReadOptions, facts: Facts) -> PairsWithSplits:
        read_units = partial(_joined if len(group) > 1 else _bilingual, group, options, facts)
        return units.pairs_of(read_units, " with ".join(str(file.path) for file in group), options, facts)

    content = " ".join(file.language for file in group)
    return Part(" with ".join(file.name for file in group), [file.path for file in group], read, content)


def _entries(path: Path, options: ReadOptions, facts: Facts) -> Iterator[CatalogEntry]:
    read = entries.of_po if suffix_of(path) == ".po" else entries.of_xliff
    return read(path, options, facts["warnings"])


def _has_keys(found: list[CatalogEntry]) -> bool:
    """Tells whether the originals are a program's keys, and not text."""
    originals = [entry.original.text for entry in found if entry.original.text != entry.translation.text]
    return sum(bool(_KEY.fullmatch(text[:200])) for text in originals) > len(found) / 2


def _bilingual(group: list[NamedFile], options: ReadOptions, facts: Facts) -> Iterator[TranslationUnit]:
    """Yields the units of one file that has both the originals and their translations."""
    [(_, path, named)] = group
    found = _entries(path, options, facts)
    head = list(islice(found, 1000))
    if _has_keys(head):
        raise BadInput(
            f"{path} translates keys, such as {head[0].original.text[:60]!r}, and not sentences. Put the other "
            f"language's file beside it, as en{path.suffix} is beside de{path.suffix}, and name both languages."
        )
    for entry in chain(head, found):
        original, translated = _languages(entry, named, path, options)
        texts = [entry.original._replace(language=original), entry.translation._replace(language=translated)]
        yield TranslationUnit(texts, original, entry.left_out)


def _languages(entry: CatalogEntry, named: str, path: Path, options: ReadOptions) -> tuple[str, str]:
    """Returns the languages of the original and the translation: as the file says, or else its name, or the spec."""
    original, translated = entry.original.language, entry.translation.language
    if named and not _same_language(original, named):
        _check_name(translated, named, path)
        translated = translated or named
    if not translated and options.one_of_several:
        raise BadInput(f"{path} doesn't say which language it translates into. Name it as in de{path.suffix}.")
    backwards = has_language(original, options.target or "?") or has_language(translated, options.source or "?")
    first, second = (options.target, options.source) if backwards else (options.source, options.target)
    if not first or options.one_of_several:
        first = "en"  # This is gettext's convention.
    return original or first, translated or second or "target"


def _same_language(tag: str, other: str) -> bool:
    language = languages.identify(other)
    return has_language(tag, language.code if language else other)


def _check_name(stated: str, named: str, path: Path) -> None:
    if languages.identify(stated) and not _same_language(stated, named):
        raise BadInput(f"{path} is named for {named}, and says that it translates into {stated}. Correct one of them.")


def _joined(group: list[NamedFile], options: ReadOptions, facts: Facts) -> Iterator[TranslationUnit]:
    """Matches the two files' entries by their originals and contexts."""
    catalogs = []
    for _, path, language in group:
        found = list(_entries(path, options, facts))
        if found:
            _check_name(found[0].translation.language, language, path)
        catalogs.append((language, _by_key(found), _is_the_original(found, language)))
    every_entry = {key: entry for _, catalog, _ in catalogs for key, entry in catalog.items()}
    for key, any_entry in every_entry.items():
        texts = []
        reason = None
        for language, catalog, is_the_original in catalogs:
            own = catalog.get(key)
            text = own.translation if own and not own.left_out else any_entry.original
            texts.append(text._replace(language=language))
            if not is_the_original:
                reason = reason or (own.left_out if own else "only one of the two files has it")
        yield TranslationUnit(texts, left_out=reason)


def _by_key(found: list[CatalogEntry]) -> dict[tuple[str, str, int], CatalogEntry]:
    """Returns the entries by their original, their context, and which repeat of those two they are."""
    seen: Counter[tuple[str, str]] = Counter()
    catalog = {}
    for entry in found:
        key = entry.original.text, entry.context
        seen[key] += 1
        catalog[*key, seen[key]] = entry
    return catalog


def _is_the_original(found: list[CatalogEntry], language: str) -> bool:
    """Tells whether the originals are text in the file's own language, as in an en.po that is left empty."""
    if not found or _has_keys(found) or not _same_language(found[0].original.language or "en", language):
        return False
    return sum(entry.translation.text not in ("", entry.original.text) for entry in found) <= len(found) / 2
