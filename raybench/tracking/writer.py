"""Runs the one MLflow writer in a process of its own, so that no slot ever waits for MLflow."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from raybench.errors import BadSpec
from raybench.records.folder import Folder

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true"}
RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2"}  # its own number would wait minutes for a dead server
PATIENCE_SECONDS = 15

log = logging.getLogger(__name__)


def embedded_uri(folder: Folder) -> str:
    return "sqlite:///" + "".join(quote(char) if char in "%?#" else char for char in str(folder.mlflow))


def choose_uri(given: str | None, folder: Folder) -> str:
    uri = given or os.environ.get("MLFLOW_TRACKING_URI")
    if uri and not uri.startswith("databricks") and ("://" not in uri or uri.startswith("file:")):
        raise BadSpec(
            "tracking.uri" if given else "",
            f"{'' if given else 'MLFLOW_TRACKING_URI: '}MLflow can't write to {uri}. "
            "Give a server (http://host:5000) or a database (sqlite:///mlflow.db), or leave it unset.",
        )
    return uri or embedded_uri(folder)


@contextmanager
def following(folder: Folder, uri: str) -> Iterator[None]:
    """The writer follows the journal until its input closes, which happens even if this process is killed."""
    log_path = folder.logs / "mlflow.log"
    process, ending = _start(folder, uri, log_path), threading.Event()

    def watch(writer: subprocess.Popen[bytes]) -> None:
        if writer.wait() and not ending.is_set():
            log.warning("MLflow can't be written: see %s. Training goes on, and nothing is lost.", log_path)

    threading.Thread(target=watch, args=(process,), daemon=True).start()
    try:
        yield
        if process.poll():  # the server may be back by now
            process = _start(folder, uri, log_path)
    finally:
        ending.set()
        try:
            process.communicate(timeout=PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            log.info("Waiting for MLflow to catch up. After Ctrl-C, it does so in the background.")
            process.wait()
        if process.returncode:
            log.warning("MLflow is behind the journal: see %s. The same command brings it level.", log_path)


def _start(folder: Folder, uri: str, log_path: Path) -> subprocess.Popen[bytes]:
    log_path.parent.mkdir(exist_ok=True)
    with log_path.open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "raybench.tracking.mirror", str(folder.root)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=RETRIES | os.environ | QUIET | {"MLFLOW_TRACKING_URI": uri},  # not an argument: it may hold a password
            start_new_session=True,  # Ctrl-C must not reach it before it has closed its runs
        )
