"""A file for each side: `train.en` beside `train.de`, IWSLT's `train.tags` and XML, or FLORES's folder."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

from raybench.corpora import fields, languages
from raybench.corpora.formats import markup
from raybench.corpora.parts import Marked, Part, Wanted
from raybench.corpora.store import Facts, Pair
from raybench.corpora.text import COMPRESSED, TextFile, plain_name
from raybench.errors import BadInput

_TAG = re.compile(r"\s*</?(doc|url|keywords|speaker|talkid|title|description|reviewer|translator)\b")
_NO_CORPUS = re.compile(r"(^|/)(vocab|dict|readme|licen[cs]e)\b[^/]*$", re.IGNORECASE)

Blank = tuple[str, str]  # a name, before and after the word that gives its side


def sides_of(files: Mapping[str, Path], wanted: str | None, side: str) -> dict[Blank, list[tuple[str, Path]]]:
    """The files with a word in their name that is the wanted side, or a usual name for it. Exact words come alone."""
    found: dict[Blank, list[tuple[str, Path]]] = {}
    for name, path in files.items():
        name = re.sub(r"-(src|ref)(?=\.\w+\.sgm$)", "", COMPRESSED.sub("", name))
        # In `europarl.de-en.de`, the direction isn't the side.
        directions = [range(*match.span(1)) for match in languages.directions_in(name)][:1]
        spans = {
            match.span() for pattern in (languages.WORD, r"[^\W_]+", r"[^./]+") for match in re.finditer(pattern, name)
        }
        for start, end in [] if _NO_CORPUS.search(name) else sorted(spans):
            word = name[start:end]
            if (word != wanted and "-" in word and word.islower()) or any(start in span for span in directions):
                continue
            if languages.matches(word, wanted) if wanted else word.lower() in fields.USUAL[side]:
                found.setdefault((name[:start], name[end:]), []).append((word, path))
    return {blank: [entry for entry in entries if entry[0] == wanted] or entries for blank, entries in found.items()}


def find(files: Mapping[str, Path], wanted: Wanted) -> list[Part]:
    """The files whose names differ in the side alone."""
    parts = _paired(files, wanted.source, wanted.target)
    if not parts and fields.only_languages(wanted) and not wanted.one_of_several:
        parts = _paired(files, None, None)  # as train.src and train.tgt
    return parts


def _paired(files: Mapping[str, Path], source: str | None, target: str | None) -> list[Part]:
    sources, targets = sides_of(files, source, "source"), sides_of(files, target, "target")
    parts = {}
    for blank in (blank for blank in sources if blank in targets):
        for found, side in ((sources[blank], source or "source"), (targets[blank], target or "target")):
            if len(found) > 1:
                raise BadInput(f"{found[0][1]} and {found[1][1]} could both be {side}. Name one, or move one away.")
        (one, left), (other, right) = sources[blank][0], targets[blank][0]
        words, paths = (one, other), (left, right)
        if paths[0] != paths[1]:
            parts[paths] = Part(name_of(blank), list(paths), partial(_read, words, paths))
    return list(parts.values())


def name_of(blank: Blank) -> str:
    """`train.tok.` and `.txt` make `train.tok`."""
    before, after = blank[0].rstrip("._-"), re.sub(r"(?i)\.txt$", "", blank[1])
    name = (before + (after.lstrip("._-/") if before[-1:] in ("", "/") else after)).strip("/")
    return "/".join(dict.fromkeys(name.split("/"))) or "corpus"  # FLORES's dev/eng_Latn.dev is just dev


def _read(words: tuple[str, str], paths: tuple[Path, Path], wanted: Wanted, facts: Facts) -> Marked:
    wanted.refuse_references()
    facts["source"], facts["target"] = words
    source, target = (TextFile(path, wanted, facts["warnings"]) for path in paths)
    name = plain_name(source.path).lower()
    if name.endswith((".xml", ".sgm")):
        return ((pair, None) for pair in _by_segment(source, target))
    return ((pair, None) for pair in (_untagged if ".tags." in name else _by_line)(source, target))


def _by_line(source: TextFile, target: TextFile) -> Iterator[Pair]:
    lines = zip_longest(source, target)
    for number, sides in enumerate(lines):
        if None in sides:
            rest = [bool((one or other or "").strip()) for one, other in chain([sides], lines)]
            if any(rest):  # an editor's blank lines at the end are no fault
                counts = [number if side is None else number + len(rest) for side in sides]
                raise BadInput(
                    f"{source.path} has {counts[0]:,} lines and {target.path} has {counts[1]:,}. "
                    "Line-aligned files need one line for each pair: find where they part."
                )
            return
        yield Pair(*sides)


def _untagged(source: TextFile, target: TextFile) -> Iterator[Pair]:
    for number, pair in enumerate(_by_line(source, target), 1):
        tags = [bool(_TAG.match(side)) for side in (pair.source, pair.target)]
        if tags[0] != tags[1]:
            raise BadInput(f"{source.path} and {target.path} part at line {number}, which is a tag in one. Align them.")
        if not tags[0]:
            yield pair


def _by_segment(source: TextFile, target: TextFile) -> Iterator[Pair]:
    sources, targets = markup.segments(source), markup.segments(target)
    if lone := [label for label in sources | targets if label not in sources or label not in targets]:
        raise BadInput(
            f"{source.path} has {len(sources):,} segments and {target.path} has {len(targets):,}, "
            f"and {lone[0]} is in only one. Give both the same segments."
        )
    return (Pair(text, targets[label]) for label, text in sources.items())
