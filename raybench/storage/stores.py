"""A place for named files: a folder, or a bucket. A file is there whole or not at all."""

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
    """Names have `/` between their parts. Trouble is an `OSError`, and a missing file a `FileNotFoundError`."""

    @abstractmethod
    def fetch(self, name: str, path: Path) -> None: ...

    @abstractmethod
    def store(self, path: Path, name: str) -> None: ...

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="raybench-") as folder:
            self.fetch(name, path := Path(folder) / "file")
            yield path

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="raybench-") as folder:
            yield (path := Path(folder) / "file")
            self.store(path, name)


class FileStore(FileAccess):
    """A disk that the driver keeps in order."""

    @abstractmethod
    def below(self, name: str) -> "FileStore": ...

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Of every file, at any depth."""

    @abstractmethod
    def size(self, name: str) -> int | None: ...

    @abstractmethod
    def delete(self, name: str) -> None:
        """Also what an unfinished write of it has left. It need not exist."""

    def unfinished(self) -> list[str]:
        """The names whose writing was begun and not ended."""
        return []


class Directory(FileStore):
    def __init__(self, root: Path) -> None:
        self.root = root

    def below(self, name: str) -> "Directory":
        return Directory(self.root / name)

    def sizes(self) -> dict[str, int]:
        names = (path.relative_to(self.root).as_posix() for path in self.root.rglob("*"))
        return {name: size for name in names if _PARTIAL not in name and (size := self.size(name)) is not None}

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
        # A folder, because the writer may make temporary files of its own beside its target.
        (partial := self.root / f"{name}{_PARTIAL}").mkdir(parents=True, exist_ok=True)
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
    """`gs://` or `s3://`, through Arrow, with the credentials of the machine that uses it."""

    def __init__(self, uri: str) -> None:
        from pyarrow import fs

        self._uri, self._fs = uri, fs
        if uri.startswith("gs://") and "retry_limit_seconds" not in uri:  # or one call may hold up a run for 15 minutes
            uri += f"{'&' if '?' in uri else '?'}retry_limit_seconds={_GCS_RETRY_SECONDS}"
        self._system, path = fs.FileSystem.from_uri(uri)
        self._root = path.rstrip("/")

    def __reduce__(self) -> tuple[type["Bucket"], tuple[str]]:
        return Bucket, (self._uri,)

    def below(self, name: str) -> "Bucket":
        parts = urlsplit(self._uri)
        return Bucket(parts._replace(path=f"{parts.path.rstrip('/')}/{quote(name)}").geturl())

    def sizes(self) -> dict[str, int]:
        found = self._system.get_file_info(self._fs.FileSelector(self._root, allow_not_found=True, recursive=True))
        return {info.path.removeprefix(f"{self._root}/"): info.size for info in found if info.is_file}

    def size(self, name: str) -> int | None:
        info = self._system.get_file_info(f"{self._root}/{name}")
        return int(info.size) if info.is_file else None

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._system.delete_file(f"{self._root}/{name}")

    def fetch(self, name: str, path: Path) -> None:
        with self._system.open_input_stream(f"{self._root}/{name}", None) as source, path.open("wb") as target:
            shutil.copyfileobj(source, target, _BUFFER_BYTES)

    def store(self, path: Path, name: str) -> None:
        with path.open("rb") as source, self._system.open_output_stream(f"{self._root}/{name}", None) as target:
            shutil.copyfileobj(source, target, _BUFFER_BYTES)


def open_store(location: str) -> FileStore:
    """`location` is a value of `resources.storage`."""
    return Bucket(location) if "://" in location else Directory(Path(location).expanduser().absolute())
