"""Parquet, and the Arrow files of the `datasets` library."""

from pathlib import Path

from raybench.corpora import limits
from raybench.corpora.fields import Records, flatten
from raybench.corpora.parts import Wanted
from raybench.errors import BadInput, first_line


def records(path: Path, wanted: Wanted, warnings: list[str]) -> Records:
    import pyarrow
    from pyarrow import parquet

    try:
        with path.open("rb") as file:
            if file.peek(6).startswith(b"PAR1"):
                table = parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
                groups = map(table.metadata.row_group, range(table.num_row_groups))
                limits.check_growth(path, sum(group.total_byte_size for group in groups))
                batches = table.iter_batches(1000)
            elif file.peek(6).startswith(b"ARROW1"):
                table = pyarrow.ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
                yield f"row {number}", dict(flatten(record))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise BadInput(f"{path} can't be read: {first_line(error)}. Write it again.") from None
