"""`raybench data`."""

import json
import logging
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from raybench.cli import naming
from raybench.corpora.corpus import Corpus
from raybench.corpora.dataset import SPLITS, Dataset, Pairs
from raybench.engine import data_checks, spec_checks
from raybench.errors import BadSpec
from raybench.models import families
from raybench.report import text
from raybench.spec import loading, overrides
from raybench.spec.experiment import ExperimentSpec

_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # to many tools

log = logging.getLogger(__name__)


def command(arguments: Namespace) -> None:
    changes = overrides.parse(arguments.set)
    source: loading.SpecSource = arguments.corpus
    if naming.is_a_spec(arguments.corpus):
        changes = {f"data.{side}": value for side, value in naming.sides(arguments).items()} | changes
    else:
        source = {"data": naming.data_section(arguments), "model": {"family": families.DEFAULT_PRETRAINED}}
    with loading.opened(source, changes) as spec:
        for corpus in spec_checks.read_corpora(spec, prefixed=not arguments.dump):
            dataset = corpus.as_it_is(spec.seeds[0], cut=True)
            data_checks.warn(corpus.name, data_checks.overlap(dataset))
            if arguments.dump:
                for line in _dump(corpus, dataset):
                    print(line)
            else:
                print(_describe(corpus, dataset, spec.seeds[0]), flush=True)
                _check_with_model(spec, corpus.name, dataset)


def _dump(corpus: Corpus, dataset: Dataset) -> Iterator[str]:
    """In the files' own order, and without the prefix that several directions give their sources."""
    for direction, readings in corpus.readings.items():
        for _, _, store in readings:
            homes = np.full(len(store), -1, np.int8)
            for number, split in enumerate(SPLITS):
                for view in dataset.splits[split].views:
                    if (view.store, view.direction) == (store, direction):
                        homes[view.rows] = number
            rows = np.flatnonzero(homes >= 0)
            for number, pair in zip(homes[rows], store.read(rows), strict=True):
                record: dict[str, object] = {"split": SPLITS[number], "source": pair.source, "target": pair.target}
                record |= {"references": pair.references} if pair.others else {}
                record |= {"direction": str(direction)} if corpus.directions[1:] else {}
                yield json.dumps(record, ensure_ascii=False).translate(_LINE_ENDS)


def _describe(corpus: Corpus, dataset: Dataset, seed: int) -> str:
    data = corpus.data
    sides = [side if isinstance(side, str) else ", ".join(side or []) for side in (data.source, data.target)]
    shared = "validation" if data.validation_sample == "shared" else None
    rows = [
        [
            split,
            "the files" if split in corpus.splits else "train" if split == shared else f"train, by seed {seed}",
            f"{len(pairs):,}",
            *_lengths(pairs),
        ]
        for split, pairs in dataset.splits.items()
        if pairs
    ]
    parts = [
        f"## {corpus.name}: {data.task}, {sides[0]} → {sides[1]}",
        _files(corpus),
        text.table(["split", "from", "pairs", "source characters", "target characters"], rows, left=2),
        "Lengths are the median, the 95th percentile and the longest.",
    ]
    if "train" not in corpus.splits:
        parts[-1] += "\nNo file is named train. To train on one, set data.splits.train."
    for split, pairs in dataset.splits.items():
        bare = Pairs([replace(view, direction=view.direction._replace(prefix="")) for view in pairs.views])
        for pair in bare.sample(max(2, len(corpus.directions)) if split == "train" else 1):
            lines = [("source", pair.source), *(("target", reference) for reference in pair.references[:3])]
            parts.append("\n".join(f"{split} {side}: {_shortened(line)}" for side, line in lines))
    return "\n\n".join(parts) + "\n"


def _files(corpus: Corpus) -> str:
    rows = []
    for direction, readings in corpus.readings.items():
        for split, name, store in readings:
            whole = all(reading.split == "train" for reading in readings)
            left_out = sum(store.facts["left_out"].values())
            counts = len(store) + left_out, left_out
            rows.append([str(direction), name, "" if whole else split, *(f"{count:,}" for count in counts)])
    first = 0 if corpus.directions[1:] else 1
    header = ["direction", "file", "split", "pairs", "left out"]
    return text.table(header[first:], [row[first:] for row in rows], left=3 - first)


def _lengths(pairs: Pairs) -> list[str]:
    columns = (pairs.column(f"{side}_length") for side in ("source", "target"))
    return [" / ".join(f"{value:,.0f}" for value in np.percentile(column, [50, 95, 100])) for column in columns]


def _shortened(line: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in line[:200])
    return shown + ("…" if line[200:] else "")


def _check_with_model(spec: ExperimentSpec, name: str, dataset: Dataset) -> None:
    from raybench.models.registry import create

    if not spec.model.weights_name and not dataset.splits["train"]:
        return
    log.info("Checking it against the vocabulary of %s.", spec.model.description)
    try:
        model = create(spec.model, dataset, weights=False)
    except BadSpec as error:
        log.warning("Lengths in tokens and spelling weren't checked: %s", error.problem)
        return
    data_checks.warn(name, data_checks.misfits(model, dataset))
