"""The journal: one JSON object a line, only ever appended to."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from raybench.errors import BadInput, NewerFormat
from raybench.records.rows import FORMAT, ROW, Row


class Reader:
    """Reads the rows that are complete. Called again, it gives those added since."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self._line = 0

    def read(self) -> Iterator[Row]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):  # being written, or torn by a kill
                    return
                self.offset += len(line)
                self._line += 1
                yield parse(line, self._line, self.path)


def parse(line: bytes, number: int, origin: Path | str) -> Row:
    try:
        if (number == 1 or line.startswith(b'{"kind":"start"')) and (version := json.loads(line)["format"]) > FORMAT:
            raise NewerFormat(origin, version, FORMAT)
        return ROW.validate_json(line)
    except (ValueError, KeyError, TypeError):
        raise BadInput(
            f"{origin}, line {number}: this is no journal row. Restore the file from a copy, "
            "or delete that line and run the experiment again to recompute it."
        ) from None


def append(path: Path, *rows: Row) -> None:
    """The rows are on the disk when this returns."""
    with path.open("ab") as file:
        file.write(b"".join(row.model_dump_json().encode() + b"\n" for row in rows))
        file.flush()
        os.fsync(file.fileno())
