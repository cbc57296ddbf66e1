"""Reads and appends to the journal, which has one JSON object on each line and is never rewritten."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from raybench.digests import digest
from raybench.errors import BadInput, NewerFormat
from raybench.results.rows import FORMAT, ROW, Header, Row

_START = b'{"kind":"start"'


class JournalReader:
    """Reads a journal that may still be growing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self._line = 0

    def read(self) -> Iterator[Row]:
        """Yields the complete rows that were added since the last call."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):  # being written, or torn by a kill
                    return
                row = parse(line, self._line + 1, self.path)
                if self.offset == 0 and not isinstance(row, Header):
                    yield Header(id=digest(line.decode()))  # it was deleted, and every reader must find the same id
                self.offset += len(line)
                self._line += 1
                yield row


def parse(line: bytes, number: int, origin: Path | str) -> Row:
    """Returns the row on a line. `number`, counted from 1, and `origin` locate it in an error's message."""
    try:
        if number == 1 or line.startswith(_START):
            version = json.loads(line).get("format", FORMAT)
            if version > FORMAT:
                raise NewerFormat(origin, version, FORMAT)
        return ROW.validate_json(line)
    except (ValueError, AttributeError, LookupError, TypeError):
        raise BadInput(
            f"{origin}, line {number}: this is no journal row. Restore the file from a copy, "
            "or delete that line and then repeat the run's command, which computes only what the line held."
        ) from None


def append(path: Path, *rows: Row) -> None:
    """Appends the rows, and returns once they are on the disk."""
    with path.open("ab") as file:
        file.write(b"".join(row.model_dump_json().encode() + b"\n" for row in rows))
        file.flush()
        os.fsync(file.fileno())
