"""Tells records from plain lines by their first lines, for the inputs of `generate` that have no suffix to say so."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress

from raybench.corpora import fields

HEAD_LINES = 5  # within which inputs must show that they are records
IDS = ("id", "idx", "index", "doc_id", "segment_id")
QUESTIONS = ("user", "prompt")

_JSON_START = re.compile(r'\s*[\[{][\s\[{]*("|$)')
_NAME = re.compile(r"\w([\w .-]{0,30}\w)?")


def fitting(present: list[str], names: Iterable[str]) -> list[str]:
    """Returns the fields that have one of these names, or are in one of these languages."""
    return list(dict.fromkeys(field for name in names for field in fields.candidates(present, "", name)))


def may_be_records(head: list[str], language: str | None) -> bool:
    """Tells whether inputs that start with these HEAD_LINES may be more than lines of plain text."""
    first = next((line for line in head if line.strip()), "")
    return bool(_JSON_START.match(first)) or have_a_header(head, language) or are_one_quoted_column(head, language)


def are_json(lines: list[str]) -> bool:
    """Tells whether the lines are meant as JSON, valid or not, and don't just begin with a bracket and a quote mark."""
    first = next((line.strip() for line in lines if line.strip()), "")
    if not _JSON_START.match(first):
        return False
    with suppress(ValueError, RecursionError):
        json.loads("\n".join(lines), strict=False)
        return True
    return first.endswith(("{", "[", "}", ","))


def have_a_header(lines: list[str], language: str | None) -> bool:
    """Tells whether one of the first lines is like `id,dialogue,summary`: bare names, with a usual one among them."""
    sources = _names_of_sources(language)
    for number, line in enumerate(lines[:HEAD_LINES]):
        cells = re.split(r"[,;\t]", line.rstrip())
        labels = list(filter(None, (cell.strip(' "') for cell in cells)))
        has_bare_index = len(cells) == 2 and not cells[0]  # as pandas writes `,dialogue`
        are_names = len(labels) + has_bare_index > 1 and all(map(_NAME.fullmatch, labels))
        if are_names and (fitting(labels, sources) or fields.plain(labels[0]) in IDS):
            # Prose, such as "Text, please", has a space after its comma, and one usual name at most.
            is_tight = not any(cell.startswith(" ") for cell in cells)
            has_two_usual = len(fitting(labels, [*sources, *IDS, *fields.USUAL["target"]])) > 1
            return is_tight or has_two_usual if number == 0 else is_tight and has_two_usual
    return False


def are_one_quoted_column(lines: list[str], language: str | None) -> bool:
    """Tells whether a lone name such as `dialogue` stands above a text that starts with a quote mark."""
    name = lines[0].strip().strip('"') if lines else ""
    is_usual = name in _names_of_sources(language)
    return is_usual and any(line.startswith('"') for line in lines[1:HEAD_LINES])


def _names_of_sources(language: str | None) -> list[str]:
    return [*fields.USUAL["source"], *QUESTIONS, *filter(None, [language])]
