"""A word vocabulary whose tokens join back into the text that they came from."""

from collections import Counter
from collections.abc import Iterable

import regex

from raybench.models.contract import Ids

SPECIALS = ["<pad>", "<unk>", "<s>", "</s>"]
PAD, UNKNOWN, START, END = range(4)

# Marks the side on which a token touches its neighbour. Python counts it as white space, so no word holds it.
_GLUE = "\x1f"

# A word, or else one character: punctuation, or a letter of a script that is written without spaces.
_PIECE = regex.compile(r"(?V1)([[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]+)|(\X)")


def tokenize(text: str) -> list[str]:
    tokens = []
    for chunk in text.split():
        pieces = _PIECE.findall(chunk)
        for index, (word, mark) in enumerate(pieces):
            before = _GLUE if index else ""
            after = _GLUE if index + 1 < len(pieces) and pieces[index + 1][0] else ""
            tokens.append(word or before + mark + after)
    return tokens


def detokenize(tokens: Iterable[str]) -> str:
    return " ".join(tokens).replace(f"{_GLUE} ", _GLUE).replace(f" {_GLUE}", "").replace(_GLUE, "")


class Vocabulary:
    def __init__(self, tokens: list[str]) -> None:
        self.tokens = tokens
        self._ids = {token: index for index, token in enumerate(tokens)}

    @classmethod
    def build(cls, texts: Iterable[str], size: int) -> "Vocabulary":
        counts = Counter(token for text in texts for token in tokenize(text))
        return cls(SPECIALS + sorted(counts, key=lambda token: (-counts[token], token))[: size - len(SPECIALS)])

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, text: str) -> Ids:
        return [self._ids.get(token, UNKNOWN) for token in tokenize(text)]

    def decode(self, ids: Ids) -> str:
        return detokenize(self.tokens[index] for index in ids if index not in (PAD, START, END))
