"""The input and the result of every metric, and the text helpers that several metrics share."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import regex

if TYPE_CHECKING:
    from raybench.placement import Placement

NEW_SENTENCE_ENDS = "។៕။།༎"  # of Khmer, Burmese and Tibetan. A signature says where they have cut a text

_ABBREVIATIONS = (
    r"\p{L}|Mrs?|Ms|Drs?|Prof|St|Mt|[JS]r|Gen|Gov|Sen|Rep|Rev|Lt|Col|Sgt|Capt|No|Fig|Inc|Co|Corp|Ltd|vs|etc|al|bzw|Nr"
)
_SENTENCE_END = regex.compile(
    rf"(?<=(?:(?<!(?:^|[\s.(])(?:{_ABBREVIATIONS}))\.|[!?।؟])[\"'”’)]?)\s+|(?<=[。！？{NEW_SENTENCE_ENDS}])"
)


class Texts(NamedTuple):
    """What a metric scores: the outputs and references of one direction."""

    outputs: Sequence[str]
    references: Sequence[Sequence[str]]  # one or more for each output
    language: str | None = None  # of the references, as a two-letter code. Unknown is treated as English
    sources: Sequence[str] | None = None
    on_progress: Callable[[], None] = lambda: None  # a slow metric calls it, to show that it doesn't hang
    placement: "Placement | None" = None  # the device for a metric that runs a network. The default is any GPU

    @property
    def english(self) -> bool:
        return self.language in (None, "en")


class Score(NamedTuple):
    """A metric's value for a whole split, with a signature that says how it was computed."""

    value: float
    signature: str
    # Each example's own score, computed only when it is asked for.
    examples: Callable[[], Sequence[float]] | None = None
    # Where the value is not the mean of those: each example's jackknife pseudo-value, which says how far it moves it.
    pseudo_values: Callable[[], Sequence[float]] | None = None


def by_sentence(text: str) -> str:
    """Puts each sentence on its own line. A text that already has several lines is left as it is."""
    return text if "\n" in text else str(_SENTENCE_END.sub("\n", text))


def any_holds(texts: Texts, characters: str) -> bool:
    """Tells whether any output or reference holds one of the characters, given as the inside of a character class."""
    every = [*texts.outputs, *(reference for row in texts.references for reference in row)]
    return regex.search(f"(?V1)[{characters}]", "".join(every)) is not None


def reference_count(texts: Texts) -> str:
    """Returns the `nrefs` part of a signature, in sacreBLEU's form."""
    counts = set(map(len, texts.references))
    return f"nrefs:{counts.pop() if len(counts) == 1 else 'var'}"
