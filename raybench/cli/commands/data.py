"""`raybench data` shows what is read from a corpus, or prints its pairs as JSON Lines."""

import json
import logging
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from raybench.cli import naming
from raybench.corpora.corpus import Corpus
from raybench.corpora.dataset import SPLITS, Dataset, Pairs, Split
from raybench.engine import data_checks, spec_checks
from raybench.errors import BadSpec
from raybench.models import families
from raybench.report import text
from raybench.spec import loading, overrides
from raybench.spec.experiment import ExperimentSpec

# Many tools end a line at these characters, so a dump escapes them.
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}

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
            dataset = corpus.as_it_is(spec.search_seeds[0], cut=True)
            data_checks.warn(corpus.name, data_checks.overlap(dataset))
            if arguments.dump:
                for line in _dump(corpus, dataset):
                    print(line)
            else:
                print(_describe(corpus, dataset, spec.search_seeds[0]), flush=True)
                for name in spec.models:
                    _check_with_model(spec.for_model(name), corpus.name, dataset)


def _dump(corpus: Corpus, dataset: Dataset) -> Iterator[str]:
    """Yields a line of JSON for each pair, in the files' own order, and without its direction's prefix."""
    for direction, readings in corpus.readings.items():
        for _, _, store in readings:
            split_numbers = np.full(len(store), -1, np.int8)  # a row that is in no split keeps its -1
            for number, split in enumerate(SPLITS):
                for view in dataset.splits[split].views:
                    if (view.store, view.direction) == (store, direction):
                        split_numbers[view.rows] = number
            rows = np.flatnonzero(split_numbers >= 0)
            for number, pair in zip(split_numbers[rows], store.read(rows), strict=True):
                record: dict[str, object] = {"split": SPLITS[number], "source": pair.source, "target": pair.target}
                if pair.others:
                    record["references"] = pair.references
                if len(corpus.directions) > 1:
                    record["direction"] = str(direction)
                yield json.dumps(record, ensure_ascii=False).translate(_LINE_ENDS)


def _describe(corpus: Corpus, dataset: Dataset, seed: int) -> str:
    """Returns the corpus's files, its splits' sizes and lengths, and sample pairs."""
    data = corpus.data
    sides = [side if isinstance(side, str) else ", ".join(side or []) for side in (data.source, data.target)]
    rows = [
        [split, _origin(corpus, split, seed), f"{len(pairs):,}", *_lengths(pairs)]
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
        count = max(2, len(corpus.directions)) if split == "train" else 1
        for pair in bare.sample(count):
            lines = [("source", pair.source), *(("target", reference) for reference in pair.references[:3])]
            parts.append("\n".join(f"{split} {side}: {_shortened(line)}" for side, line in lines))
    return "\n\n".join(parts) + "\n"


def _origin(corpus: Corpus, split: Split, seed: int) -> str:
    """Says where a split's pairs come from."""
    if split in corpus.splits:
        return "the files"
    if split == "validation" and corpus.data.validation_sample == "shared":
        return "train"
    return f"train, by seed {seed}"


def _files(corpus: Corpus) -> str:
    """Returns a table with a row for each part that was read."""
    rows = []
    for direction, parts in corpus.readings.items():
        has_splits = any(part.split != "train" for part in parts)
        for split, name, store in parts:
            left_out = sum(store.facts["left_out"].values())
            rows.append(
                [str(direction), name, split if has_splits else "", f"{len(store) + left_out:,}", f"{left_out:,}"]
            )
    header = ["direction", "file", "split", "pairs", "left out"]
    if len(corpus.directions) > 1:
        return text.table(header, rows, left=3)
    return text.table(header[1:], [row[1:] for row in rows], left=2)


def _lengths(pairs: Pairs) -> list[str]:
    columns = (pairs.column(f"{side}_length") for side in ("source", "target"))
    return [" / ".join(f"{value:,.0f}" for value in np.percentile(column, [50, 95, 100])) for column in columns]


def _shortened(line: str) -> str:
    """Returns the first 200 characters on one line, with control characters escaped so that no terminal obeys them."""
    shown = "".join(character if character.isprintable() else repr(character)[1:-1] for character in line[:200])
    return f"{shown}…" if len(line) > 200 else shown


def _check_with_model(spec: ExperimentSpec, name: str, dataset: Dataset) -> None:
    """Warns of the texts that the spec's model would cut, or can't spell."""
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
