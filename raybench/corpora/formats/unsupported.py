"""Refuses subtitles, web pages and programs' resource files, whose lines aren't sentences."""

import re
from itertools import islice
from pathlib import Path

from raybench.corpora import languages
from raybench.corpora.parts import ReadOptions
from raybench.corpora.text import TextFile, suffix_of
from raybench.errors import BadInput

_SUBTITLES = (
    "holds subtitles, whose cues aren't aligned sentences. Align the two languages with a subtitle aligner, "
    "and save the pairs as TMX or CSV."
)
_RESOURCES = (
    "is a resource file of keys and values, not of sentences. Export both languages from your localization tool "
    "as XLIFF, PO or CSV."
)
_PAGES = "is a web page, whose lines aren't aligned sentences. Extract and align its text first."
_COMPILED = "is a compiled gettext catalog. Give its .po file, which `msgunfmt` can write."
_TEMPLATE = "is a gettext template, which has no translations. Give a .po file."
_PROBLEMS = {
    **dict.fromkeys(("srt", "vtt", "webvtt", "ass", "ssa", "sbv", "sub", "smi", "sami", "stl"), _SUBTITLES),
    **dict.fromkeys(("ttml", "dfxp", "itt", "scc", "lrc"), _SUBTITLES),
    **dict.fromkeys(("properties", "strings", "stringsdict", "xcstrings", "resx", "resw", "resjson"), _RESOURCES),
    **dict.fromkeys(("ini", "cfg", "toml", "yml", "yaml", "arb", "ftl", "lang", "rc", "dtd"), _RESOURCES),
    **dict.fromkeys(("php", "js", "ts"), _RESOURCES),
    **dict.fromkeys(("html", "htm", "xhtml"), _PAGES),
    "mo": _COMPILED,
    "pot": _TEMPLATE,
}
_CUE = re.compile(r"\s*[\d:]+:\d\d[.,]\d+\s*(-->|,)\s*[\d:]+:\d\d[.,]\d+")
_KEY = re.compile(r'\s*"?[A-Za-z][\w.-]+"?\s*=|msg(id|str) "')


def refusal(path: Path, options: ReadOptions) -> BadInput | None:
    """Returns the error for a file whose name says that it is of such a kind."""
    suffix = suffix_of(path)[1:]
    sides = filter(None, (options.source, options.target))
    # For Arabic and Tsonga, train.arb and train.ts are sides.
    if suffix not in _PROBLEMS or any(languages.matches(suffix, side) for side in sides):
        return None
    return BadInput(f"{path} can't be read: a .{suffix} file {_PROBLEMS[suffix]}")


def check_lines(source: TextFile, target: TextFile) -> None:
    """Refuses two such files under other names, as in film.srt.en or messages_en.txt."""
    head = islice(zip(source, target, strict=False), 50)
    rows = [row for row in head if row[0].strip() and not row[0].startswith(("#", "!", ";"))]  # without comments
    if sum(bool(_CUE.match(line)) for line, _ in rows) > len(rows) / 10:
        raise BadInput(f"{source.path} {_SUBTITLES}")
    if sum(all(map(_KEY.match, row)) for row in rows) > len(rows) * 0.8:
        raise BadInput(f"{source.path} {_RESOURCES}")
