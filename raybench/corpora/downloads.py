"""Downloads a file into the cache, once. A file that is cut short, or has the wrong checksum, is never kept."""

import logging
from functools import partial
from pathlib import Path
from typing import NamedTuple

from raybench import cache
from raybench.digests import digest
from raybench.errors import BadInput

TIMEOUT_SECONDS = 30
# arXiv refuses Python's own user agent. A .gz file must arrive as it is, or its checksum would differ.
_HEADERS = {"User-Agent": "raybench", "Accept-Encoding": "identity"}

log = logging.getLogger(__name__)


class Download(NamedTuple):
    """A file's address, and its checksum where that is known."""

    url: str
    sha256: str | None = None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def is_cached(download: Download) -> bool:
    return (cache.root() / "downloads" / digest(download)).is_dir()


def fetch(downloads: list[Download]) -> list[Path]:
    """Returns the files' paths in the cache, after downloading those that aren't there yet."""
    paths = []
    for download in downloads:
        try:
            folder = cache.built_once("downloads", digest(download), partial(_fetch, download))
        except (OSError, ValueError) as error:  # pooch raises ValueError for a wrong checksum
            urls = " and ".join(one.url for one in downloads)
            raise BadInput(
                f"can't download {download.name}: {_root_cause(error)}. Try again, or download {urls} yourself "
                "into a folder, and give that folder as data.path."
            ) from None
        paths.append(folder / download.name)
    return paths


def _fetch(download: Download, folder: Path) -> None:
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    log.info("Downloading %s", download.url)
    progress = _Progress(download.name)
    downloader = pooch.HTTPDownloader(progressbar=progress, chunk_size=2**18, timeout=TIMEOUT_SECONDS, headers=_HEADERS)
    path = pooch.retrieve(download.url, download.sha256, download.name, folder, downloader=downloader)
    Path(path).chmod(folder.stat().st_mode & 0o666)  # pooch ignores the umask, and a cache may be shared


class _Progress:
    """Takes the place of tqdm's bar in pooch, and logs the progress for the command line to show."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._done = 0
        self.total = 0  # in bytes. pooch sets it, if the server says

    def update(self, size: int) -> None:
        self._done += size
        if self._done < self.total or not self.total:
            share = self._done / self.total if self.total else 0.0
            log.info("%s, %.1f MB", self._name, self._done / 1e6, extra={"share": share})

    def reset(self) -> None:
        self._done = 0

    def close(self) -> None:
        log.info("Downloaded %s", self._name, extra={"share": 1.0})


def _root_cause(error: BaseException) -> str:
    """Returns the first sentence of the innermost error, since requests wraps it in several others."""
    while error.__context__:
        error = error.__context__
    return str(error).partition(". ")[0]
