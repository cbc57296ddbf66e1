"""A word vocabulary whose tokens join back into the text that they came from."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import regex

from raybench import cache
from raybench.corpora.dataset import Pairs
from raybench.models.contract import Ids
from raybench.spec.recipe import digest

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

    @classmethod
    def of(cls, pairs: Pairs, side: str, size: int) -> "Vocabulary":
        """Counted once, and then kept in the cache."""

        def write(folder: Path) -> None:
            tokens = cls.build((getattr(pair, side) for pair in pairs), size).tokens
            (folder / "words.json").write_text(json.dumps(tokens), "utf-8")

        folder = cache.built_once("vocabularies", digest("words", pairs.fingerprint, side, size), write)
        return cls(json.loads((folder / "words.json").read_text("utf-8")))

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, text: str) -> Ids:
        return [self._ids.get(token, UNKNOWN) for token in tokenize(text)]

    def decode(self, ids: Ids) -> str:
        return detokenize(self.tokens[index] for index in ids if index not in (PAD, START, END))
