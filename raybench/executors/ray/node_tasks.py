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
from raybench.executors.ray.file_transfer import FileClient, pickled_own_optimizers, start_file_server
from raybench.optimizers.registry import OWN
from raybench.spec.recipe import Recipe
from raybench.spec.resources import Device
from raybench.storage import inputs
from raybench.storage.inputs import FetchedInputs, InputFiles, Inputs

PATIENCE_SECONDS = 600

T = TypeVar("T")


class Host(NamedTuple):
    id: str
    name: str
    node: Node
    busy: bool = False  # something holds one of its accelerators


class NodeTask(NamedTuple, Generic[T]):
    work: Callable[[], T]
    device: Device = "cpu"
    held: int = 0  # the accelerators that it holds meanwhile


class LocalNodes:
    def __init__(self, node: Node) -> None:
        self.all = [Host("", socket.gethostname(), node)]

    def visit(self, errands: Mapping[Host, NodeTask[T]], patience: float | None = None) -> dict[Host, T | Exception]:
        """What each errand gives, or its error."""
        answers: dict[Host, T | Exception] = {}
        for host, errand in errands.items():
            try:
                answers[host] = errand.work()
            except Exception as error:
                answers[host] = error
        return answers

    @contextmanager
    def shipping(self, datasets: Mapping[str, Dataset], recipes: Sequence[Recipe]) -> Iterator[Callable[[], Inputs]]:
        """Yields a function by which an errand gets what these recipes read."""
        yield partial(Inputs, datasets)


class ClusterNodes:
    """The same, with each errand in a fresh process, and all at once."""

    def __init__(self) -> None:
        free = private.free_resources_by_node()
        self.all = []
        for node in sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeName"]):
            key, has = node["NodeID"], node["Resources"]
            busy = any(free.get(key, has).get(name, 0) < has.get(name, 0) for name in ("GPU", "TPU"))
            name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, node {key[:8]})"
            self.all.append(Host(key, name, nodes.node_of(has), busy))

    def visit(
        self, errands: Mapping[Host, NodeTask[T]], patience: float | None = PATIENCE_SECONDS
    ) -> dict[Host, T | Exception]:
        task: Any = ray.remote(max_calls=1, max_retries=0, num_cpus=0)(_carry_out)
        started = time.monotonic()
        running = {
            host: task.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(host.id, soft=False),
                num_gpus=errand.held if errand.device == "cuda" else 0,
                resources={"TPU": errand.held} if errand.device == "tpu" else {},
            ).remote(errand)
            for host, errand in errands.items()
        }
        answers: dict[Host, T | Exception] = {}
        for host, reference in running.items():
            try:
                answers[host] = ray.get(reference, timeout=patience and max(0.1, started + patience - time.monotonic()))
            except GetTimeoutError:
                ray.cancel(reference, force=True)
                answers[host] = TimeoutError(f"no answer in {patience:.0f} s")
            except RayError as error:
                cause = error.cause if isinstance(error, RayTaskError) else error
                answers[host] = cause if isinstance(cause, Exception) else error
        return answers

    @contextmanager
    def shipping(self, datasets: Mapping[str, Dataset], recipes: Sequence[Recipe]) -> Iterator[Callable[[], Inputs]]:
        parcels = inputs.input_files(recipes)
        files = inputs.corpus_files(datasets.values()) | inputs.served_paths(parcels.values())
        with tempfile.TemporaryDirectory(prefix="raybench-") as empty:
            porter = start_file_server(files, Path(empty))
            try:
                yield partial(_fetched, datasets, parcels, porter, pickled_own_optimizers(OWN))
            finally:
                ray.kill(porter)


NodeRunner = LocalNodes | ClusterNodes


def _carry_out(errand: NodeTask[T]) -> T:
    if errand.device == "tpu":
        backends.take_chips()
    return errand.work()


def _fetched(
    datasets: Mapping[str, Dataset], parcels: Mapping[str, InputFiles], porter: Any, optimizers: bytes
) -> Inputs:
    OWN.update(ray.cloudpickle.loads(optimizers))
    return FetchedInputs(datasets, parcels, FileClient(porter))
