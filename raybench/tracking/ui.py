"""The MLflow UI for a results folder."""

import math
import os
import shlex
import socket
import sqlite3
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from filelock import Timeout

from raybench.errors import BadInput, RaybenchError
from raybench.results.folder import ResultsFolder
from raybench.tracking import database, names, writer

HOST = "127.0.0.1"
STOP_SECONDS = 3  # that the server gets to end by itself


class Server(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    url: str
    log: Path

    def run(self) -> None:
        """Serves until it is interrupted. MLflow's own output goes to the log, since none of it is for the user."""
        with self.log.open("wb") as log:
            process = psutil.Popen(self.command, env=self.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            status = process.wait()
        finally:
            _stop(process)
        if status:
            raise RaybenchError(f"MLflow's server stopped, for the reason at the end of {self.log}.")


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


def server_for(folder: ResultsFolder, port: int | None) -> Server:
    folder.check_contained()
    uri, port = database.embedded_uri(folder), _free_port(port)
    # The run may have been tracked elsewhere, or killed, but its journal has everything.
    if _is_behind(folder, uri) and not (own := writer.Writer(folder, uri)).finish(math.inf):
        raise RaybenchError(f"{folder.mlflow} is behind the journal: {own.cause}.")
    options = {
        "backend-store-uri": uri,
        "host": HOST,
        "port": port,
        "workers": 1,
        # Left alone, it imports from the current directory, which may be someone else's results folder.
        "uvicorn-opts": f"--log-level warning --app-dir {shlex.quote(str(Path(os.__file__).parent))}",
    }
    command = [sys.executable, "-m", "mlflow", "server", "--no-serve-artifacts"]
    command += [f"--{name}={value}" for name, value in options.items()]
    # The job runner is for MLflow's own language-model features, and starts several processes.
    environment = os.environ | writer.QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PYTHONSAFEPATH": "1"}
    page = ""
    if experiment := database.experiment_id(folder):
        page = f"/#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={names.VIEW}"
    return Server(command, environment, f"http://{HOST}:{port}{page}", folder.logs / "mlflow-ui.log")


def _is_behind(folder: ResultsFolder, uri: str) -> bool:
    try:
        folder.logs.mkdir(exist_ok=True)
        with database.lock(folder, uri).acquire(blocking=False):
            return not (database.settle(folder) and database.is_level(folder, folder.journal.stat().st_size))
    except Timeout:  # a run is writing it
        if not folder.mlflow.exists():
            raise RaybenchError(f"a run has only just begun in {folder.root}. Try again in a moment.") from None
        return False
    except (OSError, sqlite3.Error) as error:
        raise BadInput(f"MLflow must be able to write to {folder.root}: {error}. Open a copy of it.") from None


def _free_port(wanted: int | None) -> int:
    for port in (5000, 0) if wanted is None else (wanted,):
        try:
            with socket.create_server((HOST, port)) as probe:
                return int(probe.getsockname()[1])
        except (OSError, OverflowError):
            continue
    raise BadInput(f"port {wanted} can't be used. Give another --port, or leave it out.")
