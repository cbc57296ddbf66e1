"""Cuts splits and draws subsets by seed, and keeps held-out sources out of train."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from raybench.corpora.dataset import SPLITS, Pairs, Split, View
from raybench.spec.data import Limit

HELD_OUT_SHARE = 0.1
HELD_OUT_MOST = 3000

_WORDS: dict[Split, set[str]] = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "development", "newsdev", "eval"},
    "test": {"test", "testing", "devtest", "tst", "newstest"},
}


def named_in(name: str) -> list[Split]:
    """Returns the splits whose usual words appear in a file's name."""
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    return [split for split in SPLITS if words & _WORDS[split]]


def _random_keys(numbers: npt.NDArray[Any], seed: int, purpose: str) -> npt.NDArray[np.uint64]:
    """Returns a pseudorandom sort key for each number, by SplitMix64, which is the same in every NumPy version."""
    salt = np.uint64(int.from_bytes(hashlib.blake2b(f"{seed} {purpose}".encode(), digest_size=8).digest()))
    bits = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + salt
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray(bits ^ bits >> np.uint64(31))


def complete(
    splits: dict[Split, Pairs], seeds: Mapping[Split, int], pivot: str | None, most: Mapping[Split, int]
) -> dict[Split, Pairs]:
    """Cuts each missing split from train, by sentence, so that none is in two splits.

    The sentence is a pair's source, unless its target is in the `pivot` language that all directions share.
    Each split is drawn by its own seed, and has at most `most` sentences, if that names it.
    """

    def sentences(view: View) -> npt.NDArray[Any]:
        return view.column("source" if view.direction.tags[0] == pivot else "target")

    completed = dict(splits)
    views = splits["train"].views
    count = len(_distinct([sentences(view) for view in views]))
    usual = min(max(1, round(count * HELD_OUT_SHARE)), HELD_OUT_MOST)
    for split in [split for split in SPLITS if split not in splits]:
        keys = [_random_keys(sentences(view), seeds[split], "cut") for view in views]
        size = min(usual, most.get(split, usual))
        last = _distinct(keys)[:size].max(initial=0)
        completed[split] = Pairs([view.where(own <= last) for view, own in zip(views, keys, strict=True)])
        views = [view.where(own > last) for view, own in zip(views, keys, strict=True)]
    return completed | {"train": Pairs(views)}


def _distinct(columns: list[npt.NDArray[Any]]) -> npt.NDArray[Any]:
    """Returns each value once, in rising order, in a fraction of the time that `np.unique` takes for millions."""
    values = np.sort(np.concatenate(columns))
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def among(values: npt.NDArray[Any], others: npt.NDArray[Any]) -> npt.NDArray[np.bool_]:
    """Returns, for each value, whether it is one of the others."""
    if not len(others):
        return np.zeros(len(values), bool)
    others = np.sort(others)
    positions = np.searchsorted(others, values).clip(max=len(others) - 1)
    return np.asarray(others[positions] == values)


def without_overlap(splits: dict[Split, Pairs]) -> dict[Split, Pairs]:
    """Leaves out of train each pair whose source stands in validation or test, recased or retokenized too."""
    held_out = Pairs([view for split, pairs in splits.items() if split != "train" for view in pairs.views])
    sources = held_out.column("source_letters")
    kept = [view.where(~among(view.column("source_letters"), sources)) for view in splits["train"].views]
    return splits | {"train": Pairs(kept)}


def limit(splits: dict[Split, Pairs], limits: Limit, seeds: Mapping[Split, int]) -> dict[Split, Pairs]:
    """Draws each split's subset for each direction, in the corpus's order. A smaller one lies within a larger one."""
    limited = {}
    for split, pairs in splits.items():
        most = getattr(limits, split)
        views = []
        if limits.characters:
            pairs = Pairs([view.where(_longer_side(view) <= limits.characters) for view in pairs.views])
        for direction in dict.fromkeys(view.direction for view in pairs.views):
            own = Pairs([view for view in pairs.views if view.direction == direction])
            if most is not None and most < len(own):
                keys = _random_keys(np.arange(len(own)), seeds[split], split)
                own = own.take(np.sort(np.argpartition(keys, most)[:most]))
            views += own.views
        limited[split] = Pairs(views)
    return limited


def _longer_side(view: View) -> npt.NDArray[Any]:
    return np.asarray(np.maximum(view.column("source_length"), view.column("target_length")))
