"""Seeded splits and subsets."""

import hashlib
from collections.abc import Callable

from raybench.corpora.dataset import SPLITS, Pair, Split
from raybench.spec.data import Limit

HELD_OUT_SHARE = 0.1
HELD_OUT_MOST = 3000


def _lottery(seed: int, purpose: str) -> Callable[[str], bytes]:
    """Orders texts at random. A hash, unlike a shuffle, gives the same order in every Python version."""
    return lambda text: hashlib.blake2b(f"{seed} {purpose} {text}".encode(errors="replace"), digest_size=8).digest()


def complete(splits: dict[Split, list[Pair]], seed: int) -> dict[Split, list[Pair]]:
    """Cuts each missing split from train, by source text, so that no source is in two splits."""
    missing = [split for split in SPLITS if split not in splits]
    if not missing:
        return splits
    sources = sorted({pair.source for pair in splits["train"]}, key=_lottery(seed, "cut"))
    size = min(max(1, round(len(sources) * HELD_OUT_SHARE)), HELD_OUT_MOST)
    home = {source: split for i, split in enumerate(missing) for source in sources[i * size : (i + 1) * size]}
    cut: dict[Split, list[Pair]] = {split: [] for split in ("train", *missing)}
    for pair in splits["train"]:
        cut[home.get(pair.source, "train")].append(pair)
    return splits | cut


def limit(splits: dict[Split, list[Pair]], limits: Limit, seed: int) -> dict[Split, list[Pair]]:
    """Draws each split's subset, in the corpus's order. A smaller subset lies within a larger one."""
    limited = {}
    for split, pairs in splits.items():
        most = getattr(limits, split)
        if most is not None and most < len(pairs):
            ticket = _lottery(seed, split)
            drawn = sorted(range(len(pairs)), key=lambda index: ticket(str(index)))[:most]
            pairs = [pairs[index] for index in sorted(drawn)]
        limited[split] = pairs
    return limited
