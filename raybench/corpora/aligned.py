"""Line-aligned files: `train.en` beside `train.de`."""

from pathlib import Path

from raybench.corpora import languages
from raybench.corpora.dataset import Pair
from raybench.corpora.text import read_text, split_lines
from raybench.errors import BadInput


def name_and_side(path: Path) -> tuple[str, str]:
    """`train.tok.de.gz` is the side `de` of `train.tok`."""
    name = path.name.removesuffix(".gz").removesuffix(".txt")
    stem, _, side = name.rpartition(".")
    return stem, side


def find_pairs(files: list[Path], source: str, target: str) -> dict[str, tuple[Path, Path]]:
    """The source and target file of each name."""
    sides: tuple[dict[str, Path], dict[str, Path]] = {}, {}
    for path in files:
        stem, side = name_and_side(path)
        for found, wanted in zip(sides, (source, target), strict=True):
            if stem.lower() != "vocab" and languages.matches(side, wanted):
                if stem in found:
                    raise BadInput(f"{found[stem]} and {path} could both be the {wanted} side. Keep one there.")
                found[stem] = path
    sources, targets = sides
    return {stem: (sources[stem], targets[stem]) for stem in sources if stem in targets}


def read_aligned(source: Path, target: Path) -> list[Pair]:
    sources, targets = split_lines(read_text(source)), split_lines(read_text(target))
    for longer, shorter in ((sources, targets), (targets, sources)):
        while len(longer) > len(shorter) and not longer[-1].strip():
            longer.pop()  # an editor's blank lines at the end
    if len(sources) != len(targets):
        raise BadInput(
            f"{source} has {len(sources):,} lines and {target} has {len(targets):,}. "
            "Line-aligned files need one line for each pair: find where they part."
        )
    return list(map(Pair, sources, targets))
