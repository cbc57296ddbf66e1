"""Checks how well a corpus suits the model: which texts are cut, and which the vocabulary can't spell."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from raybench.corpora.dataset import Dataset, Pairs
from raybench.metrics.corrections import changed_scores
from raybench.results.rows import DataSummary, SplitSize
from raybench.spec.experiment import ExperimentSpec

if TYPE_CHECKING:
    from raybench.models.contract import Example, Seq2Seq

MOST_COUNTED = 20_000  # pairs of one split. A larger one is judged by an evenly spaced sample
UNKNOWN_SHARE = 0.005  # the share of unknown source tokens from which there is a warning

log = logging.getLogger(__name__)


def before_training(
    spec: ExperimentSpec, datasets: Mapping[tuple[str, int], Dataset], model_name: str = "", *, tokenize: bool
) -> dict[str, DataSummary]:
    """Warns where the model misfits a corpus, as its first seed splits it, and returns its summary for the journal.

    With `tokenize`, the training split is also tokenized into the cache, so that no worker has to wait for that.
    """
    from raybench.models.registry import create
    from raybench.training.tokens import Examples

    summaries = {}
    for_model = f"for {model_name}, " if model_name else ""
    seeds = [*spec.search_seeds, *spec.race_seeds]
    for name in dict.fromkeys(name for name, _ in datasets):
        dataset = datasets[name, spec.search_seeds[0]]
        model = create(spec.model, dataset, weights=False)
        found = [for_model + misfit for misfit in misfits(model, dataset)]
        warn(name, found)
        if tokenize:
            Examples(model, dataset.splits["train"])
        summaries[name] = DataSummary(
            splits={
                split: SplitSize(
                    used=len(pairs), available=dataset.available[split], cut_from_train=split in dataset.cut_from_train
                )
                for split, pairs in dataset.splits.items()
            },
            findings=[*dataset.findings, *overlap(dataset), *found],
            validation={seed: datasets[name, seed].splits["validation"].fingerprint for seed in seeds},
            corrections=list(dict.fromkeys(_corrections(spec, dataset, model, whole=tokenize))),
        )
    return summaries


def _corrections(spec: ExperimentSpec, dataset: Dataset, model: "Seq2Seq", *, whole: bool) -> Iterator[str]:
    """Yields why this corpus's results can't stand beside those that format 1 has for the same spec.

    Without `whole`, a large split is judged by a sample.
    """
    from raybench.training.tokens import Examples, target_lengths

    views = [view for split in ("validation", "test") for view in dataset.splits[split].views]
    for direction in dataset.directions:
        pairs = Pairs([view for view in views if view.direction == direction]).sample(MOST_COUNTED)
        references = [reference for pair in pairs for reference in pair.references]
        yield from changed_scores(spec.metrics or [], direction.target, references)
    yield from model.changes_since_format_1(dataset)
    if spec.generate.max_new_tokens is None:
        seen = [dataset.splits["train"], dataset.splits["validation"]]
        tokenized = [Examples(model, pairs if whole else pairs.sample(MOST_COUNTED)) for pairs in seen]
        longest, share_over_double = target_lengths(tokenized)
        if model.room_for(longest, share_over_double) != model.room_for(longest, 0):
            yield "Outputs are no longer cut at twice their source's length, which many references exceed."
    spaces = [spec.search.space, *(entry.space for entry in spec.optimizers)]
    if spec.train.epochs and "full" in spec.modes and any("train.batch_size" in space for space in spaces):
        yield "Each batch size now trains for train.epochs, and no longer for the same number of steps."


def warn(name: str, warnings: Iterable[str]) -> None:
    """Logs each warning under the name of its corpus."""
    for warning in warnings:
        log.warning("%s: %s", name, warning)


def sizes(dataset: Dataset) -> str:
    """Says how many pairs each split has, and of how many where it is a subset."""
    counts = []
    for split, pairs in dataset.splits.items():
        available = dataset.available[split]
        of_all = f" of the {available:,}" if len(pairs) < available else ""
        counts.append(f"{len(pairs):,}{of_all} {split}")
    return f"{', '.join(counts)} pairs."


def overlap(dataset: Dataset) -> Iterator[str]:
    """Yields a warning if training pairs were left out because their source is held out."""
    if dataset.overlapping:
        yield (
            f"pairs left out of train because their source stands in validation or test: {dataset.overlapping:,}. "
            "data.overlap: keep would train on them."
        )


def misfits(model: "Seq2Seq", dataset: Dataset) -> Iterator[str]:
    """Yields a warning for each split whose texts the model cuts or can't spell."""
    from raybench.training.tokens import Examples

    for split, whole in dataset.splits.items():
        pairs = whole.sample(MOST_COUNTED)
        examples = list(Examples(model, pairs))
        of_total = f"of the {len(pairs):,} {split}" if pairs is whole else f"of {len(pairs):,} sampled {split}"
        yield from _cuts(model, examples, of_total, for_training=split == "train")
        yield from _unknown_tokens(model, pairs, examples, of_total)


def _cuts(model: "Seq2Seq", examples: list["Example"], of_total: str, *, for_training: bool) -> Iterator[str]:
    for index, side in enumerate(("source", "target")):
        most = model.most_tokens[index]
        cut = sum(len(example[index]) >= most for example in examples)
        if cut:
            yield f"{cut:,} {of_total} {side}s are cut at {most} tokens. To keep more, raise model.max_{side}_tokens."
    if for_training:
        shortened = sum(model.cut_for_training(example) != example for example in examples)
        if shortened:
            yield f"{shortened:,} {of_total} pairs are cut short. {model.advice_on_training_cut}".strip()


def _unknown_tokens(model: "Seq2Seq", pairs: Pairs, examples: list["Example"], of_total: str) -> Iterator[str]:
    """Warns of any target with an unknown token, and of sources once UNKNOWN_SHARE of their tokens are."""
    if model.unknown is None:
        return
    for index, side in enumerate(("source", "target")):
        rows = [example[index] for example in examples]
        unknown = [ids.count(model.unknown) for ids in rows]
        if not any(unknown) or (side == "source" and sum(unknown) < UNKNOWN_SHARE * sum(map(len, rows))):
            continue
        texts = [str(pair[index]) for pair, count in zip(pairs, unknown, strict=True) if count]
        problem = f"the model's vocabulary can't spell {len(texts):,} {of_total} {side}s"
        if model.advice_on_unknown_tokens:
            yield f"{problem}. {model.advice_on_unknown_tokens}"
        else:
            consequence = "No training can make it write those" if side == "target" else "It can't read those"
            yield f"{problem}: it lacks {_missing_characters(model, texts)}. {consequence}."


def _missing_characters(model: "Seq2Seq", texts: list[str]) -> str:
    """Lists the ten commonest characters of these texts that the vocabulary lacks."""
    common = [character for character, _ in Counter("".join(texts)).most_common(2000) if not character.isspace()]
    lacking = [one for one, ids in zip(common, model.encode_targets(common), strict=True) if model.unknown in ids]
    shown = [character if character.isprintable() else f"U+{ord(character):04X}" for character in lacking[:10]]
    if len(lacking) > len(shown):
        shown.append("and more")
    return " ".join(shown) or "whole words"
