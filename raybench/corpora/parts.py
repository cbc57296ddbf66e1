"""A part: a file, a sheet or two aligned files. Each split is made of one part, or a few."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from raybench.corpora import languages
from raybench.corpora.store import Facts, Pair, PairStore, Split
from raybench.errors import BadInput, BadSpec


class Wanted(NamedTuple):
    """What the spec says of how to read one direction."""

    source: str | None = None
    target: str | None = None
    references: list[str] | None = None
    target_lists: str | None = None
    columns: list[str] | None = None
    encoding: str | None = None
    one_of_several: bool = False  # then a file must say which language a side is in
    like: list[str] | None = None  # the first part's columns, which a later one with no header shares
    one_column: list[str] | None = None  # its possible names, where one column is read and not pairs

    def refuse_references(self) -> None:
        """For a layout with no fields."""
        if self.references:
            raise BadSpec("references", "this corpus has no fields to name. Put its pairs in a CSV or JSON Lines file.")


Marked = Iterable[tuple[Pair, Split | None]]  # each pair, with the split that the file gives it


class Part(NamedTuple):
    name: str
    files: list[Path]
    read: Callable[[Wanted, Facts], Marked]
    content: str = ""  # a digest, for a part that has no files

    def stored(self, wanted: Wanted) -> PairStore:
        # A folder named de-en says which languages a table with no header may hold.
        orders = [match[1] for file in self.files[:1] for match in languages.directions_in(file.parent.name)]
        origin = [self.name, self.content, wanted, orders, [(file.name, checksum(file)) for file in self.files]]
        return PairStore.of(origin, lambda facts: self.read(wanted, facts))


def checksum(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"{path} can't be read: {error.strerror}.") from None
