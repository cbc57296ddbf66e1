"""Small corpora for the tests, and ways to write and read them."""

from raybench.corpora.dataset import Pair
from raybench.corpora.reading import read_corpus
from raybench.spec.data import Data

PAIRS = [Pair(f"The cat number {n} „sits“.", f"Die Katze Nummer {n} ist müde.") for n in range(40)]


def read(path, **keys):
    return read_corpus(Data(path=path, **{"source": "en", "target": "de"} | keys))


def pairs_in(path, **keys):
    """Those of a corpus without splits."""
    [pairs] = read(path, **keys).splits.values()
    return list(pairs)


def sizes(corpus_or_dataset):
    return [len(corpus_or_dataset.splits.get(split, ())) for split in ("train", "validation", "test")]


def write_aligned(folder, name, pairs=PAIRS, sides=("en", "de"), encoding="utf-8", newline="\n"):
    """`name` may have {} where the side goes."""
    for index, side in enumerate(sides):
        path = folder / (name.format(side) if "{}" in name else f"{name}.{side}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes("".join(pair[index] + newline for pair in pairs).encode(encoding))


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder
