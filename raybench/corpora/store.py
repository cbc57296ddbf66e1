"""Keeps pairs on disk, so that a corpus of any size costs a process little memory.

The file `text` has each pair's system message and sides in UTF-8, with NUL between them. The file `index` has a
fixed-width row for each pair, from which splits, fingerprints and checks are computed without reading the text.
"""

import hashlib
import html
import json
import re
import struct
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from raybench import cache
from raybench.digests import digest

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
Rows = npt.NDArray[np.intp]

KIND = "pairs"  # the stores' folder in the cache
FILES = ("text", "index", "facts.json")

# Tokenizers add, drop or rewrite these. The marks are those of split words, and the Penn Treebank's brackets.
_TOKENIZER_MARKS = re.compile(r"@-?@|##|-[lr][rsc]b-")
_ASCII_SEPARATORS = b" \t\n\r\f\v-\"'`()[]{}"
_OTHER_SEPARATORS = re.compile(r"[▁￭‐–—„“”‚‘’«»‹›\x85\xad\u200b\u2028\u2029\ufeff]")

_ROW = struct.Struct("<QIQQQQIIB")
_INDEX = np.dtype(
    [
        ("start", "<u8"),  # the pair's offset in `text`
        ("bytes", "<u4"),
        ("source", "<u8"),  # a hash
        ("target", "<u8"),  # a hash of all the references
        ("source_letters", "<u8"),  # a hash that ignores letter case and tokenization
        ("system", "<u8"),  # a hash of the system message, or 0 without one
        ("source_length", "<u4"),  # in characters
        ("target_length", "<u4"),
        ("split", "u1"),  # 1 to 3 if the file's own column says train, validation or test, and otherwise 0
    ]
)


class ChatSource(str):
    """A source from a chat that has a system message. To a model that reads none, it is the user's message alone."""

    system: str

    def __new__(cls, text: str, system: str = "") -> Self:
        source = super().__new__(cls, text)
        source.system = system
        return source


def system_message(source: str) -> str:
    """Returns the system message that came with a source, or ""."""
    return source.system if isinstance(source, ChatSource) else ""


def with_system_message(source: str, system: str) -> str:
    return ChatSource(source, system) if system else source


class Pair(NamedTuple):
    """One example: a source and its target, with any further references."""

    source: str
    target: str
    others: tuple[str, ...] = ()  # further references, which are scored against and never trained on

    @property
    def references(self) -> tuple[str, ...]:
        return self.target, *self.others


# What a reader found out on the way: the fields that it chose, its "warnings", and the number of pairs that it has
# "left_out" or "changed", each by a reason that can follow the word "because".
Facts = dict[str, Any]
Reader = Callable[[Facts], Iterable[tuple[Pair, Split | None]]]


@dataclass(frozen=True)
class PairStore:
    """The pairs of one part, in the cache. Only its key is pickled, so it is cheap to send to a worker."""

    key: str

    @classmethod
    def of(cls, origin: Any, read: Reader) -> "PairStore":
        """Returns the store for `origin`, which is JSON that determines the pairs. `read` runs unless it is cached."""
        key = digest(_code_digest(), origin)
        cache.built_once(KIND, key, lambda folder: _write(folder, read))
        return cls(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return PairStore, (self.key,)

    @property
    def folder(self) -> Path:
        return cache.root() / KIND / self.key

    @cached_property
    def facts(self) -> Facts:
        facts: Facts = json.loads((self.folder / "facts.json").read_text("utf-8"))
        return facts

    @property
    def index(self) -> npt.NDArray[Any]:
        """Maps the index anew each time, so that its pages leave the process when the caller is done."""
        return np.memmap(self.folder / "index", _INDEX, "r") if len(self) else np.zeros(0, _INDEX)

    def __len__(self) -> int:
        return int(self.facts["pairs"])

    def read(self, rows: Rows) -> Iterator[Pair]:
        with (self.folder / "text").open("rb") as text:
            for first in range(0, len(rows), 65536):
                for start, size in self.index[rows[first : first + 65536]][["start", "bytes"]].tolist():
                    text.seek(start)
                    system, source, target, *others = text.read(size).decode().split("\0")
                    yield Pair(with_system_message(source, system), target, tuple(others))


@lru_cache
def _code_digest() -> str:
    """Returns a digest of this package's code. Every key includes it, since other code may read differently."""
    return digest([path.read_text("utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))])


def _write(folder: Path, read: Reader) -> None:
    facts: Facts = {"warnings": [], "left_out": Counter(), "changed": Counter()}
    start = count = 0
    with (folder / "text").open("wb") as text, (folder / "index").open("wb") as index:
        for pair, split in read(facts):
            source = tidy(pair.source)
            references = list(filter(None, map(tidy, pair.references)))
            if not (source and references):
                facts["left_out"]["one side is empty"] += 1
                continue
            system_bytes = tidy(system_message(pair.source)).encode()
            source_bytes = source.encode()
            target_bytes = "\0".join(references).encode()
            size = text.write(b"\0".join([system_bytes, source_bytes, target_bytes]))
            split_number = SPLITS.index(split) + 1 if split else 0
            system_hash = _hash(system_bytes) if system_bytes else 0
            hashes = _hash(source_bytes), _hash(target_bytes), _hash(_letters(source)), system_hash
            index.write(_ROW.pack(start, size, *hashes, len(source), len(references[0]), split_number))
            start += size
            count += 1
    (folder / "facts.json").write_text(json.dumps(facts | {"pairs": count}), "utf-8")


def tidy(text: str) -> str:
    """Returns the text trimmed and in NFC, so that canonically equal Unicode is one text."""
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\0", "\ufffd").strip()


def _letters(text: str) -> bytes:
    """Returns what is left of a text whether or not it was recased, or went through Moses, BPE or SentencePiece.

    This runs on every source of a corpus, so each regular expression runs only where it can match.
    """
    folded = unicodedata.normalize("NFKC", html.unescape(text)).casefold()
    if not folded.isascii():
        folded = folded.replace("ı", "i").replace("\u0307", "")  # Turkish's I may be ı, and its İ leaves a dot
        folded = _OTHER_SEPARATORS.sub("", folded)
    if "@" in folded or "##" in folded or "b-" in folded:
        folded = _TOKENIZER_MARKS.sub("", folded)
    return folded.encode().translate(None, _ASCII_SEPARATORS) or text.encode()


def _hash(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())
