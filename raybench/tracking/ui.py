"""Serves the MLflow UI for a results folder, on loopback."""

import logging
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from filelock import Timeout

from raybench.errors import BadInput, RaybenchError
from raybench.results.folder import ResultsFolder
from raybench.tracking import database, pages, writer

HOST = "127.0.0.1"
SYNC_SECONDS = 5.0  # a database that takes longer than this to sync is served while it is being filled
STOP_SECONDS = 3  # the time that the server gets to end by itself, before it is killed

log = logging.getLogger(__name__)


class UiServer(NamedTuple):
    """An `mlflow server` that is ready to be started."""

    command: list[str]
    environment: dict[str, str]
    url: str
    log_file: Path

    def run(self) -> None:
        """Serves until it is interrupted. MLflow's own output goes to the log file, since none is for the user."""
        with self.log_file.open("wb") as output:
            process = psutil.Popen(
                self.command, env=self.environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            status = process.wait()
        finally:
            _stop(process)
        if status:
            raise RaybenchError(f"MLflow's server stopped, for the reason at the end of {self.log_file}.")


def _stop(server: psutil.Process) -> None:
    """Ends the server and the process that it started, which a signal during its start would leave running."""
    processes = [server]
    with suppress(psutil.NoSuchProcess):
        processes += server.children(recursive=True)
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        psutil.wait_procs(processes, STOP_SECONDS)
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def server_for(folder: ResultsFolder, port: int | None) -> Iterator[UiServer]:
    """Yields the server for the folder's own database, and syncs that database with the journal if it must.

    The run may have been tracked elsewhere, killed or moved, but its journal has everything.
    """
    folder.check_contained()
    port = _free_port(port)
    if not _needs_writer(folder):
        yield _server(folder, port)
        return
    own_writer = writer.Writer(folder, database.embedded_uri(folder))
    try:
        _wait_until_servable(folder, own_writer)
        yield _server(folder, port)
    finally:
        own_writer.stop()


def _needs_writer(folder: ResultsFolder) -> bool:
    """Returns whether the database must be checked and synced, and no run is doing so."""
    try:
        folder.logs.mkdir(exist_ok=True)
        with database.writer_lock(folder, database.embedded_uri(folder)).acquire(blocking=False):
            if database.is_synced(folder):
                return False
            database.forget_state(folder)  # so that an experiment id will show that the new writer has checked it
            return True
    except Timeout:  # a run is writing it
        if database.experiment_id(folder) is None:
            raise RaybenchError(f"a run has only just begun in {folder.root}. Try again in a moment.") from None
        return False
    except OSError as error:
        raise BadInput(f"MLflow must be able to write to {folder.root}: {error}. Open a copy of it.") from None


def _wait_until_servable(folder: ResultsFolder, own_writer: writer.Writer) -> None:
    own_writer.send(writer.FINISH)
    while not own_writer.ended.wait(SYNC_SECONDS):
        if database.experiment_id(folder) is not None:
            log.info("MLflow is still being filled from the journal. Reload the page to see more runs.")
            return
    if not own_writer.synced:
        raise RaybenchError(f"{folder.mlflow} is behind the journal: {own_writer.why_behind}.")


def _server(folder: ResultsFolder, port: int) -> UiServer:
    options = {
        "backend-store-uri": database.embedded_uri(folder),
        "default-artifact-root": folder.artifacts.resolve().as_uri(),
        "host": HOST,
        "port": port,
        "workers": 1,
        # By default uvicorn imports from the current directory, which may be someone else's results folder.
        "uvicorn-opts": f"--log-level warning --app-dir {shlex.quote(str(Path(os.__file__).parent))}",
    }
    command = [sys.executable, "-m", "mlflow", "server", "--no-serve-artifacts"]
    command += [f"--{name}={value}" for name, value in options.items()]
    # The job runner is for MLflow's own language-model features, and starts several processes.
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PYTHONSAFEPATH": "1"}
    url = f"http://{HOST}:{port}/{pages.scores(database.experiment_id(folder))}"
    return UiServer(command, os.environ | writer.NO_TELEMETRY | settings, url, folder.logs / "mlflow-ui.log")


def _free_port(wanted: int | None) -> int:
    """Returns `wanted` if it is free. With no wish, it returns MLflow's usual port, or else any that is free."""
    candidates = (5000, 0) if wanted is None else (wanted,)
    for port in candidates:
        try:
            with socket.create_server((HOST, port)) as probe:
                return int(probe.getsockname()[1])
        except (OSError, OverflowError):
            continue
    raise BadInput(f"port {wanted} can't be used. Give another --port, or leave it out.")
