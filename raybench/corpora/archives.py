"""Unpacks zip, tar and 7z archives into the cache. Only plain files are written, and only below their folder."""

import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO

from raybench import cache
from raybench.corpora import limits
from raybench.corpora.parts import checksum
from raybench.errors import BadInput, first_line

_ARCHIVE = re.compile(r"\.(zip|7z|tgz|tbz2|txz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)

Member = tuple[str, int, Callable[[], IO[bytes] | None] | None]  # its name, its size, and how to open a plain file


def is_archive(path: Path) -> bool:
    return bool(_ARCHIVE.search(path.name))


def unpacked(path: Path) -> Path:
    """The folder has the archive's name, so that messages about its files say where they came from."""
    key = f"{checksum(path)[:16]}-{path.name[-100:]}"
    return cache.built_once("archives", key, partial(_unpack, path))


def _unpack(path: Path, folder: Path) -> None:
    try:
        if path.suffix.lower() == ".7z":
            _unpack_7z(path, folder)
            return
        members = _zip_members if path.suffix.lower() == ".zip" else _tar_members
        for name, _, opener in _checked(path, members(path)):
            if opener and (content := opener()):
                destination = folder.joinpath(*PureWindowsPath(name).parts)
                destination.parent.mkdir(parents=True, exist_ok=True)
                with content, destination.open("wb") as file:
                    shutil.copyfileobj(content, file)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        raise BadInput(f"{path} can't be unpacked: {first_line(error)}. Get it again.") from None


def _checked(path: Path, members: Iterator[Member]) -> Iterator[Member]:
    total = 0
    for count, member in enumerate(members, 1):
        name = PureWindowsPath(member[0])  # it knows both kinds of slash
        if name.anchor or ".." in name.parts:
            raise BadInput(f"{path} would write {member[0]!r} outside its own folder. Pack it again, with plain names.")
        if count > limits.MEMBERS:
            raise BadInput(f"{path} holds over {limits.MEMBERS:,} files. If you trust it, unpack it yourself.")
        limits.check_growth(path, total := total + member[1])
        yield member


def _zip_members(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            if info.external_attr >> 28 == 0o12:
                raise _link(path, info.filename)
            yield info.filename, info.file_size, None if info.is_dir() else partial(archive.open, info)


def _tar_members(path: Path) -> Iterator[Member]:
    with tarfile.open(path) as archive:
        for info in archive:
            if not (info.isfile() or info.isdir()):
                raise _link(path, info.name)
            yield info.name, info.size, partial(archive.extractfile, info)


def _unpack_7z(path: Path, folder: Path) -> None:
    import py7zr

    try:
        with py7zr.SevenZipFile(path) as archive:
            listed = archive.list()
            if links := [info.filename for info in listed if not (info.is_file or info.is_directory)]:
                raise _link(path, links[0])
            list(_checked(path, ((info.filename, info.uncompressed, None) for info in listed)))
            archive.extractall(folder)
    except (py7zr.exceptions.ArchiveError, py7zr.exceptions.PasswordRequired) as error:
        raise OSError(str(error)) from None


def _link(path: Path, name: str) -> BadInput:
    return BadInput(f"{path} holds {name!r}, which is a link or a device. Pack plain files, or unpack it yourself.")
