"""Fetches a file once, into the cache. A file that is cut short, or isn't the expected one, is never kept."""

import logging
import urllib.request
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from raybench import cache
from raybench.corpora.parts import checksum
from raybench.digests import digest
from raybench.errors import BadInput

TIMEOUT_SECONDS = 30

log = logging.getLogger(__name__)


class Download(NamedTuple):
    url: str
    sha256: str | None = None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def is_cached(download: Download) -> bool:
    return (cache.root() / "downloads" / digest(download)).is_dir()


def fetch(downloads: list[Download]) -> list[Path]:
    paths = []
    for download in downloads:
        try:
            folder = cache.built_once("downloads", digest(download), partial(_fetch, download))
        except (OSError, HTTPException) as error:
            raise BadInput(
                f"can't download {download.name}: {getattr(error, 'reason', None) or error}. Try again, or get "
                f"{' and '.join(one.url for one in downloads)} in another way, put {'them' if downloads[1:] else 'it'} "
                "in a folder, and give that folder as data.path."
            ) from None
        paths.append(folder / download.name)
    return paths


def _fetch(download: Download, folder: Path) -> None:
    request = urllib.request.Request(download.url, headers={"User-Agent": "raybench"})  # arXiv refuses Python's own
    path = folder / download.name
    done = 0
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as reply, path.open("wb") as file:
        log.info("Downloading %s", download.url)
        total = int(reply.headers.get("Content-Length") or 0)
        for chunk in iter(partial(reply.read, 2**18), b""):
            done += file.write(chunk)
            log.info("%s, %.1f MB", download.name, done / 1e6, extra={"share": done / total if total else 0.0})
    log.info("%s is here", download.name, extra={"share": 1.0})
    if done < total:
        raise OSError(f"the transfer ended after {done:,} of {total:,} bytes")
    if download.sha256 and checksum(path) != download.sha256:
        raise OSError(f"its SHA-256 is {checksum(path)}, and should be {download.sha256}")
