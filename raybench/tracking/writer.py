"""Runs the one MLflow writer in a process of its own, so that no slot ever waits for MLflow."""

import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote, urlsplit

from raybench.errors import BadSpec
from raybench.records.folder import Folder

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true"}

log = logging.getLogger(__name__)


def embedded_uri(folder: Folder) -> str:
    return "sqlite:///" + "".join(quote(char) if char in "%?#" else char for char in str(folder.mlflow))


def choose_uri(given: str | None, folder: Folder) -> str:
    uri = given or os.environ.get("MLFLOW_TRACKING_URI")
    if uri and urlsplit(uri).scheme in ("", "file") and not uri.startswith("databricks"):
        raise BadSpec(
            "tracking.uri" if given else "",
            f"{'' if given else 'MLFLOW_TRACKING_URI: '}MLflow no longer writes to a folder such as {uri}. "
            "Give a server (http://host:5000) or a database (sqlite:///mlflow.db), or leave it unset.",
        )
    return uri or embedded_uri(folder)


@contextmanager
def following(folder: Folder, uri: str) -> Iterator[None]:
    """The writer follows the journal until its input closes, which happens even if this process is killed."""
    log_path = folder.logs / "mlflow.log"
    folder.logs.mkdir(exist_ok=True)
    with log_path.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "raybench.tracking.mirror", str(folder.root)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | QUIET | {"MLFLOW_TRACKING_URI": uri},  # not an argument: it may hold a password
            start_new_session=True,  # Ctrl-C must not reach it before it has closed its runs
        )
    try:
        yield
    finally:
        process.communicate()
        if process.returncode:
            log.warning("MLflow is behind the journal: see %s. The same command brings it level.", log_path)
