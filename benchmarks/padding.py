"""Padding's share of the tokens that training computes at fixed shapes, and the shapes that it meets.

    python benchmarks/padding.py CORPORA [--model t5|causal|lstm] [--epochs 5]

CORPORA is the folder of real corpora that docs/development.md describes. Only a tokenizer is loaded. The peer pads each
side to the corpus's longest text, or to a half or a quarter of that, as raybench did on XLA before it packed.
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from raybench.engine.plan import prepare
from raybench.models.contract import Example, Seq2Seq
from raybench.spec import loading
from raybench.training.accelerators import Accelerator
from raybench.training.batches import batch_at
from raybench.training.micro_batches import BatchKind, MicroBatcher
from raybench.training.shapes import BatchShape
from raybench.training.tokens import Examples

MAX_TOKENS = 16384  # on each chip: a TPU's default
CORPORA = {
    "SAMSum": {"path": "samsum"},
    "FLORES en-de": {"path": "flores200_dataset", "source": "en", "target": "de"},
}
MODELS: dict[str, dict[str, Any]] = {
    "t5": {"family": "t5", "pretrained": "google-t5/t5-small"},
    "causal": {"family": "causal", "pretrained": "distilbert/distilgpt2"},
    "lstm": {"family": "lstm"},
}


class Measurement(NamedTuple):
    padding: float  # as a share of the tokens computed: sources and targets, filler rows included
    shapes: int  # that were met, each of which is a program
    micro_batches: float  # in a step
    attention: float  # pairs of a row's tokens, for each real token


def measure(batches: Sequence[Sequence[Example]], shapes: Sequence[BatchShape]) -> Measurement:
    real = sum(len(source) + len(target) for batch in batches for source, target in batch)
    computed = sum(rows * (source + target) for rows, source, target in shapes)
    pairs = sum(rows * (source + target) ** 2 for rows, source, target in shapes)
    return Measurement(1 - real / computed, len(set(shapes)), len(shapes) / len(batches), pairs / real)


def peer_shapes(batch: Sequence[Example], largest: BatchShape, limits: tuple[int, int], chips: int) -> list[BatchShape]:
    """One example to a row, in three widths for each side. The longest go first, and shorter ones fill up."""

    def width(length: int, longest: int, limit: int) -> int:
        step = 2 ** max(3, (longest - 1).bit_length() - 2)
        widest = max(16, math.ceil(longest / step) * step)
        widths = (min(limit, max(16, math.ceil(widest / part / 8) * 8)) for part in (4, 2, 1))
        return next(each for each in widths if each >= length)

    def shape(source: int, target: int) -> BatchShape:
        source, target = width(source, largest.source, limits[0]), width(target, largest.target, limits[1])
        rows = math.ceil(largest.rows / chips)
        parts = math.ceil(rows / max(1, MAX_TOKENS // (source + target)))
        return BatchShape(math.ceil(rows / parts) * chips, source, target)

    shapes: list[BatchShape] = []
    filled = 0
    own_shapes = (shape(len(source), len(target)) for source, target in batch)
    for own in sorted(own_shapes, key=lambda each: (each.target, each.source), reverse=True):
        joined = shape(max(own.source, shapes[-1].source), max(own.target, shapes[-1].target)) if shapes else own
        if shapes and filled < joined.rows:
            shapes[-1] = joined
            filled += 1
        else:
            shapes.append(own)
            filled = 1
    return shapes


def tokenized(
    corpora: Path, corpus: str, section: dict[str, Any], pairs: int | None = None
) -> tuple[Seq2Seq, Examples]:
    data = CORPORA[corpus] | {"path": str(corpora / CORPORA[corpus]["path"]), "limit": {"train": pairs}}
    spec, datasets, _ = prepare(loading.load({"data": data, "model": section, "metrics": ["loss"]}))
    dataset = next(iter(datasets.values()))
    model = spec.model.model_class().create(spec.model, dataset, weights=False)
    return model, Examples(model, dataset.splits["train"], for_training=True)


def compare(
    model: Seq2Seq, examples: Examples, epochs: float, *, packed: bool
) -> Iterator[tuple[int, int, Measurement, Measurement]]:
    """Yields the batch size, the chips, and then raybench's figures and the peer's, on a training's own batches."""
    accelerator = Accelerator(torch.device("cpu"))
    for size in (16, 64):
        steps = math.ceil(epochs * math.ceil(len(examples) / size))
        batches = [batch_at(examples, size, seed=1, step=step) for step in range(steps)]
        largest = BatchShape(size, *map(len, examples.longest))
        for accelerator.chips in (1, 4):
            batcher = MicroBatcher(model, accelerator, {"train": examples}, list)
            shapes = batcher.shapes_for(BatchKind(("train",), size), MAX_TOKENS, packed=packed)
            ours = [part.shape for batch in batches for part in shapes.split_batch(batch)]
            peer = [s for batch in batches for s in peer_shapes(batch, largest, model.most_tokens, accelerator.chips)]
            yield size, accelerator.chips, measure(batches, ours), measure(batches, peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--model", choices=MODELS, default="t5")
    parser.add_argument("--epochs", type=float, default=5)
    arguments = parser.parse_args()
    print("Each cell is raybench's figure, and then the peer's.\n")
    print("| Corpus | Batch | Chips | Padding | Shapes | Micro-batches a step | Attention's pairs a real token |")
    print("| --- " * 7 + "|")
    for corpus in CORPORA:
        model, examples = tokenized(arguments.corpora, corpus, MODELS[arguments.model])
        for size, chips, ours, peer in compare(model, examples, arguments.epochs, packed=arguments.model != "lstm"):
            formats = (".1%", "d", ".2f", ",.0f")
            cells = [f"{one:{form}} / {other:{form}}" for one, other, form in zip(ours, peer, formats, strict=True)]
            print(f"| {corpus} | {size} | {chips} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
