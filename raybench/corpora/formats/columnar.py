"""Reads Parquet, and the Arrow files of the `datasets` library.

Both formats can store a text once and use it many times, so a file is measured before its texts are unpacked.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from raybench.corpora import limits
from raybench.corpora.parts import ReadOptions
from raybench.corpora.records import Records, flatten
from raybench.errors import BadInput, first_line

# So much is unpacked at once.
_MOST_ROWS = 1000
_MOST_BYTES = 50_000_000
_FRAMES = (0xFD2FB528, 0x184D2204)  # the first bytes of what Zstandard and LZ4 have compressed


def records(path: Path, options: ReadOptions, warnings: list[str]) -> Records:
    import pyarrow

    number = unpacked = 0
    try:
        with path.open("rb") as file:
            read = _parquet_batches if file.peek(4).startswith(b"PAR1") else _arrow_batches
            for batch in read(file, path):
                size, longest = _measure(batch, path)
                unpacked += size
                limits.check_growth(path, unpacked)
                step = _rows_at_once(longest)
                for start in range(0, len(batch), step):
                    for record in batch.slice(start, step).to_pylist():
                        number += 1
                        yield f"row {number}", dict(flatten(record))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise BadInput(f"{path} can't be read: {first_line(error)}. Write it again.") from None


def _rows_at_once(longest: int) -> int:
    return min(_MOST_ROWS, max(1, _MOST_BYTES // max(longest, 1)))


def _parquet_batches(file: IO[bytes], path: Path) -> Iterator[Any]:
    """Yields the file's batches, after checking each column of each row group against the limits."""
    from pyarrow import parquet

    table = parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
    unpacked = longest = 0
    for group in range(table.num_row_groups):
        for column in range(table.metadata.num_columns):
            chunk = table.metadata.row_group(group).column(column)
            size = chunk.total_uncompressed_size + 8 * chunk.num_values
            limits.check_growth(path, unpacked + size)
            if chunk.total_uncompressed_size > _MOST_BYTES:  # too large to measure at once
                limits.check_column(path, chunk.path_in_schema, size, chunk.total_compressed_size)
            elif "DELTA_BYTE_ARRAY" in chunk.encodings:  # each text may repeat all of the one before
                longest = max(longest, chunk.total_uncompressed_size)
            elif chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                packed = parquet.ParquetFile(file, metadata=table.metadata, read_dictionary=[column])
                size, own_longest = _measure(packed.reader.read_row_group(group, column_indices=[column]), path)
                longest = max(longest, own_longest)
            unpacked += size
            limits.check_growth(path, unpacked)
    yield from table.iter_batches(_rows_at_once(longest))


def _arrow_batches(file: IO[bytes], path: Path) -> Iterator[Any]:
    from pyarrow import ipc

    is_file_format = file.read(6) == b"ARROW1"
    file.seek(0)
    limits.check_growth(path, _stated_sizes(file))
    file.seek(0)
    if is_file_format:
        table = ipc.open_file(file)
        yield from map(table.get_batch, range(table.num_record_batches))
    else:
        yield from ipc.open_stream(file)


def _stated_sizes(file: IO[bytes]) -> int:
    """Adds up the sizes that stand before an Arrow file's compressed buffers. pyarrow tells them only by unpacking."""
    total = 0
    for block in iter(lambda: file.read(2**24), b""):
        words = np.frombuffer(block, "<u8", len(block) // 8)
        sizes = words[:-1][np.isin(words[1:].astype(np.uint32), _FRAMES)]
        total += int(sizes[sizes < 2**40].sum())
    return total


def _measure(table: Any, path: Path) -> tuple[int, int]:
    """Returns the bytes of all its texts and of the longest, as they will be once they are unpacked."""
    total = longest = 0
    for name, column in zip(table.column_names, table.columns, strict=True):
        for chunk in getattr(column, "chunks", [column]):
            for lengths in _lengths(chunk):
                total += int(lengths.sum())
                longest = max(longest, int(lengths.max(initial=0)))
        limits.check_text(longest // 4, f"{path}: a text in {name!r}")  # a character has four bytes at most
    return total, longest


def _lengths(array: Any) -> Iterator[npt.NDArray[Any]]:
    """Yields the bytes of each text, for each field within the array."""
    from pyarrow import compute, types

    kind = array.type
    if types.is_struct(kind):
        for field in array.flatten():
            yield from _lengths(field)
    elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        yield from _lengths(array.flatten())
    elif types.is_dictionary(kind):
        for lengths in _lengths(array.dictionary):
            yield compute.take(lengths, array.indices.drop_null()).to_numpy()
    elif types.is_string_view(kind):  # each view has 16 bytes, and starts with its length
        yield np.frombuffer(array.buffers()[1] or b"", "<i4")[::4][array.offset : array.offset + len(array)]
    elif types.is_string(kind) or types.is_large_string(kind) or types.is_binary(kind):
        yield compute.binary_length(array).fill_null(0).to_numpy()
