"""Finds which of a table's fields is the source and which is the target, by their names."""

import re
import unicodedata
from collections.abc import Sequence

from raybench.corpora import languages
from raybench.corpora.parts import ReadOptions
from raybench.errors import BadInput, unknown

SUMMARIES = ("summary", "summaries", "highlights", "abstract", "tldr")
USUAL = {
    "source": (
        *("source", "src", "input", "inputs", "original", "source_text", "src_text", "input_text", "source_sentence"),
        *("document", "article", "dialogue", "dialog", "conversation", "text", "content", "body"),
    ),
    "target": (
        *("target", "tgt", "trg", "output", "outputs", "targets", "translation", "reference", "references"),
        *("target_text", "tgt_text", "output_text", "target_sentence", *SUMMARIES),
    ),
}
# These name the sides only together, and only where the usual names don't give both.
_OF_CHATS = (("user", "assistant"), ("prompt", "completion"), ("prompt", "response"))
LISTS_OF_SENTENCES = ("highlights", "abstract", "abstract_text")
ALSO_WORDS = ("id", "no")  # the codes of Indonesian and Norwegian, which may also name a row's number


def plain(field: str) -> str:
    """Returns a field's name in one spelling: `Source Text` and `data.source-text` both give `source_text`."""
    name = unicodedata.normalize("NFC", field.rpartition(".")[2])
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def candidates(fields: Sequence[str], side: str, wanted: str | None) -> list[str]:
    """Returns the fields that best fit the `wanted` name or language, or else those with a usual name for `side`."""
    if wanted is None:
        return [field for field in fields if plain(field) in USUAL[side]]
    language = languages.identify(wanted)
    if language and language.code in (*ALSO_WORDS, "nb"):
        others = [field for field in fields if field.casefold() not in ALSO_WORDS]
        if any(languages.matches(languages.word_in(field) or "", wanted) for field in others):
            fields = others
    # `id` may be Indonesian, and `translation.id` certainly is. The other side settles which.
    nested = [field for field in fields if language and field.endswith(f".{wanted}")]
    closest_first = (
        [field for field in fields if field == wanted] + nested,
        [field for field in fields if field.strip().casefold() == wanted.casefold()],
        [field for field in fields if plain(field) == plain(wanted) and "." not in wanted],
        [field for field in fields if language and languages.matches(field.rpartition(".")[2], wanted)],
        [field for field in fields if language and languages.matches(languages.word_in(field) or "", wanted)],
    )
    return next(filter(None, closest_first), [])


def both_candidates(fields: Sequence[str], options: ReadOptions) -> tuple[list[str], list[str]]:
    """Returns the fields that could be the source, and those that could be the target."""
    sources = candidates(fields, "source", options.source)
    targets = candidates(fields, "target", options.target)
    found_by_name = (options.source and sources) or (options.target and targets)
    if not (found_by_name or options.one_of_several) and only_languages(options):
        # The spec gave nothing, or languages for columns such as `source` and `target`.
        usual = _usual_sides(fields)
        if all(usual):
            return usual
        if not (sources or targets):
            # A single `Comment (de)` may be anything, so brackets name the sides only together.
            bracketed = _bracketed(fields, options.source), _bracketed(fields, options.target)
            return bracketed if all(bracketed) else usual
    in_languages = [field for field in fields if languages.of_field(field) and plain(field) not in ALSO_WORDS]
    if options.target is None and set(sources) & set(in_languages):
        targets = targets + [field for field in in_languages if field not in sources + targets]
    if options.source is None and set(targets) & set(in_languages):
        sources = sources + [field for field in in_languages if field not in sources + targets]
    return _prefer_siblings(sources, targets), _prefer_siblings(targets, sources)


def _usual_sides(fields: Sequence[str]) -> tuple[list[str], list[str]]:
    sources = candidates(fields, "source", None)
    targets = candidates(fields, "target", None)
    if not (sources and targets):
        for question, answer in _OF_CHATS:
            questions = candidates(fields, "", question)
            answers = candidates(fields, "", answer)
            if questions and answers:
                return questions, answers
    return _prefer_siblings(sources, targets), _prefer_siblings(targets, sources)


def _bracketed(fields: Sequence[str], wanted: str | None) -> list[str]:
    """Returns the fields that end in the `wanted` language in brackets, as `Übersetzung (DE)` does."""
    endings = {field: re.search(r"[(\[]([^()\[\]]+)[)\]]\s*$", field) for field in fields}
    return [field for field, ending in endings.items() if wanted and ending and languages.matches(ending[1], wanted)]


def _prefer_siblings(found: list[str], others: list[str]) -> list[str]:
    """Returns the fields that are nested in the same object as one of the others, or else all of them."""
    parents = {other.rpartition(".")[0] for other in others}
    return [field for field in found if field.rpartition(".")[0] in parents] or found


def only_languages(options: ReadOptions) -> bool:
    """Tells whether each side that the spec gives is a language, and not a field's name."""
    return all(name is None or languages.identify(name) for name in (options.source, options.target))


def only_candidate(found: list[str], fields: Sequence[str], key: str, wanted: str | None, origin: str) -> str:
    """Returns the one field that was found, or refuses with the choices for `data.<key>`."""
    if len(found) == 1:
        return found[0]
    if wanted and not found:
        raise BadInput(f"{origin}: data.{key} is an {unknown('field', wanted, fields)}")
    raise BadInput(f"{origin}: which field is the {key}? Set data.{key} to one of: {', '.join(found or fields)}.")
