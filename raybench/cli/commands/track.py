"""`raybench track`."""

import math
from argparse import Namespace

from raybench.errors import RaybenchError
from raybench.results.index import FolderIndex
from raybench.tracking.writer import Writer, choose_uri


def command(arguments: Namespace) -> None:
    folder = FolderIndex.read(arguments.folder).folder
    folder.check_contained()
    # Never the URI in the folder's spec: the folder may be anybody's.
    writer = Writer(folder, choose_uri(arguments.uri, folder))
    if not writer.finish(math.inf):
        raise RaybenchError(f"MLflow is behind the journal: {writer.cause}.")
    print("MLflow is level with the journal.")
