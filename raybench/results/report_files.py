"""Writes files into a folder that may hold a user's own, and replaces or removes none of those."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from raybench.errors import BadInput, RaybenchError, is_disk_full
from raybench.results.folder import check_local, check_within, write_atomically

LIST = "raybench-files.json"  # the manifest: the files that raybench wrote in the folder, grouped by part
_NAME = re.compile(r"((tables|figures)/)?[\w+-]+\.\w+")  # a manifest may come from anybody, so names are checked


def write_files(files: Mapping[str, str | bytes], folder: Path, part: str, *, replacing: bool = False) -> None:
    """Writes files as a named part of the folder.

    `replacing` removes the part's earlier files that are not among them.
    """
    with writing(files, folder, part, replacing=replacing):
        for name, content in files.items():
            write_atomically(folder / name, content)


@contextmanager
def writing(names: Collection[str], folder: Path, part: str, *, replacing: bool = False) -> Iterator[None]:
    """Adds the names to the manifest before the block writes them, so that they are known as ours after a kill too."""
    manifest = check_free(names, folder)
    before = manifest.get(part, set())
    try:
        _write_manifest(manifest | {part: before | set(names)}, folder)
        yield
        if replacing:
            for stale in before - set(names):
                (folder / stale).unlink(missing_ok=True)
            _write_manifest(manifest | {part: set(names)}, folder)
    except OSError as error:
        if is_disk_full(error):
            raise RaybenchError(f"the disk is full at {folder}. Make room. The same command resumes.") from None
        raise BadInput(f"can't write to {folder}: {error.strerror}. Give another --out.") from None


def check_free(names: Collection[str], folder: Path) -> dict[str, set[str]]:
    """Raises `BadInput` if one of these files exists and is someone else's. Returns the manifest."""
    check_local(folder)
    manifest = _read_manifest(folder)
    ours = set().union(*manifest.values())
    check_within(folder, {(folder / name).parent for name in (*names, *ours)})
    for name in names:
        if name not in ours and ((folder / name).exists() or (folder / name).is_symlink()):
            raise BadInput(f"{folder / name} is not from a raybench report. Move it, or give --out another folder.")
    check_within(folder, (folder / name for name in names))
    return manifest


def _read_manifest(folder: Path) -> dict[str, set[str]]:
    try:
        parts = json.loads((folder / LIST).read_bytes())
        return {part: set(filter(_NAME.fullmatch, names)) for part, names in parts.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _write_manifest(manifest: dict[str, set[str]], folder: Path) -> None:
    write_atomically(folder / LIST, json.dumps({part: sorted(names) for part, names in manifest.items()}))
