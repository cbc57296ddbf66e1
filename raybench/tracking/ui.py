"""The MLflow UI for a results folder."""

import json
import os
import socket
import sqlite3
import sys
from contextlib import closing
from typing import NamedTuple

from raybench.errors import BadInput
from raybench.records.folder import Folder
from raybench.records.rows import Cell
from raybench.tracking import names, writer

HOST = "127.0.0.1"
_VIEW = "raybench"


class Server(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    url: str


def experiment_tags(metrics: list[str]) -> dict[str, str]:
    """Without these, the UI opens on its pages for language-model traces, and its table of runs shows no score."""
    columns = [f"tags.`{tag}`" for tag in (*Cell._fields, "status")]
    columns += [f"metrics.`{names.key(name)}`" for name in ("objective", *(f"test_{metric}" for metric in metrics))]
    view = {"selectedColumns": columns, "orderByKey": "attributes.start_time", "orderByAsc": True}
    kind = {"mlflow.experimentKind": "custom_model_development"}
    return {names.OURS: "true", **kind, f"mlflow.sharedViewState.{_VIEW}": json.dumps(view)}


def _runs_page(folder: Folder) -> str:
    """Read from the database itself, since importing MLflow would double the wait."""
    query = "SELECT max(experiment_id) FROM experiment_tags WHERE key = ?"
    try:
        with closing(sqlite3.connect(f"{folder.mlflow.as_uri()}?mode=ro", uri=True)) as database:
            [experiment] = database.execute(query, [names.OURS]).fetchone()
    except sqlite3.Error:  # a run has only just begun to create it
        return ""
    return f"/#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={_VIEW}" * bool(
        experiment
    )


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
    return Server(command, environment, f"http://{HOST}:{port}{_runs_page(folder)}")


def _free_port(wanted: int | None) -> int:
    for port in (5000, 0) if wanted is None else (wanted,):
        try:
            with socket.create_server((HOST, port)) as probe:
                return int(probe.getsockname()[1])
        except (OSError, OverflowError):
            continue
    raise BadInput(f"port {wanted} can't be used. Give another --port, or leave it out.")
