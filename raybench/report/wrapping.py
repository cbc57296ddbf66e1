"""Measures and wraps text for the LaTeX tables and the figures. Widths are in em, as Computer Modern has them."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

from raybench.report.formats import one_line

_CHARACTERS_BY_WIDTH = {
    0.29: "il.,:;'![]|",
    0.34: "fj -",
    0.40: "rstI()",
    0.45: "cez_",
    0.50: "0123456789ago?/*$–{}\\↑↓†",
    0.56: "bdhknpquvxyJS",
    0.69: "EFLPZ",
    0.79: "wABCDGHKNOQRTUVXY+=<>&@±×−",
    0.84: "m%#",
}
_WIDTHS = {character: width for width, characters in _CHARACTERS_BY_WIDTH.items() for character in characters}
_WIDEST = 1.05
_ROUNDING = 1e-6  # sums of the same widths may differ by their order


@lru_cache(maxsize=10_000)
def width_of(words: str) -> float:
    letters = (letter for letter in unicodedata.normalize("NFD", words) if not unicodedata.combining(letter))
    return sum(_WIDTHS.get(letter, _WIDEST) for letter in letters)


def words_of(words: str) -> list[str]:
    """Splits at spaces, but keeps a mark such as a metric's arrow with the word before it."""
    return re.split(" (?![↑↓†])", one_line(words))


def pieces(word: str, width: float) -> Iterator[str]:
    """Yields the word in pieces of at most this width. It is cut after punctuation, and failing that anywhere."""
    parts = [word] if width_of(word) <= width else re.split(r"(?<=[-_/|:+,])", word)
    for part in parts:
        piece = ""
        used = 0.0
        for character in part:
            used += width_of(character)
            if piece and used > width + _ROUNDING:
                yield piece
                piece = ""
                used = width_of(character)
            piece += character
        yield piece


@lru_cache(maxsize=10_000)
def wrap(words: str, width: float) -> tuple[str, ...]:
    """Returns the words in lines of at most this width."""
    lines = [""]
    for word in words_of(words):
        for index, piece in enumerate(pieces(word, width)):
            longer = f"{lines[-1]} {piece}" if lines[-1] and index == 0 else lines[-1] + piece
            if lines[-1] and width_of(longer) > width:
                lines.append(piece)
            else:
                lines[-1] = longer
    return tuple(lines)
