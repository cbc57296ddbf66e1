"""Runs an experiment, or resumes it: checks the spec, opens the results folder, and hands the jobs to an executor."""

import logging
import math
import time
from bdb import BdbQuit
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from raybench.corpora.dataset import by_fingerprint
from raybench.engine import machine as machines
from raybench.engine import sharing
from raybench.engine.executor import Executor
from raybench.engine.opening import folder_for, open_journal, restored_from_storage, storage_errors
from raybench.engine.plan import Plan, make_plan, prepare
from raybench.engine.progress import Progress, ProgressTracker
from raybench.engine.resuming import as_begun, last_start, recorded_in
from raybench.engine.scheduler import JobScheduler
from raybench.errors import RaybenchError, TimeUp, is_disk_full
from raybench.executors.base import RunContext
from raybench.executors.layout import Machine, SlotLayout
from raybench.patching import fewer_collections
from raybench.results.csv_files import write_csv_files
from raybench.results.folder import ResultsFolder
from raybench.results.index import FolderIndex, Journal
from raybench.spec import loading
from raybench.spec.resources import as_time
from raybench.storage.sync import StorageSync
from raybench.tracking import writer

TABLES_EVERY_SECONDS = 30

log = logging.getLogger(__name__)


def run(
    source: loading.SpecSource,
    out: str | Path | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    callbacks: Sequence[Any] = (),
    on_plan: Callable[[Plan], None] = lambda plan: None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> FolderIndex:
    """Returns the finished experiment's results. `callbacks` are Ray Tune's."""
    started = time.monotonic()
    with ExitStack() as stack:
        # A mistake that is found in this block is given its file and line.
        with fewer_collections(), loading.opened(source, overrides) as spec:
            resources = spec.resources
            deadline = started + (resources.time_limit or math.inf)
            folder = folder_for(spec, out)
            stack.enter_context(_full_disk_explained(folder))
            folder.check_usable()
            tracking_uri = writer.choose_uri(spec.tracking.uri, folder)

            executor = stack.enter_context(Executor(resources, callbacks, tracking_uri))
            cluster = executor.join_cluster(deadline)  # its machines cost money, so that comes before any corpus
            recorded = recorded_in(folder)
            spec = as_begun(spec, recorded)
            checked = prepare(spec)
            machine = cluster or machines.checked_local_machine(resources)
            check_memory = partial(machines.check_memory, resources, machine)
            plan = make_plan(checked, last_start=last_start(recorded), check_memory=check_memory)
            layout = machines.fit(plan, machine, folder)

            stack.enter_context(folder.claimed())
            with storage_errors(resources.storage):
                storage = restored_from_storage(folder, resources.storage)
                restored = recorded_in(folder) if storage else recorded
                if last_start(restored) != last_start(recorded):  # the folder has only now come from storage
                    begun = as_begun(spec, restored)
                    plan = make_plan(checked if begun == spec else prepare(begun), last_start=last_start(restored))
                del recorded, restored  # a long journal takes much memory
                journal = open_journal(plan, layout, folder)
                if storage:
                    storage.update()

        on_plan(plan)
        if storage:
            stack.enter_context(storage.syncing())
        stack.enter_context(writer.following(folder, tracking_uri))
        stack.push(lambda error_type, *_: _write_tables_and_report(journal, error_type))
        if not _train(plan, journal, executor, machine, layout, storage, deadline, on_progress):
            time_up = TimeUp(f"the time limit of {as_time(resources.time_limit or 0)} is reached, and all is saved.")
            time_up.folder = folder.root
            raise time_up
    return journal


def _train(
    plan: Plan,
    journal: Journal,
    executor: Executor,
    machine: Machine,
    layout: SlotLayout,
    storage: StorageSync | None,
    deadline: float,
    on_progress: Callable[[Progress], None],
) -> bool:
    """Runs the jobs that the journal lacks, and returns whether the experiment finished before the deadline."""
    progress = ProgressTracker(plan, on_progress)
    tables_written_at = time.monotonic()

    def on_change(scheduler: JobScheduler) -> None:
        nonlocal tables_written_at
        progress.update(scheduler)
        if storage and storage.conflict:
            raise storage.conflict
        if time.monotonic() - tables_written_at > TABLES_EVERY_SECONDS:
            write_csv_files(journal)
            tables_written_at = time.monotonic()

    scheduler = JobScheduler(plan, journal, on_change, storage.store.below("checkpoints") if storage else None)
    if scheduler.prefetch_job():  # a finished experiment needs no worker
        unfinished = [*scheduler.waiting, *(runner.plan for runner in scheduler.active)]
        most = sharing.limit_before_measuring(plan, unfinished, machine, layout, journal.folder)
        if most:
            chosen = sharing.choose(plan, machine, most, on_cluster=executor.is_on_cluster, deadline=deadline)
            log.info("Taking %s.", sharing.describe(chosen))
            layout = sharing.layout_with(chosen.trials, plan, machine)
        also = f" and {storage.label}" if storage else ""
        log.info("Training on %s. Results go to %s%s.", layout, journal.folder.root, also)
        context = RunContext(
            layout=layout,
            resources=plan.spec.resources,
            datasets=by_fingerprint(plan.datasets.values()),
            recipes=[search.recipe for search in plan.searches],
            optimizers=[optimizer.row for optimizer in plan.optimizers],
            checkpoints=scheduler.checkpoints.store,
            storage=storage.store if storage else None,
            deadline=deadline,
        )
        executor.run_jobs(scheduler, context, plan, machine, journal.folder)
    if not scheduler.finished:
        scheduler.pause()
        return False
    scheduler.close()
    return True


@contextmanager
def _full_disk_explained(folder: ResultsFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, RaybenchError) or not is_disk_full(error):
            raise
        where = getattr(error, "filename", None) or folder.root
        raise RaybenchError(
            f"the run stopped: the disk is full at {where}. Make room, or lower resources.disk. "
            "The same command resumes it."
        ) from None


def _write_tables_and_report(results: FolderIndex, error_type: type[BaseException] | None) -> None:
    """After Ctrl-C nobody should have to wait for a report, nor after a failure for its figures."""
    from raybench.report.evidence import Evidence  # imported late, so that training starts sooner
    from raybench.report.writing import write_report

    ignored = (OSError, RaybenchError) if error_type else ()  # the first error is the one to tell of
    with suppress(*ignored):
        write_csv_files(results)
        if error_type not in (KeyboardInterrupt, BdbQuit):
            write_report(Evidence(results), results.folder.report, figures=error_type in (None, TimeUp))
