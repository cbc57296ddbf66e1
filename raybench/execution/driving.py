"""Puts the coordinator's jobs through Ray."""

import logging
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from raybench.execution.coordinator import Coordinator
from raybench.execution.plan import Plan
from raybench.execution.progress import Meter, Progress
from raybench.records.results import Journal
from raybench.records.tables import write_tables
from raybench.runtime import cluster
from raybench.runtime.shape import Machine, Shape
from raybench.storage.copy import Copy

TABLES_EVERY_SECONDS = 30

log = logging.getLogger(__name__)


class Site(NamedTuple):
    """Where a run takes place."""

    shape: Shape
    machine: Machine
    copy: Copy | None
    wanted: Callable[[], int] | None  # on a cluster: the number of slots to ask for now


def drive(plan: Plan, journal: Journal, site: Site, deadline: float, on_progress: Callable[[Progress], None]) -> bool:
    """Returns whether the experiment is finished. If not, the monotonic clock has reached the deadline."""
    meter, written_at = Meter(plan, on_progress), time.monotonic()
    shape, copy = site.shape, site.copy

    def on_change(coordinator: Coordinator) -> None:
        nonlocal written_at
        meter(coordinator)
        if copy and copy.rival:
            raise copy.rival
        if time.monotonic() - written_at > TABLES_EVERY_SECONDS:
            write_tables(journal)
            written_at = time.monotonic()

    coordinator = Coordinator(plan, journal, on_change, copy.store.below("checkpoints") if copy else None)
    if first := coordinator.next_job():  # a finished experiment needs no Ray
        from raybench.runtime.pool import Needs, Pool
        from raybench.runtime.tuner import tune_until_done

        log.info(
            "Training on %s. Results go to %s%s.", shape, journal.folder.root, f" and {copy.label}" if copy else ""
        )
        datasets = {dataset.fingerprint: dataset for dataset in plan.datasets.values()}
        recipes = [planned.recipe for planned in plan.searches]
        rows = [contender.row for contender in plan.contenders]
        needs = Needs(
            plan.spec.resources, datasets, recipes, rows, coordinator.shelf.store, copy.store if copy else None
        )
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raybench-ray-")))
            if site.wanted is None:
                # Ray gives a worker its own chips only if it knows of all that the host has.
                stack.enter_context(
                    cluster.started(shape.totals._replace(tpus=shape.totals.tpus and site.machine.tpus))
                )
            stack.enter_context((pool := Pool(shape, needs, scratch, site.wanted)).running())
            tune_until_done(coordinator, first, pool, scratch, lambda: time.monotonic() > deadline)
    if finished := coordinator.finished:
        coordinator.close()
    return finished
