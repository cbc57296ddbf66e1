"""Chooses between the local executor and the Ray one, as `resources.executor` says."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raybench.engine import machine as machines
from raybench.engine.crowding import CrowdingWatch
from raybench.engine.plan import Plan
from raybench.errors import BadSpec
from raybench.executors.base import JobSource, RunContext
from raybench.executors.layout import Machine, SlotLayout
from raybench.executors.ray.discovery import find_cluster
from raybench.patching import fewer_collections
from raybench.results.folder import ResultsFolder
from raybench.spec.resources import Resources

if TYPE_CHECKING:
    from raybench.executors.ray.executor import RayExecutor

log = logging.getLogger(__name__)


def cluster_for(resources: Resources) -> str | None:
    """Returns the address of the cluster that a run would join, if any."""
    return None if resources.executor == "local" else find_cluster()


class Executor(ExitStack):
    """`auto` is local when one process is enough, there is no cluster, and no callback needs Ray Tune.

    It is a context manager, whose end leaves any cluster that it has joined.
    """

    def __init__(self, resources: Resources, callbacks: Sequence[Any], tracking_uri: str) -> None:
        super().__init__()
        if callbacks and resources.executor == "local":
            raise BadSpec("resources.executor", "callbacks are Ray Tune's, and local runs no Ray. Use auto or ray.")
        self._resources = resources
        self._callbacks = callbacks
        self._secret_uris = (tracking_uri, resources.storage)
        self._on_cluster: RayExecutor | None = None

    def join_cluster(self, deadline: float) -> Machine | None:
        """Joins the cluster if there is one, checks that the spec's resources fit it, and returns its nodes."""
        address = cluster_for(self._resources)
        if address is None:
            return None
        self._on_cluster = self._ray_executor(address)
        cluster = machines.wait_until_known(self._resources, self._on_cluster.whole_cluster, deadline)
        machines.smallest_layout(self._resources, cluster)
        return cluster

    @property
    def is_on_cluster(self) -> bool:
        return self._on_cluster is not None

    def run_jobs(
        self, source: JobSource, context: RunContext, plan: Plan, machine: Machine, folder: ResultsFolder
    ) -> None:
        """Runs the source's jobs. Where trials turn out to lack memory on a card that they share, it halves them."""
        watch = CrowdingWatch(source)
        while context.layout.shares_cards_by_choice(context.resources):
            watch.start_again()
            self._run_on_layout(watch, replace(context, must_pause=watch.is_crowded), plan, machine, folder)
            if not watch.is_crowded():
                return
            layout = context.layout
            fewer = layout.slots_per_gpu // 2
            context = replace(context, layout=replace(layout, slots=layout.totals.gpus * fewer, slots_per_gpu=fewer))
            log.warning("A trial seems to lack memory on a shared card, so the run goes on with %s.", context.layout)
        self._run_on_layout(source, context, plan, machine, folder)

    def _run_on_layout(
        self, source: JobSource, context: RunContext, plan: Plan, machine: Machine, folder: ResultsFolder
    ) -> None:
        layout = context.layout
        needs_ray = self._on_cluster or self._callbacks or layout.slots * layout.processes > 1
        if self._resources.executor != "ray" and not needs_ray:
            from raybench.executors import local

            local.run_jobs(source, context)
            return
        executor = self._on_cluster or self._ray_executor(None)
        executor.run_jobs(
            source,
            context,
            machine=machine,
            wanted_slots=lambda: self._wanted_slots(plan, layout),
            log_file=folder.logs / "ray.log",
            tune_folder=folder.tune,
        )

    def _ray_executor(self, address: str | None) -> "RayExecutor":
        with fewer_collections():
            from raybench.executors.ray.executor import RayExecutor  # Ray takes seconds to import

            executor = RayExecutor(address, self._callbacks, self._secret_uris)
            self.enter_context(executor.connected())
        return executor

    def _wanted_slots(self, plan: Plan, layout: SlotLayout) -> int:
        """Nodes may join a cluster at any time. The kind of slot stays what it was at the start."""
        if self._on_cluster and plan.spec.resources.slots == "auto":
            kind = {"device": layout.device, "threads": layout.threads, "slots_per_gpu": layout.slots_per_gpu}
            settled = machines.with_resources(plan, **kind)
            with suppress(BadSpec):  # it has lost the nodes that it had, and they may come back
                return machines.slots_for_plan(settled, self._on_cluster.whole_cluster())
        return layout.slots
