"""Writes files into a folder that may hold a user's own, and replaces or removes none of those."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from raybench.errors import BadInput, RaybenchError, is_disk_full
from raybench.results.folder import check_local, check_within, write_atomically

LIST = "raybench-files.json"  # the files that raybench wrote there, by what they were part of
_NAME = re.compile(r"((tables|figures)/)?[\w+-]+\.\w+")  # the list may be anybody's


def write_files(files: Mapping[str, str | bytes], folder: Path, part: str, *, replacing: bool = False) -> None:
    """`replacing` removes the files that this part had before, and no longer has."""
    with writing(files, folder, part, replacing=replacing):
        for name, content in files.items():
            write_atomically(folder / name, content)


@contextmanager
def writing(names: Collection[str], folder: Path, part: str, *, replacing: bool = False) -> Iterator[None]:
    """Lists the files before the block writes them, so that they are known as ours after a kill too."""
    listed = check_free(names, folder)
    before = listed.get(part, set())
    try:
        _save(listed | {part: before | set(names)}, folder)
        yield
        if replacing:
            for stale in before - set(names):
                (folder / stale).unlink(missing_ok=True)
            _save(listed | {part: set(names)}, folder)
    except OSError as error:
        if is_disk_full(error):
            raise RaybenchError(f"the disk is full at {folder}. Make room. The same command resumes.") from None
        raise BadInput(f"can't write to {folder}: {error.strerror}. Give another --out.") from None


def check_free(names: Collection[str], folder: Path) -> dict[str, set[str]]:
    """Refuses a folder in which one of these files is someone else's. Returns the list."""
    check_local(folder)
    listed = _listed(folder)
    ours = set().union(*listed.values())
    check_within(folder, {(folder / name).parent for name in (*names, *ours)})
    for name in names:
        if name not in ours and ((folder / name).exists() or (folder / name).is_symlink()):
            raise BadInput(f"{folder / name} is not from a raybench report. Move it, or give --out another folder.")
    check_within(folder, (folder / name for name in names))
    return listed


def _listed(folder: Path) -> dict[str, set[str]]:
    try:
        parts = json.loads((folder / LIST).read_bytes())
        return {part: set(filter(_NAME.fullmatch, names)) for part, names in parts.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _save(listed: dict[str, set[str]], folder: Path) -> None:
    write_atomically(folder / LIST, json.dumps({part: sorted(names) for part, names in listed.items()}))
