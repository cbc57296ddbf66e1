"""Turns a file's bytes into lines. xopen decompresses them, and chardet names their encoding."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from io import TextIOWrapper
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from raybench.corpora import languages, limits
from raybench.corpora.parts import ReadOptions
from raybench.errors import BadInput

COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst)$", re.IGNORECASE)

_BLOCK_BYTES = 2**20
_SAMPLE_BYTES = 50_000
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # UTF-8's structure or a byte-order mark proves these
_WESTERN = {"af", "ca", "da", "de", "en", "es", "eu", "fi", "fr", "ga", "gl", "id", "it", "ms", "nl", "no", "pt", "sv"}
_UTF8_ACCENT_OR_QUOTE = re.compile(rb"\xc3[\x80-\xbf]|\xe2\x80")


def plain_name(path: Path) -> str:
    """Returns the file's name without the suffix of its compression."""
    return COMPRESSED.sub("", path.name)


def suffix_of(path: Path) -> str:
    """Returns `.csv` for `a.CSV.gz`."""
    return Path(plain_name(path)).suffix.lower()


def open_decompressed(path: Path) -> BinaryIO:
    """Opens a file for reading bytes. It applies no limit, so read the file through with `blocks` first."""
    from xopen import xopen

    return xopen(path, "rb", threads=0)


def blocks(path: Path) -> Iterator[bytes]:
    """Yields a file's decompressed bytes, and refuses a file that is damaged or unpacks without bound."""
    size = 0
    try:
        with open_decompressed(path) as file:
            while block := file.read(_BLOCK_BYTES):
                size += len(block)
                limits.check_growth(path, size)
                yield block
    except BadInput:
        raise
    except Exception as error:  # each decompressor has its own, with no common base
        raise BadInput(f"{path} can't be read: {getattr(error, 'strerror', None) or error}.") from None


def first_bytes(path: Path, count: int) -> bytes:
    return next(blocks(path), b"")[:count]


class TextFile:
    """The lines of a file. Creating one reads the file through, so a bad byte is refused before any line is used.

    Windows-1252 is accepted only if there is a list of `warnings` to report it in. `longest` is in characters.
    """

    def __init__(
        self,
        path: Path,
        options: ReadOptions | None = None,
        warnings: list[str] | None = None,
        longest: int = limits.LINE,
    ) -> None:
        self.path = path
        self._longest = longest
        self._encoding = _encoding_of(path, options or ReadOptions(), warnings)
        self._size, line_feeds = self._read_through()
        # CR ends lines only in a file that has no LF. Elsewhere a stray one must not shift the alignment.
        self._newline = "\n" if line_feeds else "\r"

    def _read_through(self) -> tuple[int, int]:
        """Decodes the whole file, and returns its numbers of bytes and of line feeds."""
        decoder = codecs.getincrementaldecoder(self._encoding)()
        size = line_feeds = 0
        for block in chain(blocks(self.path), [b""]):
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeError as error:
                if b"\0" in block and self._encoding == "utf-8":
                    raise self._nul_error() from None
                line = 1 + line_feeds + block.count(b"\n", 0, getattr(error, "start", 0))
                raise BadInput(
                    f"{self.path}, line {line}: this is not {self._encoding.removesuffix('-sig').upper()}. "
                    "Save the file as UTF-8, or name its encoding, as in data.encoding: windows-1250."
                ) from None
            if "\0" in text:
                raise self._nul_error()
            size += len(block)
            line_feeds += text.count("\n")
        return size, line_feeds

    def _nul_error(self) -> BadInput:
        return BadInput(
            f"{self.path} holds NUL bytes, so it is either not text, or UTF-16 with no byte-order mark. "
            "Save it as UTF-8, or name its encoding, as in data.encoding: utf-16-le."
        )

    def __iter__(self) -> Iterator[str]:
        """Yields the lines, without their ends."""
        with TextIOWrapper(open_decompressed(self.path), self._encoding, newline=self._newline) as text:
            for number, line in enumerate(iter(partial(text.readline, self._longest + 1), ""), 1):
                if len(line) > self._longest:
                    raise BadInput(
                        f"{self.path}, line {number}: this line has over {self._longest:,} characters. "
                        "Put each example on a line of its own."
                    )
                yield line.rstrip("\r\n").lstrip("\ufeff")  # concatenated files each bring a byte-order mark

    def whole(self) -> str:
        """Returns all the text, with LF between the lines."""
        if self._size > limits.DOCUMENT:
            raise BadInput(f"{self.path} is over {limits.DOCUMENT // 10**9} GB in one piece. Save it as JSON Lines.")
        return "\n".join(self)


def _encoding_of(path: Path, options: ReadOptions, warnings: list[str] | None) -> str:
    """Returns the encoding to read a file in. Of chardet's guesses, only Windows-1252 is taken, with a warning."""
    import chardet

    sample = _non_ascii_lines(path)
    if not sample:
        return options.encoding or "utf-8"
    detected = (chardet.detect(sample)["encoding"] or "ascii").lower()
    if detected == "utf-8" and warnings is not None and "utf-8" not in codecs.lookup(options.encoding or detected).name:
        warnings.append(f"{path.name} is valid UTF-8, and was read as that and not as {options.encoding}.")
    if detected in _UNICODE:
        return detected
    if options.encoding:
        return options.encoding
    sides = filter(None, map(languages.of_field, (options.source, options.target)))
    can_be_western = all(language.code in _WESTERN for language in sides)
    fits = sample.decode(detected, "replace") == sample.decode("windows-1252", "ignore")
    if warnings is not None and can_be_western and fits and not _UTF8_ACCENT_OR_QUOTE.search(sample):
        warnings.append(f"{path.name} is not UTF-8, and was read as Windows-1252. If it isn't, set data.encoding.")
        return "windows-1252"
    return "utf-8"


def _non_ascii_lines(path: Path) -> bytes:
    """Returns a sample of the only lines that tell encodings apart. A byte-order mark stays at its start."""
    sample = b""
    for block in blocks(path):
        if not block.isascii():
            sample += b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
        if len(sample) >= _SAMPLE_BYTES:
            break
    return sample
