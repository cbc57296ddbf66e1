"""Runs an experiment, or resumes it."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from raybench.engine import machine as machines
from raybench.engine.checkpoint_cache import CheckpointCache
from raybench.engine.cost import disk_needed
from raybench.engine.driving import Site, drive
from raybench.engine.dry_run import reaching
from raybench.engine.plan import Plan, make_plan, prepare
from raybench.engine.progress import Progress
from raybench.engine.resuming import as_begun, check_resumable
from raybench.engine.start import start_row
from raybench.errors import BadSpec, RaybenchError, TimeUp, is_disk_full
from raybench.executors.layout import Machine, SlotLayout
from raybench.executors.ray import cluster, nodes
from raybench.executors.ray.logs import logging_aside
from raybench.redaction import without_secrets
from raybench.results.csv_files import write_tables
from raybench.results.folder import ResultsFolder, write_atomically
from raybench.results.index import FolderIndex, Journal
from raybench.spec import loading
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.resources import as_time
from raybench.storage.stores import Directory, open_store
from raybench.storage.sync import StorageSync
from raybench.tracking import writer

log = logging.getLogger(__name__)


def run(
    spec: loading.SpecSource,
    out: str | Path | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    on_plan: Callable[[Plan], None] = lambda plan: None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> FolderIndex:
    started = time.monotonic()
    with ExitStack() as stack:
        with loading.opened(spec, overrides) as experiment:
            folder, resources = folder_for(experiment, out), experiment.resources
            deadline = started + (resources.time_limit or math.inf)
            stack.enter_context(_minding_the_disk(folder))
            folder.check_usable()
            experiment = as_begun(experiment, folder)
            uri = writer.choose_uri(experiment.tracking.uri, folder)
            if address := cluster.find_cluster():  # its machines cost money, so it is asked before any corpus is read
                log_to = stack.enter_context(logging_aside(uri, resources.storage))
                stack.enter_context(cluster.joined(address))
                machine = machines.once_known(resources, lambda: nodes.whole_cluster(address), deadline)
                machines.smallest_layout(resources, machine)
            prepared = prepare(experiment)
            if not address:
                machines.smallest_layout(resources, machine := machines.this_machine(resources))
            plan = make_plan(prepared)
            layout = fit(plan, machine, folder)
            if not address:  # Ray Train takes seconds to import, which no bad spec should wait for
                log_to = stack.enter_context(logging_aside(uri, resources.storage))
            stack.enter_context(folder.claimed())
            log_to(folder.logs / "ray.log")
            with reaching(resources.storage):
                copy = _restored(folder, resources.storage) if resources.storage else None
                if copy and as_begun(experiment, folder) != experiment:  # the folder has only now come from storage
                    plan = make_plan(prepare(as_begun(experiment, folder)))
                journal = begin(plan, layout, folder)
                if copy:
                    copy.update()

        on_plan(plan)
        if copy:
            stack.enter_context(copy.kept_level())
        stack.enter_context(writer.following(folder, uri))
        stack.push(lambda error, *_: _write_views(journal, error))
        site = Site(layout, machine, copy, _slots_on(address, plan, layout) if address else None)
        if not drive(plan, journal, site, deadline, on_progress):
            raise TimeUp(f"the time limit of {as_time(resources.time_limit or 0)} is reached, and all is saved.")
    return journal


def folder_for(spec: ExperimentSpec, out: str | Path | None) -> ResultsFolder:
    return ResultsFolder(out or Path("results") / spec.name)


def fit(plan: Plan, machine: Machine, folder: ResultsFolder) -> SlotLayout:
    layout = replace(machines.smallest_layout(plan.spec.resources, machine), slots=_slots(plan, machine))
    checkpoints, models = disk_needed(plan, layout.slots)
    held = sum(path.stat().st_size for path in folder.checkpoints.glob("*.safetensors"))
    machines.check_disk(
        folder.root, sum(plan.model_bytes.values()) if plan.spec.resources.storage else checkpoints + models - held
    )
    return layout


def _slots(plan: Plan, machine: Machine) -> int:
    useful = sum(planned.problem.budget / planned.problem.full for planned in plan.searches if planned.strategy)
    return machines.slots_for(plan.spec.resources, machine, max(plan.model_bytes.values()), useful)


def _slots_on(address: str, plan: Plan, layout: SlotLayout) -> Callable[[], int]:
    """Nodes may join a cluster at any time. The kind of slot stays what it was at the start."""
    resources = plan.spec.resources.model_copy(update={"device": layout.device, "threads": layout.threads})
    settled = replace(plan, spec=plan.spec.model_copy(update={"resources": resources}))

    def wanted() -> int:
        with suppress(BadSpec):  # it has lost the nodes that it had, and they may come back
            return _slots(settled, nodes.whole_cluster(address))
        return layout.slots

    return wanted


def _restored(folder: ResultsFolder, storage: str) -> StorageSync:
    copy = StorageSync(folder, open_store(storage), without_secrets(storage))
    copy.restore()
    return copy


@contextmanager
def _minding_the_disk(folder: ResultsFolder) -> Iterator[None]:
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


def begin(plan: Plan, layout: SlotLayout, folder: ResultsFolder) -> Journal:
    """Opens a claimed folder's journal, and records that the plan starts or resumes there."""
    journal = Journal(folder)
    check_resumable(plan, journal)
    CheckpointCache(Directory(folder.checkpoints), plan.spec.resources.disk).trim()  # first, since the disk may be full
    write_atomically(folder.spec, loading.to_yaml(plan.spec))
    journal.add(start_row(plan, layout))
    return journal


def _write_views(results: FolderIndex, error: type[BaseException] | None) -> None:
    """After Ctrl-C nobody should have to wait for a report, nor after a failure for its figures."""
    from raybench.report.evidence import Evidence  # imported late, so that a bad spec is refused sooner
    from raybench.report.writing import write_report

    with suppress(*([OSError, RaybenchError] if error else [])):  # the first error is the one to tell of
        write_tables(results)
        if error is not KeyboardInterrupt:
            write_report(Evidence(results), results.folder.report, figures=error in (None, TimeUp))
