"""A part is a file, a sheet or a set of aligned files. Each split of a corpus is made of one or more parts."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from raybench.corpora import languages
from raybench.corpora.store import Facts, Pair, PairStore, Split
from raybench.errors import BadInput, BadSpec


class ReadOptions(NamedTuple):
    """What the spec says about how to read one direction. The first six fields are keys of `data`."""

    source: str | None = None
    target: str | None = None
    references: list[str] | None = None
    target_lists: str | None = None
    columns: list[str] | None = None
    encoding: str | None = None
    one_of_several: bool = False  # the corpus has several directions, so a file must name each side's language
    first_columns: list[str] | None = None  # the first part's columns, which a later part with no header shares
    one_column: list[str] | None = None  # the possible names of the one column that `raybench score` reads

    def refuse_references(self) -> None:
        """Refuses `data.references`, for a layout that has no fields."""
        if self.references:
            raise BadSpec("references", "this corpus has no fields to name. Put its pairs in a CSV or JSON Lines file.")


PairsWithSplits = Iterable[tuple[Pair, Split | None]]  # each pair, with the split that the file gives it


class Part(NamedTuple):
    """A source of pairs that hasn't been read yet."""

    name: str
    files: list[Path]
    read: Callable[[ReadOptions, Facts], PairsWithSplits]
    content: str = ""  # a digest, for a part that has no files

    def stored(self, options: ReadOptions) -> PairStore:
        """Returns the part's pairs, from the cache or else by reading its files."""
        # A folder named de-en says which languages a table with no header may hold.
        folder = self.files[0].parent.name if self.files else ""
        directions = [match[1] for match in languages.directions_in(folder)]
        checksums = [(file.name, checksum(file)) for file in self.files]
        origin = [self.name, self.content, options, directions, checksums]
        return PairStore.of(origin, lambda facts: self.read(options, facts))


def checksum(path: Path) -> str:
    """Returns a file's SHA-256 in hexadecimal."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"{path} can't be read: {error.strerror}.") from None
