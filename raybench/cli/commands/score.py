"""`raybench score` scores a file of outputs against files of references."""

import json
import logging
from argparse import Namespace
from itertools import chain
from pathlib import Path

from raybench.cli import scored_files
from raybench.cli.scored_files import OUTPUTS, REFERENCES, SOURCES, Column
from raybench.corpora import languages
from raybench.corpora.text import plain_name
from raybench.engine import metric_checks
from raybench.errors import BadInput
from raybench.metrics import registry as metrics
from raybench.metrics.texts import Score, Texts
from raybench.spec import loading, overrides
from raybench.spec.data import Data

log = logging.getLogger(__name__)


def command(arguments: Namespace) -> None:
    changes = overrides.parse(arguments.set)
    with loading.opened({"data": {"name": "text"}, "metrics": arguments.metrics or "bleu,chrf"}, changes) as spec:
        metric_checks.check_names(spec.metrics or [])
        chosen = list(map(metric_checks.expand, spec.metrics or []))
        if not chosen:
            raise BadInput("name at least one metric, as in --metrics bleu,chrf.")
        if any(metric.name == metrics.LOSS for metric in chosen):
            raise BadInput("the loss needs a model. Use `raybench evaluate`, or take it out of --metrics.")
        texts = _texts(arguments, spec.data[0])
        scores = {}
        for index, metric in enumerate(chosen):
            with metric_checks.blamed_on(index, metric):
                scores[metric.name] = metrics.score(metric, texts)
    print_scores(scores, arguments.json)


def _texts(arguments: Namespace, data: Data) -> Texts:
    """Reads and aligns the files that the arguments name."""
    stated = arguments.target or data.language or data.target
    if stated and not languages.identify(str(stated)):
        raise BadInput(f"--target {stated}: this is not a language. Give a code such as de.")
    label = str(stated) if stated else _language_in_name(arguments.ref[0])

    warnings: list[str] = []
    reference_sets = [
        scored_files.read(path, REFERENCES, field, label, data, warnings)
        for path, field in _reference_fields(arguments.ref, arguments.ref_field)
    ]
    outputs = scored_files.read(arguments.hyp, OUTPUTS, arguments.hyp_field, label, data, warnings)
    _refuse_same_field(outputs, reference_sets, arguments)
    columns = [*reference_sets, outputs]
    if arguments.src:
        columns.append(scored_files.read(arguments.src, SOURCES, arguments.src_field, None, data, warnings))

    texts = _aligned(columns)
    set_count = len(reference_sets)
    references = []
    for example in zip(*texts[:set_count], strict=True):
        references.append([text for text in chain(*example) if text] or [""])
    blank = references.count([""])
    if blank:
        warnings.append(f"{blank:,} of the {len(references):,} references are empty.")
    for warning in dict.fromkeys(warnings):
        log.warning(warning)
    language = languages.identify(label) if label else languages.of_field(reference_sets[0].field)
    sources = [row[0] for row in texts[-1]] if arguments.src else None
    return Texts([row[0] for row in texts[set_count]], references, language.code if language else None, sources)


def _language_in_name(path: Path) -> str | None:
    """Returns the `de` of test.de, test.de.txt or test.de.jsonl."""
    name = Path(plain_name(path))
    if name.suffix.lower() in (".txt", *scored_files.TABLES):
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


def _refuse_same_field(outputs: Column, reference_sets: list[Column], arguments: Namespace) -> None:
    if outputs.field is None or (arguments.hyp_field and arguments.ref_field):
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
    columns = [scored_files.in_order_of(column, first) for column in columns]
    # An editor's blank lines at the end aren't examples. An empty output beside a reference is one.
    count = max(number for column in columns for number, row in enumerate(column.texts, 1) if any(row))
    if any(len(column.texts) < count for column in columns):
        other = next(column for column in columns if len(column.texts) != len(first.texts))
        raise BadInput(
            f"{other.describe()} and {first.describe()}. Give each one for each example, and an empty one for an "
            "empty output."
        )
    return [column.texts[:count] for column in columns]


def print_scores(scores: dict[str, Score], as_json: bool) -> None:
    """Prints each score with its signature. With `as_json`, prints the values as JSON, and logs the signatures."""
    if as_json:
        print(json.dumps({name: one.value for name, one in scores.items()}, indent=2))
    show = log.info if as_json else print
    width = max(map(len, scores))
    for name, one in scores.items():
        digits = 2 if name in metrics.METRICS and metrics.METRICS[name].scale == 100 else 4
        show(f"{name:<{width}} {one.value:7.{digits}f}  {one.signature}")
