"""`raybench ui`: serves the MLflow UI for a results folder."""

from argparse import Namespace
from contextlib import suppress

from raybench.results.index import FolderIndex
from raybench.tracking.ui import server_for


def command(arguments: Namespace) -> None:
    folder = FolderIndex.read(arguments.folder).folder
    with server_for(folder, arguments.port) as server, suppress(KeyboardInterrupt):  # Ctrl-C is its usual end
        print(f"In a few seconds, MLflow will be at {server.url}")
        print('For your browser to keep that view, click "Override saved view", "GenAI" and "Model training".')
        print("Ctrl-C stops it.", flush=True)
        server.run()
