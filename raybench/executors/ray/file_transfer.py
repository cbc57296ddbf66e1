"""The driver's disk, as a worker on another node reaches it: in pieces, through Ray's object store."""

import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybench.storage.stores import Directory, FileAccess

PIECE_BYTES = 2**24


class FileServer:
    """An actor on the driver's node. It hands out the inputs and the checkpoints, and takes in new checkpoints."""

    def __init__(self, inputs: Mapping[str, str], checkpoints: Path) -> None:
        self._inputs, self._checkpoints = inputs, Directory(checkpoints)
        self._uploads: dict[str, tuple[str, ExitStack, BinaryIO]] = {}  # by name: its id, its ending and its file

    def read(self, name: str, offset: int) -> bytes:
        with Path(self._inputs.get(name) or self._checkpoints.root / Path(name).name).open("rb") as file:
            file.seek(offset)
            return file.read(PIECE_BYTES)

    def begin(self, name: str, upload: str) -> None:
        if earlier := self._uploads.pop(name, None):  # its worker was lost
            earlier[1].__exit__(EOFError, EOFError(), None)
        with ExitStack() as stack:
            file = stack.enter_context(stack.enter_context(self._checkpoints.writing(Path(name).name)).open("wb"))
            self._uploads[name] = upload, stack.pop_all(), file

    def write(self, name: str, upload: str, piece: bytes) -> None:
        """An empty piece ends the file."""
        if name not in self._uploads or self._uploads[name][0] != upload:
            raise OSError(f"another worker has taken over {name}")
        _, stack, file = self._uploads.pop(name)
        with stack:
            if piece:
                file.write(piece)
                self._uploads[name] = upload, stack.pop_all(), file


def start_file_server(inputs: Mapping[str, str], checkpoints: Path) -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(FileServer).options(num_cpus=0, scheduling_strategy=here).remote(inputs, checkpoints)


class FileClient(FileAccess):
    def __init__(self, porter: Any) -> None:
        self._porter = porter

    def fetch(self, name: str, path: Path) -> None:
        with path.open("wb") as file:
            while piece := ray.get(self._porter.read.remote(name, file.tell())):
                file.write(piece)

    def store(self, path: Path, name: str) -> None:
        ray.get(self._porter.begin.remote(name, upload := uuid.uuid4().hex))
        with path.open("rb") as file:
            piece = b"?"
            while piece:
                ray.get(self._porter.write.remote(name, upload, piece := file.read(PIECE_BYTES)))
