"""The FLORES-200 folder: `dev/eng_Latn.dev`, `devtest/deu_Latn.devtest`, and so on."""

from pathlib import Path

from raybench.corpora import languages
from raybench.corpora.aligned import read_aligned
from raybench.corpora.dataset import Pair
from raybench.errors import BadInput, unknown

_PARTS = ("dev", "devtest")


def is_flores(path: Path) -> bool:
    return all(any((path / part).glob(f"*.{part}")) for part in _PARTS)


def read_flores(path: Path, source: str, target: str) -> list[Pair]:
    """dev and devtest together. FLORES has no training split, so the seed cuts all three from these."""
    sides = [_label(path, source), _label(path, target)]
    return [pair for part in _PARTS for pair in read_aligned(*(path / part / f"{s}.{part}" for s in sides))]


def _label(path: Path, wanted: str) -> str:
    labels = sorted(file.stem for file in (path / "dev").glob("*.dev"))
    found = [label for label in labels if languages.matches(label, wanted)]
    if not found:
        raise BadInput(f"{path}: {unknown('language', wanted, labels)}")
    if len(found) > 1:
        raise BadInput(f"{path}: {wanted!r} could be {' or '.join(found)}. Name one of them in the spec.")
    return found[0]
