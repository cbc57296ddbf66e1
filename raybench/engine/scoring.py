"""Scores outputs against references, from files or from lists, for `raybench score` and `raybench.score`."""

import logging
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from raybench.corpora import languages
from raybench.corpora.text import plain_name
from raybench.engine import metric_checks, text_columns, text_lists
from raybench.engine.text_columns import OUTPUTS, REFERENCES, SOURCES, Column
from raybench.errors import BadInput
from raybench.metrics import own
from raybench.metrics import registry as metrics
from raybench.metrics.texts import Score, Texts
from raybench.spec import loading
from raybench.spec.data import Data
from raybench.spec.metric import FUNCTION

log = logging.getLogger(__name__)


class Files(NamedTuple):
    """The files to score, with the fields that the user has named in them."""

    outputs: Path
    references: list[Path]
    sources: Path | None = None
    output_field: str | None = None
    reference_fields: list[str] | None = None
    source_field: str | None = None


class Lists(NamedTuple):
    """The texts to score, as a Python caller gave them."""

    outputs: Iterable[str]
    references: Iterable[str | Iterable[str]]  # one or several for each output
    sources: Iterable[str] | None = None


def score(given: Files | Lists, names: Any, target: str | None, overrides: Mapping[str, Any]) -> dict[str, Score]:
    """Returns each metric's score. `names` is as the spec's `metrics`, and `target` is the references' language."""
    document = {"data": {"name": "text"}, "metrics": "bleu,chrf" if names is None else names}
    with loading.opened(document, overrides) as spec:
        metric_checks.check_names(spec.metrics or [])
        chosen = list(map(metric_checks.expand, spec.metrics or []))
        if not chosen:
            raise BadInput("name at least one metric, as in --metrics bleu,chrf.")
        if any(metric.name == metrics.LOSS for metric in chosen):
            raise BadInput("the loss needs a model. Use `raybench evaluate`, or take it out of --metrics.")
        data = spec.data[0]
        stated = str(target or data.language or data.target or "")
        if stated and not languages.identify(stated):
            raise BadInput(f"--target {stated}: this is not a language. Give a code such as de.")
        texts = _from_files(given, stated, data) if isinstance(given, Files) else _from_lists(given, stated)
        blank = list(texts.references).count([""])
        if blank:
            log.warning("%s of the %s references are empty.", f"{blank:,}", f"{len(texts.references):,}")
        scores = {}
        for index, metric in enumerate(chosen):
            with metric_checks.blamed_on(index, metric):
                loaded = own.register(metric) if FUNCTION in metric.options else metric
                scores[metric.name] = metrics.score(loaded, texts)
    return scores


def _from_lists(given: Lists, label: str) -> Texts:
    """Checks the lists, and trims their texts as a file's are."""
    outputs = text_lists.texts_in(given.outputs, "outputs")
    references = []
    for index, entry in enumerate(text_lists.listed(given.references, "references")):
        several = [entry] if isinstance(entry, str) else text_lists.texts_in(entry, f"references[{index}]")
        references.append([text.strip() for text in several if text.strip()] or [""])
    sources = None if given.sources is None else text_lists.texts_in(given.sources, "sources")
    if len(references) != len(outputs):
        raise BadInput(
            f"there are {len(outputs):,} outputs and {len(references):,} references. Give one for each output, or a "
            "list for each. From sacreBLEU's sets of references, that is zip(*sets)."
        )
    if sources is not None and len(sources) != len(outputs):
        raise BadInput(f"there are {len(outputs):,} outputs and {len(sources):,} sources. Give one for each output.")
    if not any(map(any, references)):
        raise BadInput("there are no references, or all are empty. Give one for each output.")
    language = languages.identify(label)
    return Texts(
        [text.strip() for text in outputs],
        references,
        language.code if language else None,
        None if sources is None else [text.strip() for text in sources],
    )


def _from_files(files: Files, stated: str, data: Data) -> Texts:
    """Reads and aligns the files."""
    label = stated or _language_in_name(files.references[0])
    warnings: list[str] = []
    reference_sets = [
        text_columns.read(path, REFERENCES, field, label, data, warnings)
        for path, field in _reference_fields(files.references, files.reference_fields)
    ]
    outputs = text_columns.read(files.outputs, OUTPUTS, files.output_field, label, data, warnings)
    _refuse_same_field(outputs, reference_sets, files)
    columns = [*reference_sets, outputs]
    if files.sources:
        columns.append(text_columns.read(files.sources, SOURCES, files.source_field, None, data, warnings))

    texts = _aligned(columns)
    set_count = len(reference_sets)
    references = []
    for example in zip(*texts[:set_count], strict=True):
        references.append([text for text in chain(*example) if text] or [""])
    for warning in dict.fromkeys(warnings):
        log.warning(warning)
    language = languages.identify(label) if label else languages.of_field(reference_sets[0].field)
    sources = [row[0] for row in texts[-1]] if files.sources else None
    return Texts([row[0] for row in texts[set_count]], references, language.code if language else None, sources)


def _language_in_name(path: Path) -> str | None:
    """Returns the `de` of test.de, test.de.txt or test.de.jsonl."""
    name = Path(plain_name(path))
    if name.suffix.lower() in (".txt", *text_columns.TABLES):
        name = Path(name.stem)
    label = name.suffix[1:]
    return label if languages.identify(label) else None


def _reference_fields(paths: list[Path], fields: list[str] | None) -> list[tuple[Path, str | None]]:
    """Pairs the files with the fields: each with its own, or every field with one file, or one with every file."""
    if not fields:
        return [(path, None) for path in paths]
    if len(paths) == 1 or len(fields) == 1:
        return [(path, field) for path in paths for field in fields]
    if len(paths) != len(fields):
        raise BadInput(
            f"there are {len(paths)} of --ref and {len(fields)} of --ref-field. Give one field for each file."
        )
    return list(zip(paths, fields, strict=True))


def _refuse_same_field(outputs: Column, reference_sets: list[Column], files: Files) -> None:
    if outputs.field is None or (files.output_field and files.reference_fields):
        return
    if any(one.field == outputs.field and one.path.samefile(outputs.path) for one in reference_sets):
        raise BadInput(
            f"{outputs.path}: {outputs.field!r} would be both the outputs and the references. "
            "Name their fields with --hyp-field and --ref-field."
        )


def _aligned(columns: list[Column]) -> list[list[list[str]]]:
    """Returns each file's texts, all of one length and in the order of the first, which holds references."""
    first = columns[0]
    if not any(map(any, first.texts)):
        raise BadInput(f"{first.path} is empty. Give one reference on each line.")
    columns = [text_columns.in_order_of(column, first) for column in columns]
    # An editor's blank lines at the end aren't examples. An empty output beside a reference is one.
    count = max(number for column in columns for number, row in enumerate(column.texts, 1) if any(row))
    if any(len(column.texts) < count for column in columns):
        other = next(column for column in columns if len(column.texts) != len(first.texts))
        raise BadInput(
            f"{other.describe()} and {first.describe()}. Give each one for each example, and an empty one for an "
            "empty output."
        )
    return [column.texts[:count] for column in columns]
