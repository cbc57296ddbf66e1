"""Random text in the layouts of FLORES, SAMSum and Multi30k, for a machine that lacks them.

Each side has the real corpus's number of texts, and the mean and standard deviation of their lengths. So training does
about the same work. Decoding does not, since a model's outputs for such text have other lengths.
"""

import itertools
import json
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# Each is one token of T5's.
_COMMON_WORDS = "the of and to in is for that with on as was it by at from this be are have not or they one".split()  # noqa: SIM905
_RARE_WORDS = [f"w{rank}" for rank in range(10_000)]


class Lengths(NamedTuple):
    """Those of a corpus's sources and targets: the mean and standard deviation of each, and their correlation."""

    source: tuple[float, float]
    target: tuple[float, float]
    correlation: float


FLORES = Lengths((28.8, 9.9), (39.5, 14.2), 0.89)  # English and German, in T5's tokens
SAMSUM = Lengths((148, 112), (27.8, 15.1), 0.6)  # in T5's tokens
MULTI30K = Lengths((12.4, 4.2), (13.0, 4.0), 0.86)  # German and English, in words


def _pairs(lengths: Lengths, words: Sequence[str]) -> Iterator[list[str]]:
    """Yields sources with their targets. Lengths are log-normal, and words follow Zipf's law."""
    dice = random.Random(0)
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def text(mean: float, deviation: float, z: float) -> str:
        variance = math.log(1 + (deviation / mean) ** 2)
        length = round(mean * math.exp(z * variance**0.5 - variance / 2))
        return " ".join(dice.choices(words, cum_weights=weights, k=max(1, length)))

    while True:
        z = dice.gauss()
        related = lengths.correlation * z + (1 - lengths.correlation**2) ** 0.5 * dice.gauss()
        yield [text(*lengths.source, z), text(*lengths.target, related)]


def _write_aligned(pairs: Iterator[list[str]], count: int, *paths: Path) -> None:
    for path, lines in zip(paths, zip(*itertools.islice(pairs, count), strict=True), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(lines) + "\n")


def write_corpora(folder: Path) -> Path:
    """Writes the three corpora where the benchmarks look for the real ones, and returns the folder."""
    pairs = _pairs(FLORES, _COMMON_WORDS)
    for part, count in ("dev", 997), ("devtest", 1012):
        files = (folder / f"flores200_dataset/{part}/{language}_Latn.{part}" for language in ("eng", "deu"))
        _write_aligned(pairs, count, *files)

    pairs = _pairs(MULTI30K, _RARE_WORDS)
    for part, count in ("train", 29_000), ("val", 1014), ("test_2016_flickr", 1000):
        _write_aligned(pairs, count, *(folder / f"multi30k/tok/{part}.lc.norm.tok.{side}" for side in ("de", "en")))

    pairs = _pairs(SAMSUM, _COMMON_WORDS)
    (folder / "samsum").mkdir()
    for part, count in ("train", 14_732), ("val", 818), ("test", 819):
        records = [{"dialogue": source, "summary": target} for source, target in itertools.islice(pairs, count)]
        (folder / f"samsum/{part}.json").write_text(json.dumps(records))
    return folder
