"""Runs an experiment, or resumes it."""

import logging
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from raybench.errors import BadInput
from raybench.execution import machine as machines
from raybench.execution.coordinator import Coordinator
from raybench.execution.cost import disk_needed
from raybench.execution.plan import Plan, make_plan, prepare
from raybench.execution.progress import Meter, Progress
from raybench.execution.start import start_row
from raybench.records.folder import Folder, write_whole
from raybench.records.results import Journal, Results
from raybench.records.tables import write_tables
from raybench.runtime import cluster
from raybench.runtime.shape import Shape
from raybench.spec import loading
from raybench.spec.changes import conflicts
from raybench.spec.experiment import Experiment
from raybench.tracking import writer

TABLES_EVERY_SECONDS = 30

log = logging.getLogger(__name__)


def run(
    spec: loading.Source,
    out: str | Path | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> Results:
    """Runs a spec: an `Experiment`, a dict, a YAML file or a preset's name.

    `out` is the results folder, `results/<name>` by default. What it already holds is not trained again.
    `overrides` maps dotted keys to values, as `--set` does.
    """
    with ExitStack() as stack:
        with loading.opened(spec, overrides) as experiment:
            folder = folder_for(experiment, out)
            folder.check_usable()
            uri = writer.choose_uri(experiment.tracking.uri, folder)
            address = cluster.find_cluster()
            prepared = prepare(experiment)
            if address is None:
                machine = machines.this_machine(experiment.resources)
                machines.most_slots(experiment.resources, machine)  # refused before any model is loaded
            plan = make_plan(prepared)
            if address is None:
                shape = fit(plan, machine, folder)
            stack.enter_context(folder.claimed())
            stack.enter_context(cluster.logging_to(folder.logs / "ray.log"))
            if address is not None:
                stack.enter_context(cluster.joined(address))
                shape = fit(plan, machines.Machine(f"the cluster at {address}", *cluster.resources()), folder)

        journal = begin(plan, shape, folder)
        stack.enter_context(writer.following(folder, uri))
        stack.push(lambda error, *_: _write_views(journal, error))
        _carry_out(plan, journal, shape, on_progress, start_ray=address is None)
    return journal


def folder_for(spec: Experiment, out: str | Path | None) -> Folder:
    return Folder(out or Path("results") / spec.name)


def fit(plan: Plan, machine: machines.Machine, folder: Folder) -> Shape:
    resources = plan.spec.resources
    useful = sum(planned.problem.budget / planned.problem.full for planned in plan.searches if planned.strategy)
    slots = machines.slots_for(resources, machine, max(plan.model_bytes.values()), useful)
    held = sum(path.stat().st_size for path in folder.checkpoints.glob("*.safetensors"))
    machines.check_disk(folder.root, sum(disk_needed(plan, slots)) - held)
    device = machines.device_for(resources, machine)
    return Shape(device, slots, resources.workers, resources.threads or 1, resources.micro_batch_tokens)


def begin(plan: Plan, shape: Shape, folder: Folder) -> Journal:
    """Opens a claimed folder's journal, and records that the plan starts or resumes there."""
    journal = Journal(folder)
    check_resumable(plan, journal)
    write_whole(folder.spec, loading.to_yaml(plan.spec))
    journal.add(start_row(plan, shape))
    return journal


def check_resumable(plan: Plan, results: Results) -> None:
    """Old results are never mixed with those of another spec, or of other data."""
    if not results.has_findings:
        return
    stored = {name: value for start in results.starts for name, value in start.fingerprints.items()}
    changed = [name for name, value in plan.fingerprints.items() if value and stored.get(name, value) != value]
    differences = list(conflicts(loading.load(results.start.spec), plan.spec))
    if differences or changed:
        cause = "; ".join(differences[:4]) or f"its {changed[0]} changed"
        raise BadInput(
            f"{results.folder.root} holds another experiment: {cause}. "
            "Only additions can extend one. Give --out a new folder."
        )


def _write_views(results: Results, error: type[BaseException] | None) -> None:
    """After Ctrl-C or a failure, nobody should have to wait for figures."""
    from raybench.report.evidence import Evidence  # imported late, so that a bad spec is refused sooner
    from raybench.report.writing import write_report

    write_tables(results)
    write_report(Evidence(results), results.folder.report, figures=error is None)


def _carry_out(
    plan: Plan, journal: Journal, shape: Shape, on_progress: Callable[[Progress], None], *, start_ray: bool
) -> None:
    meter, written_at = Meter(plan, on_progress), time.monotonic()

    def on_change(coordinator: Coordinator) -> None:
        nonlocal written_at
        meter(coordinator)
        if time.monotonic() - written_at > TABLES_EVERY_SECONDS:
            write_tables(journal)
            written_at = time.monotonic()

    coordinator = Coordinator(plan, journal, on_change)
    if first := coordinator.next_job():  # a finished experiment needs no Ray
        from raybench.runtime.pool import warm_pool
        from raybench.runtime.tuner import tune_until_done

        log.info("Training on %s. Results go to %s.", shape, journal.folder.root)
        datasets = {dataset.fingerprint: dataset for dataset in plan.datasets.values()}
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".ray-", dir=journal.folder.logs)))
            if start_ray:
                stack.enter_context(cluster.started(shape))
            broker = stack.enter_context(warm_pool(shape, datasets, journal.folder.journal, scratch))
            tune_until_done(coordinator, first, broker, shape.lanes, scratch)
    coordinator.shelf.clear()
