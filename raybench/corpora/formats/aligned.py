"""Reads corpora with a file for each side: `train.en` beside `train.de`, IWSLT's files, and FLORES's folder."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

from raybench.corpora import fields, limits
from raybench.corpora.formats import file_names, markup, units, unsupported
from raybench.corpora.formats.file_names import FileMatch
from raybench.corpora.parts import PairsWithSplits, Part, ReadOptions
from raybench.corpora.store import Facts, Pair
from raybench.corpora.text import TextFile, plain_name
from raybench.errors import BadInput

_TAG = re.compile(r"\s*</?(doc|url|keywords|speaker|talkid|title|description|reviewer|translator)\b")


def find(files: Mapping[str, Path], options: ReadOptions) -> list[Part]:
    """Returns a part for each source file, with its one or more files of references."""
    found = list(file_names.matches(files, options.source, options.target, any_ref=not options.one_of_several))
    if not found and fields.only_languages(options) and not options.one_of_several:
        found = list(file_names.matches(files, None, None, any_ref=True))  # as train.src and train.tgt
    parts = {}
    for match in found:
        paths = tuple(side.path for side in (match.source, *match.references))
        parts[paths] = Part(match.name, list(paths), partial(_read, match))
    return list(parts.values())


def _read(match: FileMatch, options: ReadOptions, facts: Facts) -> PairsWithSplits:
    options.refuse_references()
    facts.update(source=match.source.word, target=match.references[0].word)
    files = [TextFile(side.path, options, facts["warnings"]) for side in (match.source, *match.references)]
    if match.unread:
        names = ", ".join(side.path.name for side in match.unread)
        facts["warnings"].append(f"a pair has one source, so {match.source.path.name} is read, and not {names}.")
    name = plain_name(match.source.path).lower()
    if name.endswith((".xml", ".sgm", ".sgml")):
        rows = _by_segment(files, facts)
    else:
        unsupported.check_lines(files[0], files[1])
        rows = _untagged(files, facts) if ".tags." in name else _by_line(files)
    return ((Pair(row[0], row[1], row[2:]), None) for row in rows)


def _by_line(files: list[TextFile]) -> Iterator[tuple[str, ...]]:
    rows = zip_longest(*files)
    for row in rows:
        if None not in row:
            yield row
        elif any(line and line.strip() for later in chain([row], rows) for line in later):
            # An editor's blank lines at the end are harmless, but these lines have text.
            counts = [sum(1 for _ in file) for file in files]
            other = next(number for number, count in enumerate(counts) if count != counts[0])
            raise BadInput(
                f"{files[0].path} has {counts[0]:,} lines and {files[other].path} has {counts[other]:,}. "
                "Line-aligned files need one line for each pair: find where they diverge."
            )


def _untagged(files: list[TextFile], facts: Facts) -> Iterator[tuple[str, ...]]:
    """Yields the rows of IWSLT's `train.tags` files, without the lines of tags."""
    for number, row in enumerate(_by_line(files), 1):
        tags = [bool(_TAG.match(line)) for line in row]
        if all(tags):
            facts["left_out"]["it is a talk's tag line, such as <url> or <title>"] += 1
        elif any(tags):
            other = files[tags.index(not tags[0])]
            raise BadInput(
                f"{files[0].path} and {other.path} part at line {number}, which is a tag in one. Align them."
            )
        else:
            yield row


def _by_segment(files: list[TextFile], facts: Facts) -> Iterator[tuple[str, ...]]:
    """Yields the rows of XML or SGML files, matched by their documents' and segments' ids."""
    sources, *references = map(markup.segments, files)
    for file, targets in zip(files[1:], references, strict=True):
        lone = [label for label in sources | targets if label not in sources or label not in targets]
        if lone:
            raise BadInput(
                f"{files[0].path} has {len(sources):,} segments and {file.path} has {len(targets):,}, "
                f"and {lone[0]} is in only one. Give both the same segments."
            )
    for label, (source, *other_sources) in sources.items():
        texts = [source, *(text for targets in references for text in targets[label])]
        facts["changed"].update(units.changes_in(texts))
        limits.check_text(max(len(text.text) for text in texts), f"{files[0].path}: {label}")
        for _ in other_sources:
            facts["left_out"]["another translator's text was taken as its segment's source"] += 1
        yield tuple(text.text for text in texts)
