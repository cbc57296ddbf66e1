"""Stores named files in a folder or a bucket. Every write is atomic: a file is there whole, or not at all.

Buckets go through `pyarrow.fs`. Folders don't, so that a local run never imports pyarrow.
"""

import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

_PARTIAL = ".partial"
_BUFFER_BYTES = 2**23
_GCS_RETRY_SECONDS = 10


class FileAccess(ABC):
    """Reads and writes files by name, which is all that a worker needs. A name has `/` between its parts.

    Every failure is an `OSError`, and a missing file is a `FileNotFoundError`.
    """

    @abstractmethod
    def fetch(self, name: str, path: Path) -> None:
        """Copies the stored file `name` to the local `path`."""

    @abstractmethod
    def store(self, path: Path, name: str) -> None:
        """Stores a copy of the local `path` as `name`."""

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """Yields a local path from which the file can be read during the block."""
        with tempfile.TemporaryDirectory(prefix="raybench-") as folder:
            path = Path(folder) / "file"
            self.fetch(name, path)
            yield path

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a local path to write to, and stores that file as `name` if the block succeeds."""
        with tempfile.TemporaryDirectory(prefix="raybench-") as folder:
            path = Path(folder) / "file"
            yield path
            self.store(path, name)


class FileStore(FileAccess):
    """Also lists and deletes files, which the driver does."""

    @abstractmethod
    def below(self, name: str) -> "FileStore":
        """Returns the store for the subfolder `name`."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Returns the size in bytes of every file at any depth, by name."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """Returns the file's size in bytes, or None if it doesn't exist."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Deletes the file if it exists, and whatever an unfinished write of it has left."""

    def unfinished(self) -> list[str]:
        """Returns the names of the files whose writing was begun and never finished."""
        return []


class Directory(FileStore):
    """A folder on a local or shared disk."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def below(self, name: str) -> "Directory":
        return Directory(self.root / name)

    def sizes(self) -> dict[str, int]:
        names = (path.relative_to(self.root).as_posix() for path in self.root.rglob("*"))
        sizes = {name: self.size(name) for name in names if _PARTIAL not in name}
        return {name: size for name, size in sizes.items() if size is not None}

    def size(self, name: str) -> int | None:
        path = self.root / name
        return path.stat().st_size if path.is_file() else None

    def delete(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)
        shutil.rmtree(self.root / f"{name}{_PARTIAL}", ignore_errors=True)

    def unfinished(self) -> list[str]:
        return [path.name.removesuffix(_PARTIAL) for path in self.root.glob(f"*{_PARTIAL}")]

    def fetch(self, name: str, path: Path) -> None:
        shutil.copyfile(self.root / name, path)

    def store(self, path: Path, name: str) -> None:
        with self.writing(name) as partial:
            shutil.copyfile(path, partial)

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        yield self.root / name

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        # The file is written in a folder of its own, because the caller may make temporary files beside it.
        partial = self.root / f"{name}{_PARTIAL}"
        partial.mkdir(parents=True, exist_ok=True)
        try:
            yield partial / "file"
            _apply_umask(partial / "file")
            (partial / "file").replace(self.root / name)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _apply_umask(file: Path) -> None:
    """Gives a file the permissions of any new file. safetensors makes its files readable by their owner alone.

    They are taken from the file's folder, which was just made: reading the umask would change it for other threads.
    """
    with suppress(OSError):  # some network file systems have no permissions to set
        file.chmod(file.parent.stat().st_mode & 0o666)


class Bucket(FileStore):
    """A `gs://` or `s3://` location. It is reached with the credentials of the machine that uses it."""

    def __init__(self, uri: str) -> None:
        from pyarrow import fs

        self._uri = uri
        if uri.startswith("gs://") and "retry_limit_seconds" not in uri:  # or one call may hold up a run for 15 minutes
            separator = "&" if "?" in uri else "?"
            uri += f"{separator}retry_limit_seconds={_GCS_RETRY_SECONDS}"
        self._filesystem, path = fs.FileSystem.from_uri(uri)
        self._root = path.rstrip("/")

    def __reduce__(self) -> tuple[type["Bucket"], tuple[str]]:
        return Bucket, (self._uri,)

    def below(self, name: str) -> "Bucket":
        parts = urlsplit(self._uri)
        return Bucket(parts._replace(path=f"{parts.path.rstrip('/')}/{quote(name)}").geturl())

    def sizes(self) -> dict[str, int]:
        from pyarrow import fs

        found = self._filesystem.get_file_info(fs.FileSelector(self._root, allow_not_found=True, recursive=True))
        return {info.path.removeprefix(f"{self._root}/"): info.size for info in found if info.is_file}

    def size(self, name: str) -> int | None:
        info = self._filesystem.get_file_info(f"{self._root}/{name}")
        return int(info.size) if info.is_file else None

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.delete_file(f"{self._root}/{name}")

    def fetch(self, name: str, path: Path) -> None:
        source = self._filesystem.open_input_stream(f"{self._root}/{name}", compression=None)
        with source, path.open("wb") as target:
            shutil.copyfileobj(source, target, _BUFFER_BYTES)

    def store(self, path: Path, name: str) -> None:
        remote = f"{self._root}/{name}"
        with path.open("rb") as source, self._filesystem.open_output_stream(remote, compression=None) as target:
            shutil.copyfileobj(source, target, _BUFFER_BYTES)


def open_store(location: str) -> FileStore:
    """Returns the store that a value of `resources.storage` names."""
    return Bucket(location) if "://" in location else Directory(Path(location).expanduser().absolute())
