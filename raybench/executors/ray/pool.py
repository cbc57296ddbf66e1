"""The warm pool: as many slots as are wanted and can be had, from one moment to the next."""

import logging
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybench.corpora.dataset import Dataset
from raybench.executors.layout import Machine, SlotLayout
from raybench.executors.ray import nodes, slots
from raybench.executors.ray.broker import Broker
from raybench.executors.ray.cluster import POOL_THREAD
from raybench.executors.ray.file_transfer import start_file_server
from raybench.executors.ray.startup import StartupMonitor
from raybench.executors.ray.train_worker import WorkerConfig
from raybench.optimizers.own import LOCAL_MODULES
from raybench.optimizers.registry import OWN
from raybench.patching import environment
from raybench.spec.recipe import Recipe
from raybench.spec.resources import Resources
from raybench.storage import inputs
from raybench.storage.stores import Directory, FileStore

CLOSING_SECONDS = 3
LOOK_EVERY_SECONDS = 1
REMIND_EVERY_SECONDS = 120  # of slots that are still not ready

log = logging.getLogger(__name__)


class Needs(NamedTuple):
    """What the jobs will read and write."""

    resources: Resources
    datasets: Mapping[str, Dataset]  # by fingerprint
    recipes: Sequence[Recipe]  # between them, they name every file
    optimizers: Sequence[str]  # their rows of the table
    checkpoints: FileStore
    copy: FileStore | None


class Pool:
    def __init__(self, layout: SlotLayout, needs: Needs, scratch: Path, wanted: Callable[[], int] | None) -> None:
        """On a cluster, `wanted` gives the number of slots to ask for now. It is None on a Ray of our own."""
        self.layout, self._scratch, self._wanted = layout, scratch, wanted
        self.name = f"raybench-{uuid.uuid4().hex}"
        self.lanes = 1  # jobs out at once: one more than the slots that fit, so that one that finishes finds another
        self._threads: list[threading.Thread] = []
        self._watcher = threading.Thread(target=self._watch, name=POOL_THREAD, daemon=True)
        self._closing = threading.Event()
        self._said, self._said_at = (0, False), time.monotonic()
        self.startup = StartupMonitor()

        home = ray.get_runtime_context().get_node_id()
        parcels, porter = {}, None
        if wanted:
            parcels = inputs.input_files(needs.recipes)
            files = inputs.corpus_files(needs.datasets.values()) | inputs.served_paths(parcels.values())
            checkpoints = needs.checkpoints.root if isinstance(needs.checkpoints, Directory) else scratch
            porter = start_file_server(files, checkpoints)
        briefing = WorkerConfig(
            layout,
            needs.resources,
            needs.datasets,
            own_optimizers(needs.optimizers),
            needs.checkpoints,
            needs.copy,
            home,
            parcels,
            porter,
        )
        self._porter: Any = porter
        here = NodeAffinitySchedulingStrategy(home, soft=False)
        actor = ray.remote(Broker).options(name=self.name, num_cpus=0, scheduling_strategy=here)
        # In a list, Ray passes on the reference and not the object, and the broker needs none of its imports.
        self.broker: Any = actor.remote([ray.put(briefing)], needs.resources.hang_after)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Starts the slots, and waits for none.

        So Tune's actors, which start sooner, are up before a worker is. Otherwise jobs that are shorter than an actor's
        start would go to the first one that is up, and Tune would cancel and start the others again and again.
        """
        with environment(slots.SETTINGS), self.startup.listening():
            try:
                self._grow()
                self._watcher.start()
                yield
                self._closing.set()
                self._watcher.join()
            finally:
                self._close()

    def _grow(self) -> int:
        """Gives the number of slots that fit on the nodes that are there."""
        wanted = self._wanted() if self._wanted else self.layout.slots
        while len(self._threads) < wanted:
            slot = len(self._threads)
            self._threads.append(threading.Thread(target=self._keep, args=(slot,), name=POOL_THREAD, daemon=True))
            self._threads[-1].start()
        fitting = min(len(self._threads), self.layout.room(nodes.present())) if self._wanted else wanted
        self.lanes = max(self.lanes, fitting + 1)
        return fitting

    def _keep(self, slot: int) -> None:
        while not self._closing.is_set():
            try:
                slots.keep_slot(slot, self.layout, self.name, self._scratch, may_grow=self._wanted is not None)
                return
            except Exception as error:  # the controller itself has failed. The broker stops the run if that goes on
                if self._closing.is_set():
                    return
                try:
                    ray.get(self.broker.lose.remote(slot, str(error)))
                except RayError:
                    return

    def _watch(self) -> None:
        with suppress(RayError):  # the Tuner hears of that too
            while not self._closing.wait(LOOK_EVERY_SECONDS):
                ready = ray.get(self.broker.inspect.remote())
                self.startup.note_ready(ready, len(self._threads))
                if self._wanted and not self._closing.is_set():
                    self._tell(ready, self._grow())

    def _tell(self, ready: int, fitting: int) -> None:
        wanted, long_ago = len(self._threads), time.monotonic() - self._said_at > REMIND_EVERY_SECONDS
        if (state := (ready, fitting < wanted)) == self._said and not (ready < wanted and long_ago):
            return
        count = f"{ready} of {wanted} slots {'is' if ready == 1 else 'are'} ready"
        if ready < wanted and (fitting < wanted or state == self._said):
            now, free = Machine("the cluster now", nodes.present()), ray.available_resources()
            unused = ", ".join(f"{free.get(name, 0):g} {name}" for name in self.layout.request)
            each = replace(self.layout, slots=1).needs
            log.info("Waiting for machines: %s. Each needs %s, and %s (free: %s).", count, each, now, unused)
        elif ready != self._said[0]:
            log.info("%s.", count)
        self._said, self._said_at = state, time.monotonic()

    def _close(self) -> None:
        self._closing.set()
        self.broker.close.remote("the run has ended")
        deadline = time.monotonic() + CLOSING_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        for actor in filter(None, (self.broker, self._porter)):  # the caller's own Ray may live on
            ray.kill(actor)


def own_optimizers(rows: Iterable[str]) -> bytes:
    """Classes from the user's files travel with their code, since other machines don't have those files."""
    modules = [module for name, module in LOCAL_MODULES.items() if sys.modules.get(name) is module]
    for module in modules:
        ray.cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(ray.cloudpickle.dumps({row: OWN[row] for row in rows if row in OWN}))
    finally:
        for module in modules:
            ray.cloudpickle.unregister_pickle_by_value(module)
