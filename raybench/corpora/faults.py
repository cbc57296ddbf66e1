"""What is wrong with a corpus that can be read: leaks between its splits, and sides that don't belong together."""

import re
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np
import numpy.typing as npt

from raybench.corpora.corpus import Corpus, overlap_of
from raybench.corpora.dataset import Pairs, Split, View
from raybench.corpora.splits import among

_WINDOW = 100  # pairs
_FEWEST = 20


def findings(corpus: Corpus) -> Iterator[str]:
    """Yields a sentence for each thing that the user should know of a corpus, whatever the model."""
    for reason, count in corpus.left_out.items():
        yield f"pairs left out because {reason}: {count:,}."
    for reason, count in corpus.changed.items():
        yield f"pairs changed because {reason}: {count:,}."
    yield from leaks(corpus)
    yield from misalignments(corpus)


def leaks(corpus: Corpus) -> Iterator[str]:
    """Finds the held-out pairs that are still seen elsewhere once the dataset is drawn."""

    def pair_hashes(pairs: Pairs) -> npt.NDArray[Any]:
        return np.asarray(pairs.column("source") * np.uint64(31) + pairs.column("target"))

    compared: list[tuple[Split, Split, str]] = [("test", "validation", "remove them from validation")]
    if overlap_of(corpus.data) == "keep":
        remedy = "data.overlap: remove leaves them out of train"
        compared = [("test", "train", remedy), ("validation", "train", remedy), *compared]
    for held, seen, remedy in compared:
        own, other = corpus.splits.get(held), corpus.splits.get(seen)
        if not (own and other):
            continue
        same = int(among(pair_hashes(own), pair_hashes(other)).sum())
        sources = int(among(own.column("source_letters"), other.column("source_letters")).sum()) - same
        if same or sources:
            counts = [f"{same:,} of the {len(own):,} {held} pairs are also in {seen}"] if same else []
            if sources:
                lead = f"{sources:,} more" if same else f"{sources:,} of the {len(own):,} {held} pairs"
                counts.append(f"{lead} have a source that is in {seen}")
            yield f"{', and '.join(counts)}. Such pairs flatter the scores: {remedy}."


def misalignments(corpus: Corpus) -> Iterator[str]:
    for direction, readings in corpus.readings.items():
        for _, name, store in readings:
            view = View(store, np.arange(len(store)), direction._replace(prefix=""))
            if len(view) < _FEWEST:
                continue
            if (copied := float((view.column("source") == view.column("target")).mean())) > 0.2:
                yield f"{name}: {copied:.0%} of the targets are copies of their sources. Check the two sides."
            find = _lengths_part if corpus.data.task == "translation" else _topics_part
            if found := find(view):
                yield f"{name} looks misaligned from about pair {found[0] + 1:,}: {found[1]}. Compare the sides there."


def _lengths_part(view: View) -> tuple[int, str] | None:
    """A long sentence has a long translation: their log lengths correlate at about 0.9, and at 0 when shifted."""
    sources, targets = (np.log(view.column(f"{side}_length"), dtype=np.float32) for side in ("source", "target"))
    size = min(_WINDOW, len(view))
    sources, targets = (side[: len(side) // size * size].reshape(-1, size) for side in (sources, targets))
    spreads = sources.std(1), targets.std(1)
    telling = np.minimum(*spreads) > 0.15  # sentences of one length say nothing
    covariance = (sources * targets).mean(1) - sources.mean(1) * targets.mean(1)
    loose = telling & (covariance < 0.35 * spreads[0] * spreads[1])
    # A stretch of noise is normal in a large corpus. A slip lasts to the end, or for long.
    if loose.any() and (loose[-1] or loose.sum() >= 0.05 * len(loose)):
        return max(0, int(loose.argmax()) * size - size // 2), "the sides' lengths no longer go together"
    return None


def _topics_part(view: View) -> tuple[int, str] | None:
    """A summary shares more words with its own document than with its neighbours."""
    for start in dict.fromkeys(np.linspace(0, max(0, len(view) - 40), 5, dtype=int).tolist()):
        pairs = list(view.where(slice(start, start + 40)))
        documents, summaries = (
            [set(re.findall(r"\w{4,}", str(pair[side]).lower())) for pair in pairs] for side in (0, 1)
        )
        own, *others = (
            fmean(len(summary & documents[(number + by) % len(pairs)]) for number, summary in enumerate(summaries))
            for by in (0, -1, 1, 7)
        )
        if max(others) > max(own, 0.2):
            return start, "the summaries fit other documents better than their own"
    return None
