"""`raybench ui`."""

import os
from argparse import Namespace

from raybench.records.results import Results
from raybench.tracking.ui import server_for


def command(arguments: Namespace) -> None:
    server = server_for(Results.read(arguments.folder).folder, arguments.port)
    print(f"In a few seconds, MLflow will be at {server.url}\nCtrl-C stops it.", flush=True)
    os.execve(server.command[0], server.command, server.environment)
