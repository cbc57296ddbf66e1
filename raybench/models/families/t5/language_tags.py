"""Chooses the tags by which a multilingual model is told each direction's languages.

NLLB, M2M100 and mBART have a token for each side's language. A Marian model with several target languages reads
one such as `>>deu<<` before the source.
"""

import contextlib
import re
from typing import Any, Literal, NamedTuple

import langcodes
import regex

from raybench.corpora import languages
from raybench.corpora.dataset import SPLITS, Dataset, Direction, Pairs
from raybench.errors import BadSpec, unknown
from raybench.models.families.t5.config import HuggingFaceConfig

TagKey = Literal["src_lang", "tgt_lang"]

_MARIAN_TAG = re.compile(r">>\S+?<<")
_SAMPLE_PAIRS = 100  # enough to tell a text's script
_CHINESE_ENCODINGS = {"Hans": "gb2312", "Hant": "big5"}  # Unicode has one script for both


class Tags(NamedTuple):
    """The prefix and the language tags that tell a model which direction to translate."""

    prefix: str  # all that stands before a source
    src_lang: str | None = None
    tgt_lang: str | None = None


class _LanguageSide(NamedTuple):
    """One side of one direction."""

    language: str | None
    variant: str
    text: str  # a sample, which may be empty


def tags_for(spec: HuggingFaceConfig, tokenizer: Any, dataset: Dataset, prefix: str) -> dict[str, Tags]:
    """Returns each direction's tags, by the direction's own prefix. A model that takes no tags has none."""
    directions = dataset.directions or [Direction()]
    if hasattr(tokenizer, "src_lang"):
        known = _language_tokens(tokenizer)
        sources = _choose_tags("src_lang", spec.tokenizer.get("src_lang"), known, dataset, directions)
        targets = _choose_tags("tgt_lang", spec.tokenizer.get("tgt_lang"), known, dataset, directions)
        chosen = [Tags(prefix, source, target) for source, target in zip(sources, targets, strict=True)]
    elif getattr(tokenizer, "supported_language_codes", None):
        chosen = _marian_tags(spec, tokenizer.supported_language_codes, dataset, directions, prefix)
    else:
        return {}
    tags = {}
    for direction, own in zip(directions, chosen, strict=True):
        # The direction's own prefix is kept only where the tags can't tell directions apart, as for de-DE and de-CH.
        needs_words = chosen.count(own) > 1
        tags[direction.prefix] = own._replace(prefix=own.prefix + direction.prefix) if needs_words else own
    return tags


def _language_tokens(tokenizer: Any) -> list[str]:
    """Returns the language codes that a tokenizer with `src_lang` accepts."""
    if hasattr(tokenizer, "lang_code_to_token"):  # M2M100, whose code `de` has the token `__de__`
        return list(tokenizer.lang_code_to_token)
    tokens = map(str, tokenizer.added_tokens_decoder.values())
    return [token for token in tokens if re.fullmatch(r"[a-z]{2,3}_[A-Z][A-Za-z]+", token)]


def _marian_tags(
    spec: HuggingFaceConfig, tokens: list[str], dataset: Dataset, directions: list[Direction], prefix: str
) -> list[Tags]:
    """Returns each direction's `>>tag<<`. The user's own is in `model.tokenizer`, or starts `data.prefix`."""
    in_prefix = _MARIAN_TAG.match(prefix)
    given = in_prefix[0] if in_prefix else spec.tokenizer.get("tgt_lang")
    known = [token.strip("<>") for token in tokens]
    try:
        targets = _choose_tags("tgt_lang", given and given.strip("<>"), known, dataset, directions)
    except BadSpec as error:
        raise BadSpec("data.prefix" if in_prefix else error.key, error.problem) from None
    after_tag = prefix[in_prefix.end() :] if in_prefix else f" {prefix}"
    return [Tags(f">>{target}<<{after_tag}") for target in targets]


def _choose_tags(
    key: TagKey, given: str | None, known: list[str], dataset: Dataset, directions: list[Direction]
) -> list[str]:
    """Returns one side's tag for each direction.

    The user's tag picks among a language's tags, or stands in for a language that is unstated or that the model lacks.
    """
    where = f"model.tokenizer.{key}"
    sides = [_side(key, dataset, direction) for direction in directions]
    fitting = [_tags_of(side.language, known) for side in sides]
    if given is not None and given not in known:
        meant = _tags_of(_language_of(given), known)
        if meant:
            raise BadSpec(where, f"this model has no language tag {given!r}. Write {' or '.join(meant)}.")
        raise BadSpec(where, unknown("language tag", given, known))
    given_is_needed = any(not tags or (given in tags and len(tags) > 1) for tags in fitting)

    chosen = []
    for side, tags in zip(sides, fitting, strict=True):
        if given and tags and given not in tags and not given_is_needed:
            problem = f"{given} is not the tag of {side.language}, which is {' or '.join(tags)}."
            raise BadSpec(where, f"{problem} Remove it, and each direction gets the tag of its own language.")
        if given and (not tags or (given in tags and not side.variant)):
            chosen.append(given)
        elif tags:
            chosen.append(_best_tag(tags, side))
        elif side.language:
            problem = f"this model has no tag for the language {side.language}."
            raise BadSpec(where, f"{problem} Give a related language's, from: {', '.join(known)}.")
        else:
            name = "source" if key == "src_lang" else "target"
            problem = f"this model is multilingual, and the {name}'s language is not known."
            raise BadSpec(where, f"{problem} Name it with --{name} or data.{name}, or give its tag here.")
    return chosen


def _side(key: TagKey, dataset: Dataset, direction: Direction) -> _LanguageSide:
    views = [view for split in SPLITS for view in dataset.splits[split].views if view.direction == direction]
    pairs = Pairs(views).sample(_SAMPLE_PAIRS)
    # A summary is in its document's language, so either side may state it.
    shared = (direction.source or direction.target) if dataset.task == "summarization" else None
    if key == "src_lang":
        text = "".join(pair.source.removeprefix(direction.prefix) for pair in pairs)
        return _LanguageSide(direction.source or shared, direction.source_variant, text)
    return _LanguageSide(direction.target or shared, direction.target_variant, "".join(pair.target for pair in pairs))


def _language_of(tag: str) -> str:
    """Returns `de` for `de`, `deu_Latn` and `de_DE`."""
    first = re.split("[_-]", tag)[0]
    language = languages.identify(first)
    return language.code if language else first


def _tags_of(language: str | None, known: list[str]) -> list[str]:
    """Returns the known tags that stand for a language."""
    same = next((group for group in ({"no", "nb"}, {"tl", "fil"}) if language in group), {language})
    return [tag for tag in known if _language_of(tag) in same]


def _best_tag(tags: list[str], side: _LanguageSide) -> str:
    """Picks among one language's tags: by the variant that was named, then the text's script, then the usual one."""
    named = langcodes.Language.get("-".join(filter(None, [side.language, side.variant])))
    likely_script = named.maximize().script

    def rank(tag: str) -> tuple[bool, bool, int, bool, int]:
        subtags = tag.split("_")[1:]
        script = next((subtag for subtag in subtags if len(subtag) == 4), likely_script)
        return (
            named.territory in subtags,
            bool(side.variant) and script == likely_script,
            _letters_in(script, side.text),
            script == likely_script,
            -len(subtags),
        )

    return max(tags, key=rank)


def _letters_in(script: str | None, text: str) -> int:
    """Counts the text's letters that belong to an ISO 15924 script."""
    if script in _CHINESE_ENCODINGS:
        encoding = _CHINESE_ENCODINGS[script]
        return len("".join(regex.findall(r"\p{Han}", text)).encode(encoding, "ignore").decode(encoding))
    with contextlib.suppress(regex.error):  # Jpan and Kore are mixtures, which Unicode doesn't name
        return len(regex.findall(rf"\p{{Script={script}}}", text))
    return 0
