"""Limits that no real corpus reaches. A file that passes one is refused before it fills the memory or the disk."""

from pathlib import Path

from raybench.errors import BadInput

LINE = 10_000_000  # characters in a line, or in one text of any format
DOCUMENT = 1_000_000_000  # characters in a file that must be read whole
MEMBERS = 1_000_000  # files in an archive
UNPACKED = 250_000_000  # bytes that any compressed file may grow to
GROWTH = 200  # times its own size that it may grow to beyond that. Real text grows about fourfold


def check_growth(path: Path, unpacked: int) -> None:
    """Refuses a file whose `unpacked` bytes are too many for its size on disk."""
    if unpacked > UNPACKED and unpacked > GROWTH * path.stat().st_size:
        raise BadInput(
            f"{path} unpacks to more than {UNPACKED // 10**6} MB, and to over {GROWTH} times its size, which no "
            "corpus does. If you trust it, unpack it yourself."
        )


def check_text(characters: int, what: str) -> None:
    if characters > LINE:
        raise BadInput(f"{what} has over {LINE:,} characters, which is the limit for one text. Split it up.")


def check_column(path: Path, name: str, unpacked: int, packed: int) -> None:
    """Refuses a Parquet column whose `unpacked` bytes are too many for its `packed` ones."""
    if unpacked > GROWTH * packed:
        raise BadInput(
            f"{path}: the column {name!r} unpacks to {unpacked // 10**6:,} MB, over {GROWTH} times its size, which no "
            f"corpus does. One text may have {LINE:,} characters. Remove the longer ones, and any endless repeats."
        )
