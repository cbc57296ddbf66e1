"""A file for each article: CNN/DailyMail's `.story` and XSum's `.summary`, with their makers' lists of splits."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from raybench.corpora import limits
from raybench.corpora.parts import Marked, Part, Wanted
from raybench.corpora.store import Facts, Pair
from raybench.corpora.text import TextFile
from raybench.errors import BadInput

_ENDS = (".", "!", "?", "'", "`", '"', "’", "”", ")")


def find(files: Mapping[str, Path]) -> list[Part]:
    articles = {path.stem: path for path in files.values() if path.suffix in (".story", ".summary")}
    lists: dict[str, list[str]] = {}
    for path in files.values() if articles else []:
        if match := re.fullmatch(r"all_(train|val|test)\.txt", path.name):
            lists[match[1]] = [hashlib.sha1(url).hexdigest() for url in path.read_bytes().split()]
        elif re.fullmatch(r"XSum-.*SPLIT.*\.json", path.name):
            lists |= json.loads(TextFile(path, longest=limits.DOCUMENT).whole())
    if not lists and len(articles) <= len(files) / 2:
        return []  # as train.summary, beside train.document
    parts = []
    for name, ids in (lists or {"articles": sorted(articles)}).items():
        if paths := [articles[one] for one in ids if one in articles]:
            read = _story if paths[0].suffix == ".story" else _summary
            parts.append(Part(name, paths, partial(_read, paths, read, len(ids))))
    return parts


def _read(paths: list[Path], read: Callable[[Path, str], Pair], listed: int, wanted: Wanted, facts: Facts) -> Marked:
    wanted.refuse_references()
    facts["source"], facts["target"] = ("article", "highlights") if read is _story else ("document", "summary")
    if listed > len(paths):
        facts["warnings"].append(f"only {len(paths):,} of the {listed:,} articles in its list are there.")
    return ((read(path, TextFile(path, wanted, facts["warnings"]).whole()), None) for path in paths)


def _story(path: Path, text: str) -> Pair:
    """As in version 3.0.0 (See, Liu and Manning 2017), where a line that lacks its full stop is given one."""
    article, *highlights = (
        [line if line.endswith(_ENDS) else f"{line} ." for line in map(str.strip, piece.split("\n")) if line]
        for piece in re.split(r"(?m)^\s*@highlight\s*$", text)
    )
    return Pair(" ".join(article), "\n".join(line for lines in highlights for line in lines))


def _summary(path: Path, text: str) -> Pair:
    _, *pieces = re.split(r"\[(?:SN|XSUM)]([A-Z-]+)\[(?:SN|XSUM)]", text)
    sections = dict(zip(pieces[::2], pieces[1::2], strict=True))
    summary = sections.get("FIRST-SENTENCE", sections.get("INTRODUCTION"))
    if summary is None or "RESTBODY" not in sections:
        raise BadInput(f"{path} lacks XSum's FIRST-SENTENCE or RESTBODY section. Mend it, or move it away.")
    return Pair("\n".join(filter(None, map(str.strip, sections["RESTBODY"].split("\n")))), summary)
