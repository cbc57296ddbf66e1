"""Makes pairs from translation units, in which each text is labelled with its language."""

from collections.abc import Callable, Iterable
from collections.abc import Set as AbstractSet
from functools import cache
from typing import NamedTuple

from raybench.corpora import languages, limits
from raybench.corpora.parts import PairsWithSplits, ReadOptions
from raybench.corpora.store import Facts, Pair
from raybench.errors import BadInput, BadSpec


class LanguageText(NamedTuple):
    """A text in one language."""

    language: str  # The file's own tag. It is empty if the file gives none.
    text: str
    changes: AbstractSet[str] = frozenset()  # The reasons for which the text differs from the file's.


class TranslationUnit(NamedTuple):
    """The texts that translate one another."""

    texts: list[LanguageText]
    original: str = ""  # The language that it was translated from, if the file says.
    left_out: str | None = None  # The reason for which it gives no pair.


def changes_in(texts: list[LanguageText]) -> list[str]:
    """Returns each reason for which any of the texts was changed, once, in a fixed order."""
    return sorted({reason for text in texts for reason in text.changes})


@cache
def has_language(tag: str, wanted: str) -> bool:
    """Tells whether a file's tag is the wanted language or, if no region was asked for, one of its regions."""
    return _standard(tag) == _standard(wanted) or languages.matches(_standard(tag), wanted)


@cache
def _standard(tag: str) -> str:
    """Returns a tag in BCP 47's spelling. Tools also write `DE-de`, `de_DE`, and `sr@latin` for `sr-Latn`."""
    tag, _, modifier = tag.strip().partition("@")
    language, *subtags = tag.replace("_", "-").split("-")
    if modifier == "latin":
        subtags.insert(0, "Latn")
    return "-".join([language.lower(), *(part.title() if len(part) == 4 else part.upper() for part in subtags)])


def pairs_of(
    read_units: Callable[[], Iterable[TranslationUnit]], origin: str, options: ReadOptions, facts: Facts
) -> PairsWithSplits:
    """Yields a pair for each unit with both languages. Further texts in the target language are further references."""
    source, target = options.source, options.target
    if not (source and target):
        source, target = _direction(read_units(), origin, options)
    facts.update(source=source, target=target)
    tags: dict[str, int] = {}  # Numbered as they first appear, so that every unit prefers the same region.
    found_a_pair = False
    for number, unit in enumerate(read_units(), 1):
        for text in unit.texts:
            tags.setdefault(text.language, len(tags))
            limits.check_text(len(text.text), f"{origin}: a text of unit {number}")
        texts = sorted(unit.texts, key=lambda text: (not text.text.strip(), tags[text.language]))
        sources, targets = _side(texts, source, target), _side(texts, target, source)
        if unit.left_out or not (sources and targets):
            missing = target if sources else source
            facts["left_out"][unit.left_out or f"its unit has no text in {missing}"] += 1
            continue
        for name in options.references or []:
            targets += [text for text in _side(texts, name, source) if text not in targets]
        if sources[0].text.strip() and targets[0].text.strip():
            found_a_pair = True
            facts["changed"].update(changes_in([sources[0], *targets]))
            for _ in {text.text.strip() for text in sources} - {sources[0].text.strip(), ""}:
                facts["left_out"][f"its unit has another text in {source}, which was taken as the source"] += 1
        yield Pair(sources[0].text, targets[0].text, tuple(text.text for text in targets[1:])), None

    if not tags:
        raise BadInput(f"{origin} holds no translation units.")
    _check_tags(list(tags), "source", source, target, origin)
    _check_tags(list(tags), "target", target, source, origin)
    for name in options.references or []:
        _check_tags(list(tags), "references", name, source, origin)
    if not found_a_pair and facts["left_out"]:
        [(reason, _)] = facts["left_out"].most_common(1)
        raise BadInput(f"{origin} gives no pair of {source} and {target}. A unit is left out when {reason}.")


def _check_tags(tags: list[str], key: str, wanted: str, other_side: str, origin: str) -> None:
    """Refuses a side that none of the file's tags fits, or that would mix two scripts."""
    fitting = [tag for tag in tags if has_language(tag, wanted)]
    if not fitting:
        raise BadSpec(key, f"{origin} has no text in {wanted}. Choose from: {', '.join(tags)}.")
    used = [tag for tag in fitting if not has_language(tag, other_side)]
    if languages.differ_in_script(map(_standard, used)):
        raise BadSpec(
            key,
            f"{origin} has {wanted} in several scripts. Choose one of: {', '.join(used)}. "
            "A list of them trains each as a direction.",
        )


def _side(texts: list[LanguageText], wanted: str, other_side: str) -> list[LanguageText]:
    """Returns the texts in one language. If the other side is one of its regions, that region is left out."""
    found = [text for text in texts if has_language(text.language, wanted)]
    if has_language(other_side, wanted):
        return [text for text in found if not has_language(text.language, other_side)]
    return found


def _direction(units: Iterable[TranslationUnit], origin: str, options: ReadOptions) -> tuple[str, str]:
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

    if options.target:
        return only(besides(options.target), "source"), options.target
    translated_from = [name for name in names if any(has_language(tag, name) for tag in originals)]
    source = options.source or only(translated_from, "source")
    return source, only(besides(source), "target")


def _without_region(tag: str) -> str:
    language = languages.identify(tag)
    return language.code if language else tag
