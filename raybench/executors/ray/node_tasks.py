"""Runs a function on chosen nodes of the joined cluster, or on this machine when there is no cluster."""

import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybench.corpora.dataset import Dataset
from raybench.executors.layout import Node
from raybench.executors.ray import backends, nodes, private
from raybench.executors.ray.file_transfer import FileClient, pickled_own_code, register_own_code, start_file_server
from raybench.optimizers.registry import OWN
from raybench.spec.recipe import Recipe
from raybench.spec.resources import Device
from raybench.storage import inputs
from raybench.storage.inputs import FetchedInputs, InputFiles, Inputs

TIMEOUT_SECONDS = 600

T = TypeVar("T")


class Host(NamedTuple):
    """A node that is up, and can run a task."""

    id: str
    name: str
    node: Node
    busy: bool = False  # something holds one of its accelerators


class NodeTask(NamedTuple, Generic[T]):
    """A function to run on a node, with the accelerators that it needs."""

    function: Callable[[], T]
    device: Device = "cpu"
    accelerators: int = 0  # how many it reserves while it runs


class LocalNodes:
    """Runs tasks in this process, on the only host that there is."""

    def __init__(self, node: Node) -> None:
        self.hosts = [Host("", socket.gethostname(), node)]

    def run(self, tasks: Mapping[Host, NodeTask[T]], timeout: float | None = None) -> dict[Host, T | Exception]:
        """Returns each task's result, or the exception that it raised. `timeout` has no effect here."""
        results: dict[Host, T | Exception] = {}
        for host, task in tasks.items():
            try:
                results[host] = task.function()
            except Exception as error:
                results[host] = error
        return results

    @contextmanager
    def serving_inputs(
        self, datasets: Mapping[str, Dataset], recipes: Sequence[Recipe]
    ) -> Iterator[Callable[[], Inputs]]:
        """Yields a function that a task calls to get the corpora and model files that these recipes read."""
        yield partial(Inputs, datasets)


class ClusterNodes:
    """Runs tasks on the nodes of the joined cluster, all at once and each in a fresh process."""

    def __init__(self) -> None:
        free = private.free_resources_by_node()
        self.hosts = []
        for node in sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeName"]):
            node_id = node["NodeID"]
            total = node["Resources"]
            busy = any(free.get(node_id, total).get(name, 0) < total.get(name, 0) for name in ("GPU", "TPU"))
            name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, node {node_id[:8]})"
            self.hosts.append(Host(node_id, name, nodes.node_of(total), busy))

    def run(
        self, tasks: Mapping[Host, NodeTask[T]], timeout: float | None = TIMEOUT_SECONDS
    ) -> dict[Host, T | Exception]:
        """Returns each task's result or exception. One that takes over `timeout` seconds gives a TimeoutError."""
        remote: Any = ray.remote(max_calls=1, max_retries=0, num_cpus=0)(_run_task)
        started = time.monotonic()
        running = {
            host: remote.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(host.id, soft=False),
                num_gpus=task.accelerators if task.device == "cuda" else 0,
                resources={"TPU": task.accelerators} if task.device == "tpu" else {},
            ).remote(task)
            for host, task in tasks.items()
        }
        results: dict[Host, T | Exception] = {}
        for host, reference in running.items():
            try:
                remaining = max(0.1, started + timeout - time.monotonic()) if timeout else timeout
                results[host] = ray.get(reference, timeout=remaining)
            except GetTimeoutError:
                ray.cancel(reference, force=True)
                results[host] = TimeoutError(f"no answer in {timeout:.0f} s")
            except RayError as error:
                cause = error.cause if isinstance(error, RayTaskError) else error
                results[host] = cause if isinstance(cause, Exception) else error
        return results

    @contextmanager
    def serving_inputs(
        self, datasets: Mapping[str, Dataset], recipes: Sequence[Recipe]
    ) -> Iterator[Callable[[], Inputs]]:
        """Serves the files that these recipes read, and yields a function that a task calls to get them."""
        input_files = inputs.input_files(recipes)
        files = inputs.corpus_files(datasets.values()) | inputs.served_paths(input_files.values())
        with tempfile.TemporaryDirectory(prefix="raybench-") as empty:
            file_server = start_file_server(files, Path(empty))
            try:
                yield partial(_fetched_inputs, datasets, input_files, file_server, pickled_own_code(OWN, recipes))
            finally:
                ray.kill(file_server)


NodeRunner = LocalNodes | ClusterNodes


def _run_task(task: NodeTask[T]) -> T:
    if task.device == "tpu":
        backends.take_chips()
    return task.function()


def _fetched_inputs(
    datasets: Mapping[str, Dataset], input_files: Mapping[str, InputFiles], file_server: Any, own_code: bytes
) -> Inputs:
    register_own_code(own_code)
    return FetchedInputs(datasets, input_files, FileClient(file_server))
