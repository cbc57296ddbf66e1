"""From bytes to lines, refusing what would have to be guessed."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from raybench.corpora import languages, limits
from raybench.corpora.parts import Wanted
from raybench.errors import BadInput

COMPRESSED = re.compile(r"\.(gz|bz2|xz)$", re.IGNORECASE)

_OPENERS: dict[bytes, Callable[..., Any]] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WESTERN = {"af", "ca", "da", "de", "en", "es", "eu", "fi", "fr", "ga", "gl", "id", "it", "ms", "nl", "no", "pt", "sv"}
# What another code page, or broken UTF-8, looks like when it is read as Windows-1252.
_GARBLED = re.compile(r"[ƒ†‡ˆ‰ŠŽ˜šžŸ¤¦¨¬¯¸ÐÝÞðýþ]|\w[¥³¹¼¾±¶×÷¿¡]\w|\w[³¹]|[À-ÿ]{4}|[Â-ß][^\x00-\x7fÀ-ÿ“”’…«»]|â€")


def plain_name(path: Path) -> str:
    return COMPRESSED.sub("", path.name)


def suffix_of(path: Path) -> str:
    """Returns `.csv` for `a.CSV.gz`."""
    return Path(plain_name(path)).suffix.lower()


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Its bytes, decompressed."""
    try:
        with path.open("rb") as file:
            start = file.peek(8)
            opener = next((opener for magic, opener in _OPENERS.items() if re.match(magic, start)), None)
            yield opener(file) if opener else file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise BadInput(f"{path} can't be read: {getattr(error, 'strerror', None) or error}.") from None


class TextFile:
    """A file that has been read through once, and found to be text."""

    def __init__(
        self, path: Path, wanted: Wanted | None = None, warnings: list[str] | None = None, longest: int = limits.LINE
    ) -> None:
        """Without a list for `warnings`, Windows-1252 is not tried."""
        wanted = wanted or Wanted()
        self.path, self._longest = path, longest
        with opened(path) as file:
            start = file.read(4)
        stated = next((name for mark, name in _MARKS.items() if start.startswith(mark)), wanted.encoding)
        self._encoding = stated or "utf-8"
        line = self._first_bad_line()
        if line is None:
            return
        sides = filter(None, map(languages.of_field, (wanted.source, wanted.target)))
        if not stated and warnings is not None and all(language.code in _WESTERN for language in sides):
            self._encoding = "windows-1252"
            if self._first_bad_line(_GARBLED) is None:
                warnings.append(
                    f"{path.name} is not UTF-8, and was read as Windows-1252. If it isn't, set data.encoding."
                )
                return
        raise BadInput(
            f"{path}, line {line}: this is not {(stated or 'UTF-8').upper()}. "
            "Save the file as UTF-8, or name its encoding, as in data.encoding: windows-1250."
        )

    def _first_bad_line(self, suspect: re.Pattern[str] | None = None) -> int | None:
        """Reads the file through, and returns the number of the first line that isn't in the encoding, if any."""
        decoder = codecs.getincrementaldecoder(self._encoding)()
        line = 1
        with opened(self.path) as file:
            for chunk in chain(iter(partial(file.read, 2**20), b""), [b""]):
                limits.check_growth(self.path, file.tell())
                try:
                    text = decoder.decode(chunk, final=not chunk)
                except UnicodeError as error:
                    return line + chunk.count(b"\n", 0, getattr(error, "start", 0))
                if "\0" in text:
                    raise BadInput(
                        f"{self.path} holds NUL bytes, so it is no text, or UTF-16 with no byte-order mark. "
                        "Save it as UTF-8, or set data.encoding, as to utf-16-le."
                    )
                if suspect and suspect.search(text):
                    return line
                line += text.count("\n")
            self.size = file.tell()
        # CR ends lines only in a file that has no LF. Elsewhere a stray one must shift nothing.
        self._newline = "\n" if line > 1 else "\r"
        return None

    def __iter__(self) -> Iterator[str]:
        """Yields its lines, without their ends."""
        with opened(self.path) as file, io.TextIOWrapper(file, self._encoding, newline=self._newline) as text:
            for number, line in enumerate(iter(partial(text.readline, self._longest + 1), ""), 1):
                if len(line) > self._longest:
                    raise BadInput(
                        f"{self.path}, line {number}: this line has over {self._longest:,} characters. "
                        "Put each example on a line of its own."
                    )
                yield line.rstrip("\r\n").lstrip("\ufeff")  # files that were joined have a mark at each seam

    def whole(self) -> str:
        if self.size > limits.DOCUMENT:
            raise BadInput(f"{self.path} is over {limits.DOCUMENT // 10**9} GB in one piece. Save it as JSON Lines.")
        return "\n".join(self)
