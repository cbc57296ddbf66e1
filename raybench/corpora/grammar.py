"""A synthetic English-German corpus, generated from a small grammar.

Word-for-word translation fails on it, as on real German. Articles and adjectives agree with their noun in
gender, number and case; some verbs take the dative; a modal sends its verb to the end; a fronted adverb
inverts subject and verb; and a subordinate clause puts its verb last.
"""

import random
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple, TypeVar

from raybench.corpora import pairing
from raybench.corpora.dataset import SPLITS, Pair, Split
from raybench.corpora.parts import Part
from raybench.digests import digest

SIZES: dict[Split, int] = {"train": 6000, "validation": 100, "test": 200}

MASCULINE, FEMININE, NEUTER, PLURAL = range(4)
NOMINATIVE, ACCUSATIVE, DATIVE = range(3)


class Noun(NamedTuple):
    english: str
    english_plural: str
    german: str
    german_plural: str
    gender: int


class Verb(NamedTuple):
    english: str
    german: str  # the infinitive, which is also the plural
    german_singular: str
    case: int


NOUNS = [
    Noun("man", "men", "Mann", "Männer", MASCULINE),
    Noun("dog", "dogs", "Hund", "Hunde", MASCULINE),
    Noun("bird", "birds", "Vogel", "Vögel", MASCULINE),
    Noun("king", "kings", "König", "Könige", MASCULINE),
    Noun("cook", "cooks", "Koch", "Köche", MASCULINE),
    Noun("woman", "women", "Frau", "Frauen", FEMININE),
    Noun("cat", "cats", "Katze", "Katzen", FEMININE),
    Noun("mouse", "mice", "Maus", "Mäuse", FEMININE),
    Noun("cow", "cows", "Kuh", "Kühe", FEMININE),
    Noun("child", "children", "Kind", "Kinder", NEUTER),
    Noun("horse", "horses", "Pferd", "Pferde", NEUTER),
    Noun("pig", "pigs", "Schwein", "Schweine", NEUTER),
]
VERBS = [
    Verb("see", "sehen", "sieht", ACCUSATIVE),
    Verb("find", "finden", "findet", ACCUSATIVE),
    Verb("hear", "hören", "hört", ACCUSATIVE),
    Verb("paint", "malen", "malt", ACCUSATIVE),
    Verb("visit", "besuchen", "besucht", ACCUSATIVE),
    Verb("help", "helfen", "hilft", DATIVE),
    Verb("follow", "folgen", "folgt", DATIVE),
    Verb("thank", "danken", "dankt", DATIVE),
]
ADJECTIVES = [("small", "klein"), ("big", "groß"), ("young", "jung"), ("sick", "krank"), ("clever", "klug")]
MODALS = [("can", "kann", "können"), ("must", "muss", "müssen")]
ADVERBS = [("today", "heute"), ("sometimes", "manchmal")]
OPENINGS = [("I know that", "ich weiß, dass"), ("we laugh because", "wir lachen, weil")]

# By case, then by gender or plural. The English indefinite plural has no article, and is left out.
DEFINITE = [("der", "die", "das", "die"), ("den", "die", "das", "die"), ("dem", "der", "dem", "den")]
INDEFINITE = [("ein", "eine", "ein"), ("einen", "eine", "ein"), ("einem", "einer", "einem")]
WEAK_ENDINGS = [("e", "e", "e", "en"), ("en", "e", "e", "en"), ("en", "en", "en", "en")]
MIXED_ENDINGS = [("er", "e", "es"), ("en", "e", "es"), ("en", "en", "en")]

Choice = TypeVar("Choice")


class StableRandom(random.Random):
    """A random generator that uses `random()` alone, the one method whose stream Python promises never to change."""

    def pick(self, items: Sequence[Choice]) -> Choice:
        return items[int(self.random() * len(items))]

    def chance(self, probability: float) -> bool:
        return self.random() < probability


def _noun_phrase(rng: StableRandom, case: int, plural: bool) -> Pair:
    noun = rng.pick(NOUNS)
    form = PLURAL if plural else noun.gender
    definite = plural or rng.chance(0.6)
    english = ["the" if definite else "a"]
    german = [(DEFINITE if definite else INDEFINITE)[case][form]]
    if rng.chance(0.35):
        adjective, stem = rng.pick(ADJECTIVES)
        english.append(adjective)
        german.append(stem + (WEAK_ENDINGS if definite else MIXED_ENDINGS)[case][form])
    english.append(noun.english_plural if plural else noun.english)
    german.append(noun.german_plural if plural else noun.german)
    if plural and case == DATIVE and not german[-1].endswith("n"):
        german[-1] += "n"
    return Pair(" ".join(english), " ".join(german))


def _sentence(rng: StableRandom) -> Pair:
    plural = rng.chance(0.25)
    verb = rng.pick(VERBS)
    subject = _noun_phrase(rng, NOMINATIVE, plural)
    thing = _noun_phrase(rng, verb.case, rng.chance(0.25))
    if rng.chance(0.25):
        modal, singular, several = rng.pick(MODALS)
        english_verb = f"{modal} {verb.english}"
        finite = several if plural else singular
        rest = [verb.german]
    else:
        english_verb = verb.english if plural else f"{verb.english}s"
        finite = verb.german if plural else verb.german_singular
        rest = []

    english = [subject.source, english_verb, thing.source]
    order = rng.random()
    if order < 0.5:
        german = [subject.target, finite, thing.target, *rest]
    elif order < 0.75:
        adverb, german_adverb = rng.pick(ADVERBS)
        english = [adverb, *english]
        german = [german_adverb, finite, subject.target, thing.target, *rest]
    else:
        opening, german_opening = rng.pick(OPENINGS)
        english = [opening, *english]
        german = [german_opening, subject.target, thing.target, *rest, finite]
    source, target = (f"{text[0].upper()}{text[1:]}." for text in map(" ".join, (english, german)))
    return Pair(source, target)


def generate() -> dict[Split, list[Pair]]:
    """Returns the same pairs each time. No sentence appears twice, so the splits are disjoint."""
    rng = StableRandom(0)
    pairs: dict[Pair, None] = {}
    while len(pairs) < sum(SIZES.values()):
        pairs[_sentence(rng)] = None
    # Short sentences run out first. Without a shuffle, the last split would get the long ones.
    shuffled = iter(sorted(pairs, key=lambda _: rng.random()))
    return {split: [next(shuffled) for _ in range(SIZES[split])] for split in SPLITS}


@cache
def parts() -> list[Part]:
    """Returns a part for each split."""

    def part(split: Split, pairs: list[Pair]) -> Part:
        records = [("", {"en": pair.source, "de": pair.target}) for pair in pairs]
        return Part(split, [], partial(pairing.pairs_of, records, "the synthetic corpus"), digest(pairs))

    return [part(split, pairs) for split, pairs in generate().items()]
