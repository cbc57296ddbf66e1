"""`raybench ui`."""

from argparse import Namespace
from contextlib import suppress

from raybench.results.index import FolderIndex
from raybench.tracking.ui import server_for


def command(arguments: Namespace) -> None:
    server = server_for(FolderIndex.read(arguments.folder).folder, arguments.port)
    print(f"In a few seconds, MLflow will be at {server.url}\nCtrl-C stops it.", flush=True)
    with suppress(KeyboardInterrupt):  # the usual way for it to end
        server.run()
