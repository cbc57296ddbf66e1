"""Matches files whose names differ in the side alone, apart from `src`, `ref` and a reference's number."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from raybench.corpora import fields, languages
from raybench.corpora.text import COMPRESSED
from raybench.errors import BadInput

_NO_CORPUS = re.compile(r"(^|/)(vocab|dict|readme|licen[cs]e)\b[^/]*$", re.IGNORECASE)
_NUMBER = r"[._-]?(?P<number>\d{1,2}|[A-Z])(?![^\W_])"
_ROLE = re.compile(rf"(?<![^\W_])(?i:(?P<source>src|source)|ref|reference|tgt|trg|target)(?:{_NUMBER}|(?![^\W_]))")
_ROLE_FOLDER = re.compile(r"(?<![^/])(sources|references)/")
_WORDS = (
    r"[^\W_]+",
    r"[^./]+",
    r"(?<![^\W_])[A-Za-z]+(?=\d{1,2}(?![^\W_]))",  # The de of de0.
    r"(?<![^\W_])ref(erence)?(?=[A-Z](?![^\W_]))",  # The ref of refA.
)

NameAround = tuple[str, str]  # A name, before and after the word that gives its side.


class FileSide(NamedTuple):
    """A file, with what its name says."""

    word: str
    path: Path
    exact_around: NameAround  # The name around the word, with any `src`, `ref` or number still in it.
    is_source: bool  # It is marked `src`.
    number: str  # It is empty unless the file is one of several references.


class FileMatch(NamedTuple):
    """A source file with its files of references, and the name of the part that they make."""

    name: str
    source: FileSide
    references: list[FileSide]
    unread: list[FileSide]  # These are further files of the source, when numbered references are read backwards.


def sides_of(files: Mapping[str, Path], wanted: str | None, side: str) -> dict[NameAround, list[FileSide]]:
    """Returns the files with a word in their name that is the wanted side, or a usual name for it."""
    found: dict[NameAround, list[FileSide]] = {}
    for name, path in files.items():
        name = COMPRESSED.sub("", name)
        for start, end in _spans(name):
            word = name[start:end]
            if word != wanted and languages.directions_in(word):
                continue
            is_the_side = languages.matches(word, wanted) if wanted else word.lower() in fields.USUAL[side]
            if is_the_side:
                around, file = _without_marks(word, path, name[:start], name[end:])
                found.setdefault(around, []).append(file)
    return found


def _spans(name: str) -> list[tuple[int, int]]:
    """Returns where a side's word could be. In `europarl.de-en.de`, the direction isn't the side."""
    if _NO_CORPUS.search(name):
        return []
    directions = [range(*match.span(1)) for match in languages.directions_in(name)][:1]
    spans = {match.span() for pattern in (languages.WORD, *_WORDS) for match in re.finditer(pattern, name)}
    return [span for span in sorted(spans) if not any(span[0] in direction for direction in directions)]


def _without_marks(word: str, path: Path, before: str, after: str) -> tuple[NameAround, FileSide]:
    """Returns what is left of a name without its side, its `src` or `ref` and its number, and the file's details."""
    numbered = re.match(_NUMBER, after)
    number = numbered["number"] if numbered else ""
    rest = after[numbered.end() :] if numbered else after
    name = f"{before}\0{rest}"  # NUL holds the word's place
    role = _ROLE.search(name, name.rfind("/") + 1)
    if role:
        number = number or role["number"] or ""
        left, right = name[: role.start()], name[role.end() :]
        # One separator goes with the mark.
        name = left[:-1] + right if left.endswith((".", "_", "-")) else left + right.lstrip("._-")
        name = _ROLE_FOLDER.sub("", name)
    start, _, end = name.partition("\0")
    return (start, end), FileSide(word, path, (before, after), bool(role and role["source"]), number)


def _closest(found: list[FileSide], wanted: str | None) -> list[FileSide]:
    """Prefers the very word that was asked for, and then a language with no region: `fra` before `fra-CA`."""
    exact = [file for file in found if file.word == wanted]
    best = exact or [file for file in found if file.word.isalpha()] or found
    for file in best:
        if file.word != best[0].word:
            side = wanted or "the same side"
            raise BadInput(f"{best[0].path} and {file.path} could both be {side}. Name one, or move one away.")
    return best


def matches(files: Mapping[str, Path], source: str | None, target: str | None, *, any_ref: bool) -> Iterator[FileMatch]:
    """Yields each source file with its references. With `any_ref`, a file such as `test.ref0` may be the target."""
    targets = sides_of(files, target, "target")
    if any_ref:
        targets = sides_of(files, "reference", "") | sides_of(files, "ref", "") | targets
    for around, sources in sides_of(files, source, "source").items():
        if around in targets:
            yield from _matches(around, _closest(sources, source), _closest(targets[around], target))


def _matches(around: NameAround, sources: list[FileSide], targets: list[FileSide]) -> Iterator[FileMatch]:
    sources = sorted(sources, key=_order)
    references: dict[FileSide, list[FileSide]] = {}
    for target in sorted([file for file in targets if not file.is_source] or targets, key=_order):
        twins = [file for file in sources if file.exact_around == target.exact_around]
        # In train.en.1 beside train.de.1 the number is a shard's, and must be the same.
        others = [file for file in sources if not (file.number and target.number)]
        marked = [file for file in others if file.is_source]
        fitting = marked or twins or others
        if fitting and fitting[0].path != target.path:
            references.setdefault(fitting[0], []).append(target)
    for source, own in references.items():
        same = source.exact_around == own[0].exact_around
        unread = [file for file in sources if file.number and file not in references]
        yield FileMatch(name_of(source.exact_around if same else around), source, own, [] if same else unread)


def _order(file: FileSide) -> tuple[int, str]:
    """Returns a sort key that puts a file with no number first, and 2 before 10."""
    return len(file.number), file.number


def name_of(around: NameAround) -> str:
    """Returns a part's name from what its files' names share: `train.tok.` and `.txt` make `train.tok`."""
    before = around[0].rstrip("._-")
    after = re.sub(r"(?i)\.txt$", "", around[1])
    if not before or before.endswith("/"):
        after = after.lstrip("._-/")
    pieces = (before + after).strip("/").split("/")
    return "/".join(dict.fromkeys(pieces)) or "corpus"  # FLORES's dev/eng_Latn.dev is just dev
