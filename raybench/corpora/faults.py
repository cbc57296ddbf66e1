"""Finds what is wrong with a corpus that could be read: leaks between its splits, and misaligned sides."""

import re
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np
import numpy.typing as npt

from raybench.corpora.corpus import Corpus, overlap_of
from raybench.corpora.dataset import Pairs, Split, View
from raybench.corpora.formats.chats import SYSTEM_IS_UNREAD
from raybench.corpora.splits import among

_WINDOW = 100  # pairs
_FEWEST = 20  # pairs, below which a part isn't checked


def findings(corpus: Corpus, *, system_messages: bool = False) -> Iterator[str]:
    """Yields a sentence for each thing that the user should know of a corpus. `system_messages` says they are read."""
    for reason, count in corpus.left_out.items():
        yield f"pairs left out because {reason}: {count:,}."
    for reason, count in corpus.changed.items():
        if not (system_messages and reason == SYSTEM_IS_UNREAD):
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
        own = corpus.splits.get(held)
        other = corpus.splits.get(seen)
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
    """Yields a warning for each part whose targets are copies, or don't belong to their sources."""
    find_slip = _slip_by_lengths if corpus.data.task == "translation" else _slip_by_words
    for direction, parts in corpus.readings.items():
        for _, name, store in parts:
            view = View(store, np.arange(len(store)), direction._replace(prefix=""))
            if len(view) < _FEWEST:
                continue
            copied = float((view.column("source") == view.column("target")).mean())
            if copied > 0.2:
                yield f"{name}: {copied:.0%} of the targets are copies of their sources. Check the two sides."
            slip = find_slip(view)
            if slip:
                row, evidence = slip
                yield f"{name} looks misaligned from about pair {row + 1:,}: {evidence}. Compare the sides there."


def _slip_by_lengths(view: View) -> tuple[int, str] | None:
    """Returns the row at which translations slip against their sources, and the evidence.

    A long sentence has a long translation: their log lengths correlate at about 0.9, and at 0 when shifted.
    """
    size = min(_WINDOW, len(view))

    def windows(column: str) -> npt.NDArray[np.float32]:
        lengths = view.column(column)[: len(view) // size * size]
        logs = np.log(lengths, dtype=np.float32).reshape(-1, size)
        # One stray cell, such as `#N/A`, would outweigh the rest of a window of short sentences.
        ordered = np.sort(logs)
        return np.asarray(np.clip(logs, ordered[:, 2:3], ordered[:, -3:-2]))

    sources, targets = windows("source_length"), windows("target_length")
    source_spread, target_spread = sources.std(1), targets.std(1)
    informative = np.minimum(source_spread, target_spread) > 0.15  # sentences of one length say nothing
    covariance = (sources * targets).mean(1) - sources.mean(1) * targets.mean(1)
    uncorrelated = informative & (covariance < 0.35 * source_spread * target_spread)
    # A stretch of noise is normal in a large corpus. A slip lasts to the end, or for long.
    if uncorrelated[-1] or uncorrelated.sum() >= 0.05 * len(uncorrelated):
        row = max(0, int(uncorrelated.argmax()) * size - size // 2)
        return row, "the sides' lengths no longer go together"
    return None


def _slip_by_words(view: View) -> tuple[int, str] | None:
    """Returns a row from which summaries share more words with other documents than their own, and the evidence."""
    starts = np.linspace(0, max(0, len(view) - 40), 5, dtype=int).tolist()
    for start in dict.fromkeys(starts):
        pairs = list(view.where(slice(start, start + 40)))
        documents = [_long_words(pair.source) for pair in pairs]
        summaries = [_long_words(pair.target) for pair in pairs]
        own = _shared_words(summaries, documents, shift=0)
        others = max(_shared_words(summaries, documents, shift) for shift in (-1, 1, 7))
        if others > max(own, 0.2):
            return start, "the summaries fit other documents better than their own"
    return None


def _long_words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.lower()))


def _shared_words(summaries: list[set[str]], documents: list[set[str]], shift: int) -> float:
    """Returns the mean number of words that a summary shares with the document `shift` rows after its own."""
    return fmean(len(summary & documents[(row + shift) % len(documents)]) for row, summary in enumerate(summaries))
