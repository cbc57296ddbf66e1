"""Runs an experiment, or resumes it."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from raybench.errors import BadSpec, RaybenchError, TimeUp, is_disk_full
from raybench.execution import machine as machines
from raybench.execution.cost import disk_needed
from raybench.execution.driving import Site, drive
from raybench.execution.plan import Plan, make_plan, prepare
from raybench.execution.preflight import reaching
from raybench.execution.progress import Progress
from raybench.execution.resuming import as_begun, check_resumable
from raybench.execution.shelf import Shelf
from raybench.execution.start import start_row
from raybench.records.folder import Folder, write_whole
from raybench.records.results import Journal, Results
from raybench.records.tables import write_tables
from raybench.redaction import without_secrets
from raybench.runtime import cluster, nodes
from raybench.runtime.logs import logging_aside
from raybench.runtime.shape import Machine, Shape
from raybench.spec import loading
from raybench.spec.experiment import Experiment
from raybench.spec.resources import as_time
from raybench.storage.copy import Copy
from raybench.storage.disks import Directory, open_store
from raybench.tracking import writer

log = logging.getLogger(__name__)


def run(
    spec: loading.Source,
    out: str | Path | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    on_plan: Callable[[Plan], None] = lambda plan: None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> Results:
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
                machines.least_shape(resources, machine)
            prepared = prepare(experiment)
            if not address:
                machines.least_shape(resources, machine := machines.this_machine(resources))
            plan = make_plan(prepared)
            shape = fit(plan, machine, folder)
            if not address:  # Ray Train takes seconds to import, which no bad spec should wait for
                log_to = stack.enter_context(logging_aside(uri, resources.storage))
            stack.enter_context(folder.claimed())
            log_to(folder.logs / "ray.log")
            with reaching(resources.storage):
                copy = _restored(folder, resources.storage) if resources.storage else None
                if copy and as_begun(experiment, folder) != experiment:  # the folder has only now come from storage
                    plan = make_plan(prepare(as_begun(experiment, folder)))
                journal = begin(plan, shape, folder)
                if copy:
                    copy.update()

        on_plan(plan)
        if copy:
            stack.enter_context(copy.kept_level())
        stack.enter_context(writer.following(folder, uri))
        stack.push(lambda error, *_: _write_views(journal, error))
        site = Site(shape, machine, copy, _slots_on(address, plan, shape) if address else None)
        if not drive(plan, journal, site, deadline, on_progress):
            raise TimeUp(f"the time limit of {as_time(resources.time_limit or 0)} is reached, and all is saved.")
    return journal


def folder_for(spec: Experiment, out: str | Path | None) -> Folder:
    return Folder(out or Path("results") / spec.name)


def fit(plan: Plan, machine: Machine, folder: Folder) -> Shape:
    shape = replace(machines.least_shape(plan.spec.resources, machine), slots=_slots(plan, machine))
    checkpoints, models = disk_needed(plan, shape.slots)
    held = sum(path.stat().st_size for path in folder.checkpoints.glob("*.safetensors"))
    machines.check_disk(
        folder.root, sum(plan.model_bytes.values()) if plan.spec.resources.storage else checkpoints + models - held
    )
    return shape


def _slots(plan: Plan, machine: Machine) -> int:
    useful = sum(planned.problem.budget / planned.problem.full for planned in plan.searches if planned.strategy)
    return machines.slots_for(plan.spec.resources, machine, max(plan.model_bytes.values()), useful)


def _slots_on(address: str, plan: Plan, shape: Shape) -> Callable[[], int]:
    """Nodes may join a cluster at any time. The kind of slot stays what it was at the start."""
    resources = plan.spec.resources.model_copy(update={"device": shape.device, "threads": shape.threads})
    settled = replace(plan, spec=plan.spec.model_copy(update={"resources": resources}))

    def wanted() -> int:
        with suppress(BadSpec):  # it has lost the nodes that it had, and they may come back
            return _slots(settled, nodes.whole_cluster(address))
        return shape.slots

    return wanted


def _restored(folder: Folder, storage: str) -> Copy:
    copy = Copy(folder, open_store(storage), without_secrets(storage))
    copy.restore()
    return copy


@contextmanager
def _minding_the_disk(folder: Folder) -> Iterator[None]:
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


def begin(plan: Plan, shape: Shape, folder: Folder) -> Journal:
    """Opens a claimed folder's journal, and records that the plan starts or resumes there."""
    journal = Journal(folder)
    check_resumable(plan, journal)
    Shelf(Directory(folder.checkpoints), plan.spec.resources.disk).trim()  # first, since the disk may be full
    write_whole(folder.spec, loading.to_yaml(plan.spec))
    journal.add(start_row(plan, shape))
    return journal


def _write_views(results: Results, error: type[BaseException] | None) -> None:
    """After Ctrl-C nobody should have to wait for a report, nor after a failure for its figures."""
    from raybench.report.evidence import Evidence  # imported late, so that a bad spec is refused sooner
    from raybench.report.writing import write_report

    with suppress(*([OSError, RaybenchError] if error else [])):  # the first error is the one to tell of
        write_tables(results)
        if error is not KeyboardInterrupt:
            write_report(Evidence(results), results.folder.report, figures=error in (None, TimeUp))
