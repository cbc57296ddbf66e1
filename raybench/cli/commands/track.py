"""`raybench track`: syncs MLflow with a results folder, however long that takes."""

import math
from argparse import Namespace

from raybench.errors import RaybenchError
from raybench.results.index import FolderIndex
from raybench.tracking.writer import Writer, choose_uri


def command(arguments: Namespace) -> None:
    folder = FolderIndex.read(arguments.folder).folder
    folder.check_contained()
    # The URI in the folder's own spec is never used, since the folder may be someone else's.
    writer = Writer(folder, choose_uri(arguments.uri, folder))
    if not writer.finish(math.inf):
        raise RaybenchError(f"MLflow is behind the journal: {writer.why_behind}.")
    print("MLflow is in sync with the journal.")
