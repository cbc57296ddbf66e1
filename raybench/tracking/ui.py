"""The MLflow UI for a results folder."""

import os
import socket
import sys
from typing import NamedTuple

from raybench.errors import BadInput
from raybench.records.folder import Folder
from raybench.tracking import writer

HOST = "127.0.0.1"


class Server(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    url: str


def server_for(folder: Folder, port: int | None) -> Server:
    uri = writer.embedded_uri(folder)
    if not folder.mlflow.exists():  # the run was tracked elsewhere, but its journal has everything
        with writer.following(folder, uri):
            pass
    port = _free_port(port)
    options = {
        "backend-store-uri": uri,
        "host": HOST,
        "port": port,
        "workers": 1,
        "uvicorn-opts": "--log-level warning",
    }
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--no-serve-artifacts"]
    command += [f"--{name}={value}" for name, value in options.items()]
    # The job runner is for MLflow's own language-model features, and starts several processes.
    environment = os.environ | writer.QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    return Server(command, environment, f"http://{HOST}:{port}")


def _free_port(wanted: int | None) -> int:
    for port in (5000, 0) if wanted is None else (wanted,):
        try:
            with socket.create_server((HOST, port)) as probe:
                return int(probe.getsockname()[1])
        except (OSError, OverflowError):
            continue
    raise BadInput(f"port {wanted} can't be used. Give another --port, or leave it out.")
