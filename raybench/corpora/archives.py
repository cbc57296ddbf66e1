"""Unpacks zip, tar and 7z archives into the cache. Only plain files are written, and only below their folder."""

import lzma
import re
import stat
import tarfile
import zipfile
import zlib
from functools import partial
from pathlib import Path, PureWindowsPath

from raybench import cache
from raybench.corpora import limits
from raybench.corpora.parts import checksum
from raybench.errors import BadInput, first_line

_ARCHIVE = re.compile(r"\.(zip|7z|tgz|tbz2|txz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)


def is_archive(path: Path) -> bool:
    return bool(_ARCHIVE.search(path.name))


def unpacked(path: Path) -> Path:
    """Returns the folder with the archive's files. It bears the archive's name, so that messages show their origin."""
    key = f"{checksum(path)[:16]}-{path.name[-100:]}"
    return cache.built_once("archives", key, partial(_unpack, path))


class _MemberCheck:
    """Refuses an archive at the first member that is unsafe, or that takes it past a limit."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._count = 0
        self._size = 0

    def __call__(self, name: str, size: int, *, is_plain: bool) -> None:
        path = self._path
        if not is_plain:
            raise BadInput(f"{path} holds {name!r}, which is a link or a device. Pack plain files, or unpack it first.")
        member = PureWindowsPath(name)  # it knows both kinds of slash
        if member.anchor or ".." in member.parts:
            raise BadInput(f"{path} would write {name!r} outside its own folder. Pack it again, with plain names.")
        self._count += 1
        if self._count > limits.MEMBERS:
            raise BadInput(f"{path} holds over {limits.MEMBERS:,} files. If you trust it, unpack it yourself.")
        self._size += size
        limits.check_growth(path, self._size)


def _unpack(path: Path, folder: Path) -> None:
    unpack = {".zip": _unpack_zip, ".7z": _unpack_7z}.get(path.suffix.lower(), _unpack_tar)
    try:
        unpack(path, folder, _MemberCheck(path))
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        raise BadInput(f"{path} can't be unpacked: {first_line(error)}. Get it again.") from None


def _unpack_zip(path: Path, folder: Path, check: _MemberCheck) -> None:
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            check(info.filename, info.file_size, is_plain=not stat.S_ISLNK(info.external_attr >> 16))
            info.filename = info.filename.replace("\\", "/")  # as some Windows tools write them
            archive.extract(info, folder)


def _unpack_tar(path: Path, folder: Path, check: _MemberCheck) -> None:
    with tarfile.open(path) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it since 3.11.4
        for info in archive:
            check(info.name, info.size, is_plain=info.isfile() or info.isdir())
            if info.isfile():
                archive.extract(info, folder, set_attrs=False)


def _unpack_7z(path: Path, folder: Path, check: _MemberCheck) -> None:
    import py7zr

    try:
        with py7zr.SevenZipFile(path) as archive:
            for info in archive.list():
                check(info.filename, info.uncompressed, is_plain=info.is_file or info.is_directory)
            archive.extractall(folder)
    except (py7zr.exceptions.ArchiveError, py7zr.exceptions.PasswordRequired) as error:
        raise OSError(str(error)) from None
