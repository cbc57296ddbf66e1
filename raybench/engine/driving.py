"""Puts the coordinator's jobs through Ray."""

import logging
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from raybench.engine.plan import Plan
from raybench.engine.progress import Progress, ProgressTracker
from raybench.engine.scheduler import JobScheduler
from raybench.executors.layout import Machine, SlotLayout
from raybench.executors.ray import cluster
from raybench.results.csv_files import write_tables
from raybench.results.index import Journal
from raybench.storage.sync import StorageSync

TABLES_EVERY_SECONDS = 30

log = logging.getLogger(__name__)


class Site(NamedTuple):
    """Where a run takes place."""

    layout: SlotLayout
    machine: Machine
    copy: StorageSync | None
    wanted: Callable[[], int] | None  # on a cluster: the number of slots to ask for now


def drive(plan: Plan, journal: Journal, site: Site, deadline: float, on_progress: Callable[[Progress], None]) -> bool:
    """Returns whether the experiment is finished. If not, the monotonic clock has reached the deadline."""
    meter, written_at = ProgressTracker(plan, on_progress), time.monotonic()
    layout, copy = site.layout, site.copy

    def on_change(scheduler: JobScheduler) -> None:
        nonlocal written_at
        meter(scheduler)
        if copy and copy.rival:
            raise copy.rival
        if time.monotonic() - written_at > TABLES_EVERY_SECONDS:
            write_tables(journal)
            written_at = time.monotonic()

    scheduler = JobScheduler(plan, journal, on_change, copy.store.below("checkpoints") if copy else None)
    if first := scheduler.next_job():  # a finished experiment needs no Ray
        from raybench.executors.ray.pool import Needs, Pool
        from raybench.executors.ray.tuner import tune_until_done

        log.info(
            "Training on %s. Results go to %s%s.", layout, journal.folder.root, f" and {copy.label}" if copy else ""
        )
        datasets = {dataset.fingerprint: dataset for dataset in plan.datasets.values()}
        recipes = [planned.recipe for planned in plan.searches]
        rows = [optimizer.row for optimizer in plan.optimizers]
        needs = Needs(
            plan.spec.resources, datasets, recipes, rows, scheduler.checkpoint_cache.store, copy.store if copy else None
        )
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raybench-ray-")))
            if site.wanted is None:
                # Ray gives a worker its own chips only if it knows of all that the host has.
                stack.enter_context(
                    cluster.started(layout.totals._replace(tpus=layout.totals.tpus and site.machine.tpus))
                )
            stack.enter_context((pool := Pool(layout, needs, scratch, site.wanted)).running())
            tune_until_done(scheduler, first, pool, scratch, lambda: time.monotonic() > deadline)
    if finished := scheduler.finished:
        scheduler.close()
    return finished
