"""The Ray executor, for several slots, several workers in a slot, clusters and Tune's callbacks."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from raybench.executors.base import JobSource, RunContext
from raybench.executors.layout import Machine
from raybench.executors.ray import cluster, discovery, logs, nodes
from raybench.executors.ray.pool import WorkerPool
from raybench.executors.ray.slots import RayOwner
from raybench.executors.ray.tuner import run_tuner


class RayExecutor:
    """A cluster is joined at once, since the plan must fit its nodes. A local Ray starts only when there is a job."""

    def __init__(self, address: str | None, callbacks: Sequence[Any], secret_uris: Sequence[str | None]) -> None:
        self._address = address
        self._callbacks = callbacks
        self._secret_uris = secret_uris
        self._owner: RayOwner = "raybench"
        if address:
            self._owner = "caller" if discovery.is_connected() else "cluster"
        self._log: logs.RayLog

    @contextmanager
    def connected(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._log = stack.enter_context(logs.captured(*self._secret_uris))
            if self._address:
                stack.enter_context(cluster.joined(self._address))
            yield

    def whole_cluster(self) -> Machine:
        assert self._address is not None
        return nodes.whole_cluster(self._address)

    def run_jobs(
        self,
        source: JobSource,
        context: RunContext,
        *,
        machine: Machine,
        wanted_slots: Callable[[], int],
        log_file: Path,
        tune_folder: Path,
    ) -> None:
        """Runs the source's jobs until there are none or the deadline has passed.

        The files that Tune's callbacks write are kept below `tune_folder`.
        """
        self._log.write_to(log_file)
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raybench-ray-")))
            if self._owner == "raybench":
                node = context.layout.totals
                if node.tpus:  # Ray gives a worker its own chips only if it knows of all that the host has
                    node = node._replace(tpus=machine.tpus)
                stack.enter_context(cluster.started(node))
            pool = WorkerPool(source, context, self._log.startup, wanted_slots)
            stack.enter_context(pool.running(self._owner, scratch))
            folders = _new_folders(tune_folder if self._callbacks else scratch / "tune")
            while not pool.finished:
                if pool.for_tune:
                    run_tuner(pool, self._callbacks, next(folders))
                else:
                    pool.process_updates(timeout=0.5)


def _new_folders(parent: Path) -> Iterator[Path]:
    candidates = (parent / f"run-{number}" for number in itertools.count(1))
    return (folder for folder in candidates if not folder.exists())
