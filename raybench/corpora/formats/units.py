"""Makes pairs from translation units, in which each text is labelled with its language."""

from collections.abc import Callable, Iterable
from collections.abc import Set as AbstractSet
from functools import cache
from typing import NamedTuple

from raybench.corpora import languages, limits
from raybench.corpora.parts import Marked, Wanted
from raybench.corpora.store import Facts, Pair
from raybench.errors import BadInput, BadSpec


class Segment(NamedTuple):
    language: str  # The file's own tag. It is empty if the file gives none.
    text: str
    changes: AbstractSet[str] = frozenset()  # The reasons for which the text differs from the file's.


class TranslationUnit(NamedTuple):
    texts: list[Segment]
    original: str = ""  # The language that it was translated from, if the file says.
    left_out: str | None = None  # The reason for which it gives no pair.


@cache
def has_language(tag: str, wanted: str) -> bool:
    """Tells whether a file's tag is the wanted language or, if no region was asked for, one of its regions."""
    return _standard(tag) == _standard(wanted) or languages.matches(_standard(tag), wanted)


@cache
def _standard(tag: str) -> str:
    """Tools write `de-DE` as `DE-de` or `de_DE` too."""
    language, *subtags = tag.strip().replace("_", "-").split("-")
    return "-".join([language.lower(), *(part.title() if len(part) == 4 else part.upper() for part in subtags)])


def pairs_of(read_units: Callable[[], Iterable[TranslationUnit]], origin: str, wanted: Wanted, facts: Facts) -> Marked:
    """Yields a pair for each unit with both languages. Further texts in the target language are further references."""
    source, target = wanted.source, wanted.target
    if not (source and target):
        source, target = _direction(read_units(), origin, wanted)
    facts["source"], facts["target"] = source, target
    tags: dict[str, int] = {}  # Numbered as they first appear, so that every unit prefers the same region.
    found_a_pair = False
    for number, unit in enumerate(read_units(), 1):
        for text in unit.texts:
            tags.setdefault(text.language, len(tags))
            limits.check_text(len(text.text), f"{origin}: a text of unit {number}")
        texts = sorted(unit.texts, key=lambda text: (not text.text.strip(), tags[text.language]))
        sources, targets = _side(texts, source, target), _side(texts, target, source)
        if unit.left_out or not (sources and targets):
            facts["left_out"][unit.left_out or f"its unit has no text in {target if sources else source}"] += 1
            continue
        for name in wanted.references or []:
            targets += [text for text in _side(texts, name, source) if text not in targets]
        if sources[0].text.strip() and targets[0].text.strip():
            found_a_pair = True
            facts["changed"].update({reason for text in (sources[0], *targets) for reason in text.changes})
            for _ in {text.text.strip() for text in sources} - {sources[0].text.strip(), ""}:
                facts["left_out"][f"its unit has another text in {source}, which was taken as the source"] += 1
        yield Pair(sources[0].text, targets[0].text, tuple(text.text for text in targets[1:])), None

    if not tags:
        raise BadInput(f"{origin} holds no translation units.")
    for key, name in [("source", source), ("target", target), *(("references", n) for n in wanted.references or [])]:
        if not any(has_language(tag, name) for tag in tags):
            raise BadSpec(key, f"{origin} has no text in {name}. Choose from: {', '.join(tags)}.")
    if not found_a_pair and facts["left_out"]:
        [(reason, _)] = facts["left_out"].most_common(1)
        raise BadInput(f"{origin} gives no pair of {source} and {target}. A unit is left out when {reason}.")


def _side(texts: list[Segment], wanted: str, other_side: str) -> list[Segment]:
    """Returns the texts in one language. If the other side is one of its regions, that region is left out."""
    found = [text for text in texts if has_language(text.language, wanted)]
    if has_language(other_side, wanted):
        return [text for text in found if not has_language(text.language, other_side)]
    return found


def _direction(units: Iterable[TranslationUnit], origin: str, wanted: Wanted) -> tuple[str, str]:
    """Fills in the sides that the spec leaves open, where the file leaves no choice."""
    tags: set[str] = set()
    originals: set[str] = set()
    for unit in units:
        tags.update(_standard(text.language) for text in unit.texts)
        originals.add(unit.original)
    if not tags:
        raise BadInput(f"{origin} holds no translation units.")
    names = sorted({_without_region(tag) for tag in tags})
    if len(names) == 1:
        names = sorted(tags)

    def only(candidates: list[str], key: str) -> str:
        if len(candidates) != 1:
            raise BadSpec(key, f"{origin}: which language is the {key}? Set data.{key} to one of: {', '.join(names)}.")
        return candidates[0]

    def besides(side: str) -> list[str]:
        return [name for name in names if not (has_language(side, name) or has_language(name, side))]

    if wanted.target:
        return only(besides(wanted.target), "source"), wanted.target
    source = wanted.source or only([n for n in names if any(has_language(tag, n) for tag in originals)], "source")
    return source, only(besides(source), "target")


def _without_region(tag: str) -> str:
    language = languages.identify(tag)
    return language.code if language else tag
