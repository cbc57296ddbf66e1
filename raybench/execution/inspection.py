"""How a corpus suits the model, as warnings before any training."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from raybench.corpora.dataset import SPLITS, Dataset, Pair
from raybench.spec.experiment import Experiment

if TYPE_CHECKING:
    from raybench.models.contract import Ids, Seq2Seq

SAMPLE = 1000  # pairs of each split
TRUNCATED = 0.05  # of the texts
UNKNOWN = {"t5": 0.005, "lstm": 0.05}  # of the tokens. A vocabulary of words always lacks a few

log = logging.getLogger(__name__)


def before_training(spec: Experiment, datasets: dict[tuple[str, int], Dataset], *, in_earnest: bool) -> None:
    """Looks at each corpus's first seed. `in_earnest` also tokenizes it, so that workers needn't wait for that."""
    from raybench.models.table import create
    from raybench.training.tokens import Examples

    for (name, seed), dataset in datasets.items():
        if seed == spec.seeds[0]:
            model = create(spec.model, dataset, weights=False)
            warn(name, misfits(model, spec.model.family, dataset))
            if in_earnest:
                Examples(model, dataset.splits["train"])


def warn(name: str, warnings: Iterator[str]) -> None:
    for warning in warnings:
        log.warning("%s: %s", name, warning)


def misfits(model: "Seq2Seq", family: str, dataset: Dataset) -> Iterator[str]:
    from raybench.models.contract import Example

    samples = {split: list(dataset.splits[split].sample(SAMPLE)) for split in SPLITS}
    pairs: list[Pair] = [pair for sample in samples.values() for pair in sample]
    texts = [pair.source for pair in pairs], [pair.target for pair in pairs]
    sides = model.encode_sources(texts[0]), model.encode_targets(texts[1])
    for side, own, rows, most in zip(("source", "target"), texts, sides, model.most_tokens, strict=True):
        if (share := sum(len(ids) >= most for ids in rows) / len(rows)) >= TRUNCATED:
            yield f"{share:.0%} of the {side}s are cut at {most} tokens. To keep more, raise model.max_{side}_tokens."
        if (share := _unknown_share(model, rows)) >= UNKNOWN[family]:
            if family == "t5":
                remedy = f"It lacks {_unspellable(model, own)}. Use a model that knows the language."
            else:
                remedy = "Set model.vocabulary to subwords, or raise model.vocabulary_size."
            yield f"the model's vocabulary can't spell {share:.1%} of the {side} tokens. {remedy}"
    training = list(map(Example, *(rows[: len(samples["train"])] for rows in sides)))
    if training and (share := sum(model.cut_for_training(one) != one for one in training) / len(training)) >= TRUNCATED:
        yield f"{share:.0%} of the training pairs are cut short. To keep more, raise model.max_train_tokens."


def _unknown_share(model: "Seq2Seq", rows: list["Ids"]) -> float:
    return sum(ids.count(model.unknown) for ids in rows) / sum(map(len, rows)) if model.unknown is not None else 0.0


def _unspellable(model: "Seq2Seq", texts: list[str]) -> str:
    common = [character for character, _ in Counter("".join(texts)).most_common(300) if not character.isspace()]
    lacking = [one for one, ids in zip(common, model.encode_targets(common), strict=True) if model.unknown in ids]
    return " ".join(lacking[:10]) or "whole words"
