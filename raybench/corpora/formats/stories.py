"""Reads corpora with a file for each article: CNN/DailyMail's `.story` and XSum's `.summary` files."""

import hashlib
import json
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from raybench.corpora import limits
from raybench.corpora.parts import PairsWithSplits, Part, ReadOptions
from raybench.corpora.store import Facts, Pair
from raybench.corpora.text import TextFile
from raybench.errors import BadInput

_ENDS = (".", "!", "?", "'", "`", '"', "’", "”", ")")


def find(files: Mapping[str, Path]) -> list[Part]:
    """Returns a part for each of the makers' lists of splits or, without those, one part with every article."""
    articles = {path.stem: path for path in files.values() if path.suffix in (".story", ".summary")}
    if not articles:
        return []
    lists: dict[str, list[str]] = {}
    for path in files.values():
        url_list = re.fullmatch(r"all_(train|val|test)\.txt", path.name)
        if url_list:
            lists[url_list[1]] = [hashlib.sha1(url).hexdigest() for url in path.read_bytes().split()]
        elif re.fullmatch(r"XSum-.*SPLIT.*\.json", path.name):
            lists |= _xsum_lists(path)
    if not lists and len(articles) <= len(files) / 2:
        return []  # as train.summary, beside train.document
    lists = lists or {"articles": sorted(articles)}
    unlisted = len(articles.keys() - {one for ids in lists.values() for one in ids})
    parts = []
    for name, ids in lists.items():
        paths = [articles[one] for one in ids if one in articles]
        if paths:
            parts.append(Part(name, paths, partial(_read, paths, len(ids), unlisted), f"{len(ids)} {unlisted}"))
            unlisted = 0  # only the first part reports them
    return parts


def _xsum_lists(path: Path) -> dict[str, list[str]]:
    try:
        lists = json.loads(TextFile(path, longest=limits.DOCUMENT).whole())
        return {split: list(map(str, ids)) for split, ids in lists.items()}
    except (ValueError, AttributeError, TypeError):
        raise BadInput(f"{path} is not a JSON object with a list of ids for each split. Get it again.") from None


def _read(paths: list[Path], listed: int, unlisted: int, options: ReadOptions, facts: Facts) -> PairsWithSplits:
    options.refuse_references()
    are_stories = paths[0].suffix == ".story"
    facts["source"], facts["target"] = ("article", "highlights") if are_stories else ("document", "summary")
    if listed > len(paths):
        facts["warnings"].append(f"only {len(paths):,} of the {listed:,} articles in its list are there.")
    if unlisted:
        facts["left_out"]["its article is in no split's list"] += unlisted
    for path in paths:
        text = TextFile(path, options, facts["warnings"]).whole()
        limits.check_text(len(text), str(path))
        pair = _story(text, facts) if are_stories else _summary(path, text)
        yield pair, None


def _story(text: str, facts: Facts) -> Pair:
    """Returns a story's pair as in version 3.0.0 (See et al. 2017), which ends every line with a full stop."""
    pieces = [_lines(piece) for piece in re.split(r"(?m)^\s*@highlight\s*$", text)]
    if not all(line.endswith(_ENDS) for lines in pieces for line in lines):
        facts["changed"]["a line with no full stop was given one, as in CNN/DailyMail 3.0.0"] += 1
    article, *highlights = ([line if line.endswith(_ENDS) else f"{line} ." for line in lines] for lines in pieces)
    return Pair(" ".join(article), "\n".join(line for lines in highlights for line in lines))


def _summary(path: Path, text: str) -> Pair:
    _, *pieces = re.split(r"\[(?:SN|XSUM)]([A-Z-]+)\[(?:SN|XSUM)]", text)
    sections = dict(zip(pieces[::2], pieces[1::2], strict=True))
    summary = sections.get("FIRST-SENTENCE", sections.get("INTRODUCTION"))
    if summary is None or "RESTBODY" not in sections:
        raise BadInput(f"{path} lacks XSum's FIRST-SENTENCE or RESTBODY section. Fix it, or move it away.")
    return Pair("\n".join(_lines(sections["RESTBODY"])), summary)


def _lines(text: str) -> list[str]:
    return [line for line in map(str.strip, text.split("\n")) if line]
