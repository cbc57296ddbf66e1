"""`raybench score`."""

import json
import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

from raybench.corpora import languages
from raybench.corpora.parts import Wanted
from raybench.corpora.text import TextFile, plain_name
from raybench.errors import BadInput
from raybench.execution import scoring
from raybench.metrics import table as metrics
from raybench.metrics.texts import Score, Texts
from raybench.spec import loading, overrides

log = logging.getLogger(__name__)


def command(arguments: Namespace) -> None:
    changes = overrides.parse(arguments.set)
    with loading.opened({"data": {"name": "text"}, "metrics": arguments.metrics or "bleu,chrf"}, changes) as spec:
        scoring.check_names(spec.metrics or [])
        chosen = list(map(scoring.expand, spec.metrics or []))
        if not chosen:
            raise BadInput("name a metric or more, as in --metrics bleu,chrf.")
        if any(metric.name == metrics.LOSS for metric in chosen):
            raise BadInput("the loss needs a model. Use `raybench evaluate`, or take it out of --metrics.")
        data = spec.data[0]
        texts = _texts(arguments, arguments.target or data.language or data.target, data.encoding)
        scores = {}
        for index, metric in enumerate(chosen):
            with scoring.blamed_on(index, metric):
                scores[metric.name] = metrics.score(metric, texts)
    print_scores(scores, arguments.json)


def _texts(arguments: Namespace, stated: Any, encoding: str | None) -> Texts:
    language = languages.identify(str(stated or Path(plain_name(arguments.ref[0]).removesuffix(".txt")).suffix[1:]))
    if stated and not language:
        raise BadInput(f"--target {stated}: this is no language. Give a code such as de.")
    warnings: list[str] = []
    wanted = Wanted(target=language and language.code, encoding=encoding)
    paths = [*arguments.ref, arguments.hyp, *filter(None, [arguments.src])]
    files = [[line.strip() for line in TextFile(path, wanted, warnings)] for path in paths]
    # An editor's blank lines at the end are no examples. An empty output beside a reference is one.
    count = max((number for lines in files for number, line in enumerate(lines, 1) if line), default=0)
    if not any(files[0]):
        raise BadInput(f"{paths[0]} is empty. Give one reference on each line.")
    if min(map(len, files)) < count:
        other = next(index for index, lines in enumerate(files) if len(lines) != len(files[0]))
        raise BadInput(
            f"{paths[other]} has {len(files[other]):,} lines and {paths[0]} has {len(files[0]):,}. "
            "Give each one line for each example, and an empty line for an empty output."
        )
    files, sets = [lines[:count] for lines in files], len(arguments.ref)
    references = [list(filter(None, row)) or [""] for row in zip(*files[:sets], strict=True)]
    if blank := references.count([""]):
        warnings.append(f"{blank:,} of the {count:,} references are empty.")
    for warning in warnings:
        log.warning(warning)
    return Texts(files[sets], references, language and language.code, files[-1] if arguments.src else None)


def print_scores(scores: dict[str, Score], as_json: bool) -> None:
    if as_json:
        print(json.dumps({name: one.value for name, one in scores.items()}, indent=2))
    width = max(map(len, scores))
    for name, one in scores.items():
        digits = 2 if name in metrics.METRICS and metrics.METRICS[name].scale == 100 else 4
        (log.info if as_json else print)(f"{name:<{width}} {one.value:7.{digits}f}  {one.signature}")
