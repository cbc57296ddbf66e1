"""Seeded splits and subsets."""

import hashlib
import re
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
    """The splits whose usual words a file's name has."""
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    return [split for split in SPLITS if words & _WORDS[split]]


def _tickets(numbers: npt.NDArray[Any], seed: int, purpose: str) -> npt.NDArray[np.uint64]:
    """Orders numbers at random, by SplitMix64's bijection. Unlike a shuffle, it is the same in every NumPy."""
    salt = np.uint64(int.from_bytes(hashlib.blake2b(f"{seed} {purpose}".encode(), digest_size=8).digest()))
    bits = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + salt
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray(bits ^ bits >> np.uint64(31))


def complete(splits: dict[Split, Pairs], seed: int, pivot: str | None) -> dict[Split, Pairs]:
    """Cuts each missing split from train, by sentence, so that none is in two splits.

    The sentence is a pair's source, unless its target is in the `pivot` language that all directions share.
    """
    missing = [split for split in SPLITS if split not in splits]
    if not missing:
        return splits
    views = splits["train"].views
    sides = ["target" if view.direction.source != pivot else "source" for view in views]
    tickets = [_tickets(view.column(side), seed, "cut") for view, side in zip(views, sides, strict=True)]
    drawn = np.sort(np.concatenate(tickets))
    drawn = np.concatenate([drawn[:1], drawn[1:][drawn[1:] != drawn[:-1]]])
    size = min(max(1, round(len(drawn) * HELD_OUT_SHARE)), HELD_OUT_MOST)
    bounds = drawn[size::size][: len(missing)]  # the first ticket that is past each held-out split
    homes = [np.searchsorted(bounds, own, side="right") for own in tickets]
    order: list[Split] = [*missing, "train"]
    return splits | {
        split: Pairs([view.where(home == number) for view, home in zip(views, homes, strict=True)])
        for number, split in enumerate(order)
    }


def limit(splits: dict[Split, Pairs], limits: Limit, seed: int) -> dict[Split, Pairs]:
    """Draws each split's subset for each direction, in the corpus's order. A smaller one lies within a larger one."""
    limited = {}
    for split, pairs in splits.items():
        most, views = getattr(limits, split), []
        if limits.characters:
            pairs = Pairs([view.where(_longer_side(view) <= limits.characters) for view in pairs.views])
        for direction in dict.fromkeys(view.direction for view in pairs.views):
            own = Pairs([view for view in pairs.views if view.direction == direction])
            if most is not None and most < len(own):
                own = own.take(np.sort(np.argpartition(_tickets(np.arange(len(own)), seed, split), most)[:most]))
            views += own.views
        limited[split] = Pairs(views)
    return limited


def _longer_side(view: View) -> npt.NDArray[Any]:
    return np.asarray(np.maximum(view.column("source_length"), view.column("target_length")))
