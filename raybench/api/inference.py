"""`raybench.generate`, `raybench.evaluate` and `raybench.score`: what the commands of those names do."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from raybench.cli import naming
from raybench.engine import inference, scoring, text_lists
from raybench.errors import BadInput
from raybench.metrics.texts import Score
from raybench.results.rows import Prediction

Metrics = str | Sequence[str | Mapping[str, Any]]  # as the spec's `metrics`


class Scores(dict[str, float]):
    """Maps each metric to its value. `signatures` says how each was computed."""

    def __init__(self, scores: Mapping[str, Score], outputs: Iterable[Prediction] = ()) -> None:
        super().__init__({name: one.value for name, one in scores.items()})
        self.signatures = {name: one.signature for name, one in scores.items()}
        self.outputs = list(outputs)  # from `evaluate`: each pair's source, references, output and own scores


def generate(
    model: str | os.PathLike[str],
    texts: Iterable[str] | Path,
    *,
    source: str | None = None,
    target: str | None = None,
    field: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> list[str]:
    """Translates or summarizes each text. The model is loaded on each call, so give them all at once.

    `model` is a saved model's folder, or a Hugging Face model's name. `texts` may be the `Path` of a file of lines
    or records, and `field` then names the records' field. `source` and `target` are languages, for a hub model or
    one that knows several. `overrides` maps dotted keys to values, as in `{"generate.no_repeat_ngram_size": 3}`.
    """
    generator = inference.TextGenerator(os.fspath(model), source, target, overrides or {})
    if isinstance(texts, Path):
        column = generator.read(texts.expanduser(), field)
        return generator.generate([row[0] for row in column.texts], "record" if column.field else "line")
    return generator.generate(text_lists.texts_in(texts, "texts"), "text", first_number=0)


def evaluate(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str] | Mapping[str, Any],
    *,
    source: str | None = None,
    target: str | None = None,
    metrics: Metrics | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Scores:
    """Scores a saved or hub model on a corpus's test split, or on all of a corpus that has no splits.

    `data` is a path, a corpus's name, a spec's file, or a mapping like a spec's `data`.
    """
    if not isinstance(data, str | os.PathLike | Mapping):
        raise BadInput("give data as a path, a corpus's name or a mapping. For lists, call generate and then score.")
    section = dict(data) if isinstance(data, Mapping) else naming.section_for(os.fspath(data))
    sides = {side: name for side, name in {"source": source, "target": target}.items() if name}
    scored = inference.evaluate(os.fspath(model), {"data": section | sides, "metrics": metrics}, overrides or {})
    return Scores(scored.scores, scored.outputs())


def score(
    outputs: Iterable[str] | Path,
    references: Iterable[str | Iterable[str]] | Path,
    *,
    sources: Iterable[str] | Path | None = None,
    target: str | None = None,
    metrics: Metrics | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Scores:
    """Scores outputs, by default with BLEU and chrF. Each has one reference, or a list of them.

    The arguments may instead all be the `Path`s of files. `target` is the references' language.
    """
    given: scoring.Files | scoring.Lists
    if isinstance(outputs, Path) and isinstance(references, Path) and isinstance(sources, Path | None):
        given = scoring.Files(outputs, [references], sources)
    elif isinstance(outputs, Path) or isinstance(references, Path) or isinstance(sources, Path):
        raise BadInput("give the outputs, references and sources all as lists, or all as paths.")
    else:
        given = scoring.Lists(outputs, references, sources)
    return Scores(scoring.score(given, metrics, target, overrides or {}))
