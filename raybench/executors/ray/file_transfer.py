"""How the driver's files and the user's code reach a worker on another node: through Ray's object store."""

import sys
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybench.spec.metric import FUNCTION
from raybench.spec.recipe import Recipe
from raybench.storage.stores import Directory, FileAccess

CHUNK_BYTES = 2**24


class _Upload(NamedTuple):
    id: str
    cleanup: ExitStack  # closing it completes the file, and an exception discards it
    file: BinaryIO


class FileServer:
    """An actor on the driver's node. It serves the inputs and the checkpoints in chunks, and takes new checkpoints."""

    def __init__(self, inputs: Mapping[str, str], checkpoints: Path) -> None:
        """`inputs` has each file's path, by the name that workers ask for."""
        self._inputs = inputs
        self._checkpoints = Directory(checkpoints)
        self._uploads: dict[str, _Upload] = {}  # by file name

    def read(self, name: str, offset: int) -> bytes:
        path = self._inputs.get(name) or self._checkpoints.root / Path(name).name
        with Path(path).open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)

    def begin_upload(self, name: str, upload_id: str) -> None:
        abandoned = self._uploads.pop(name, None)  # its worker was lost
        if abandoned:
            abandoned.cleanup.__exit__(EOFError, EOFError(), None)
        with ExitStack() as stack:
            path = stack.enter_context(self._checkpoints.writing(Path(name).name))
            file = stack.enter_context(path.open("wb"))
            self._uploads[name] = _Upload(upload_id, stack.pop_all(), file)

    def write(self, name: str, upload_id: str, chunk: bytes) -> None:
        """Appends a chunk. An empty one completes the file."""
        if name not in self._uploads or self._uploads[name].id != upload_id:
            raise OSError(f"another worker has taken over {name}")
        upload = self._uploads.pop(name)
        with upload.cleanup:
            if chunk:
                upload.file.write(chunk)
                self._uploads[name] = upload._replace(cleanup=upload.cleanup.pop_all())


def on_this_node() -> dict[str, Any]:
    """Returns the options of a helper actor, which holds no CPU and stays on the caller's node."""
    node = ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def start_file_server(inputs: Mapping[str, str], checkpoints: Path) -> Any:
    return ray.remote(FileServer).options(**on_this_node()).remote(inputs, checkpoints)


class FileClient(FileAccess):
    """The driver's files, as a worker reaches them through the `FileServer`."""

    def __init__(self, server: Any) -> None:
        self._server = server

    def fetch(self, name: str, path: Path) -> None:
        with path.open("wb") as file:
            while chunk := ray.get(self._server.read.remote(name, file.tell())):
                file.write(chunk)

    def store(self, path: Path, name: str) -> None:
        upload_id = uuid.uuid4().hex
        ray.get(self._server.begin_upload.remote(name, upload_id))
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                ray.get(self._server.write.remote(name, upload_id, chunk))
        ray.get(self._server.write.remote(name, upload_id, b""))


def pickled_own_code(optimizers: Iterable[str], recipes: Sequence[Recipe]) -> bytes:
    """Pickles the user's among these optimizers and these recipes' metrics and models, with their code."""
    from raybench.metrics.own import OWN_METRICS
    from raybench.models.own import LOADED
    from raybench.optimizers.registry import OWN
    from raybench.user_code.loading import LOCAL_MODULES

    used = {(metric.name, metric.options.get(FUNCTION)) for recipe in recipes for metric in recipe.metrics}
    metrics = {key: own for key, own in OWN_METRICS.items() if key in used}
    codes = {getattr(recipe.model, "code_fingerprint", "") for recipe in recipes}
    models = {code: family for code, family in LOADED.items() if code in codes}
    modules = [module for name, module in LOCAL_MODULES.items() if sys.modules.get(name) is module]
    for module in modules:
        ray.cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(ray.cloudpickle.dumps(({name: OWN[name] for name in optimizers if name in OWN}, metrics, models)))
    finally:
        for module in modules:
            ray.cloudpickle.unregister_pickle_by_value(module)


def register_own_code(pickled: bytes) -> None:
    """Adds what `pickled_own_code` holds to this process's registries."""
    from raybench.metrics.own import OWN_METRICS
    from raybench.models.own import LOADED
    from raybench.optimizers.registry import OWN

    optimizers, metrics, models = ray.cloudpickle.loads(pickled)
    OWN.update(optimizers)
    OWN_METRICS.update(metrics)
    LOADED.update(models)
