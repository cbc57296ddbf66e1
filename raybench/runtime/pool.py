"""The warm pool: one long-lived Ray Train worker group for each slot.

A `TorchTrainer` takes many seconds to start, so each is started once, and its workers serve job after job.
"""

import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch
from ray.exceptions import RayError
from ray.train.torch import TorchTrainer, get_device
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybench import cache
from raybench.corpora import store
from raybench.corpora.dataset import Dataset
from raybench.optimizers.own import LOCAL_MODULES
from raybench.optimizers.table import OWN
from raybench.runtime.backend import FileRendezvous
from raybench.runtime.broker import Broker, PoolClosed
from raybench.runtime.cluster import environment
from raybench.runtime.shape import Shape
from raybench.training.devices import Place
from raybench.training.jobs import Report
from raybench.training.worker import Worker

RESTARTS = 8  # of one slot, before the run stops
CLOSING_SECONDS = 5

_TRAIN_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # also how long the end of a run waits for its workers
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",  # many workers may import torch at once
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process for each slot; the broker retries a lost job anyway
}


class _LeanTrainer(TorchTrainer):
    """Starts two processes fewer, each of which costs a slot seconds of imports.

    Ray Data isn't used, and the placement group is freed when the driver disconnects in any case.
    """

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [
            callback
            for callback in callbacks
            if type(callback).__name__ not in ("DatasetsCallback", "PlacementGroupCleanerCallback")
        ]


@contextmanager
def warm_pool(shape: Shape, datasets: Mapping[str, Dataset], shared: Path, scratch: Path) -> Iterator[str]:
    """Starts the slots, and yields their broker's name at once. Every worker must be able to see `shared`."""
    name = f"raybench-{uuid.uuid4().hex}"
    references = {fingerprint: ray.put(dataset) for fingerprint, dataset in datasets.items()}
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)  # it reads our cache
    actor = ray.remote(Broker).options(name=name, num_cpus=0, scheduling_strategy=here)
    broker: Any = actor.remote(references, cache.root())

    optimizers = _pack_own_optimizers()

    def keep_slot(slot: int) -> None:
        try:
            _LeanTrainer(
                _serve,
                train_loop_config={
                    "broker": name,
                    "slot": slot,
                    "shape": shape,
                    "shared": shared,
                    "optimizers": optimizers,
                },
                torch_config=FileRendezvous("nccl" if shape.device == "cuda" else "gloo", folder=str(scratch)),
                scaling_config=ray.train.ScalingConfig(
                    num_workers=shape.workers,
                    use_gpu=shape.device == "cuda",
                    resources_per_worker={"CPU": shape.threads},
                ),
                run_config=ray.train.RunConfig(
                    name=f"slot-{slot}",
                    storage_path=str(scratch),
                    failure_config=ray.train.FailureConfig(max_failures=RESTARTS),
                ),
            ).fit()
        except Exception as error:
            if not closing.is_set():  # or the trials would wait for ever
                with suppress(RayError):
                    broker.close.remote(f"slot {slot} can't be kept running: {error}")

    closing = threading.Event()
    threads = [threading.Thread(target=keep_slot, args=(slot,), daemon=True) for slot in range(shape.slots)]
    with environment(_TRAIN_SETTINGS):
        for thread in threads:
            thread.start()
        try:
            yield name
        finally:
            closing.set()
            broker.close.remote("the run has ended")
            deadline = time.monotonic() + CLOSING_SECONDS
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))


def _pack_own_optimizers() -> bytes:
    """Classes from the user's files travel with their code, since other machines don't have those files."""
    modules = [module for name, module in LOCAL_MODULES.items() if sys.modules.get(name) is module]
    for module in modules:
        ray.cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(ray.cloudpickle.dumps(OWN))
    finally:
        for module in modules:
            ray.cloudpickle.unregister_pickle_by_value(module)


def _dataset(broker: Any, fingerprint: str) -> Dataset:
    """Its text is copied into this machine's cache, unless it is already there."""

    def copy(key: str, folder: Path) -> None:
        for name in store.FILES:
            with (folder / name).open("wb") as file:
                while piece := ray.get(broker.cached.remote(f"{store.KIND}/{key}/{name}", file.tell())):
                    file.write(piece)

    dataset: Dataset = ray.get(ray.get(broker.dataset.remote(fingerprint)))
    for one in dataset.stores:
        cache.built_once(store.KIND, one.key, partial(copy, one.key))
    return dataset


def _serve(config: dict[str, Any]) -> None:
    """What every Train worker runs. The first of a slot speaks to the broker for all."""
    broker: Any = ray.get_actor(config["broker"])
    slot, shape = config["slot"], config["shape"]
    if not config["shared"].exists():
        problem = f"{socket.gethostname()} can't see {config['shared']}. Put --out on a disk that all nodes share"
        ray.get(broker.close.remote(problem))
        return
    OWN.update(ray.cloudpickle.loads(config["optimizers"]))
    torch.set_num_threads(shape.threads)
    context = ray.train.get_context()
    place = Place(get_device(), shape.micro_batch_tokens, context.get_world_rank(), context.get_world_size())
    worker = Worker(place, partial(_dataset, broker), slot)

    def send(report: Report) -> None:
        if place.rank == 0:
            ray.get(broker.post.remote(slot, report))

    def take() -> Any:
        try:
            return ray.get(broker.take.remote(slot)) if place.rank == 0 else None
        except PoolClosed:
            return PoolClosed

    try:
        while (job := place.gather(take())[0]) is not PoolClosed:
            if job is not None:
                worker.serve(job, send)
    except PoolClosed:
        return
    except Exception:
        ray.get(broker.blame.remote(slot, traceback.format_exc()))
        raise
