"""Opens a run's results folder and its copy in storage. For a dry run, it only checks that they could be opened."""

import logging
import os
import platform
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from raybench.engine.checkpoint_cache import CheckpointCache
from raybench.engine.growth import growth_of
from raybench.engine.plan import Plan
from raybench.engine.resuming import check_resumable
from raybench.errors import BadInput, BadSpec, is_disk_full
from raybench.executors.layout import SlotLayout
from raybench.metrics.registry import METRICS, maximizes, metric_info
from raybench.redaction import redact, without_secrets
from raybench.results.folder import ResultsFolder, write_atomically
from raybench.results.index import FolderIndex, Journal
from raybench.results.rows import Measure, ModelPlan, Start
from raybench.search.samplers import random_start
from raybench.spec import loading
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.metric import Metric
from raybench.storage.stores import Directory, FileStore, open_store
from raybench.storage.sync import StorageSync
from raybench.training.footprint import BYTES_PER_WEIGHT

_LIBRARIES = ("raybench", "torch", "transformers", "ray", "optuna", "hyperopt", "pytorch-optimizer", "numpy")

log = logging.getLogger(__name__)


def folder_for(spec: ExperimentSpec, out: str | Path | None) -> ResultsFolder:
    return ResultsFolder(out or Path("results") / spec.name)


@contextmanager
def storage_errors(location: str | None) -> Iterator[None]:
    """Turns trouble with `resources.storage` in the block into a refusal of that key."""
    try:
        yield
    except (OSError, ValueError) as error:
        if location is None or is_disk_full(error):
            raise
        problem = f"can't use {location}: {error}. Check its name, and this machine's right to write there."
        raise BadSpec("resources.storage", redact(problem, location)) from None


def restored_from_storage(folder: ResultsFolder, location: str | None) -> StorageSync | None:
    """Returns the sync with `resources.storage`, if that is set, after downloading a copy that is ahead."""
    if location is None:
        return None
    storage = StorageSync(folder, open_store(location), without_secrets(location))
    storage.restore()
    return storage


def open_journal(plan: Plan, layout: SlotLayout, folder: ResultsFolder) -> Journal:
    """Opens a claimed folder's journal, and records that the plan starts or resumes there."""
    journal = Journal(folder)
    check_resumable(plan, journal)
    CheckpointCache(Directory(folder.checkpoints), plan.spec.resources.disk).trim()  # first, since the disk may be full
    write_atomically(folder.spec, loading.to_yaml(plan.spec))
    start = start_row(plan, layout)
    growth = growth_of(journal, start)
    if growth:
        log.info("The study goes on with changes: %s. So %s.", growth.what_changed, growth.which_searches)
        growth.warn_if_narrower()
    journal.add(start)
    return journal


def start_row(plan: Plan, layout: SlotLayout) -> Start:
    """Returns all that a report needs to know of the plan."""
    spec = plan.spec
    searches = [search for search in plan.searches if search.strategy]
    sweeps = {each.entry.name: each.sweep.lr.model_dump() for each in plan.optimizers if each.sweep}
    return Start(
        time=time.time(),
        name=spec.name,
        spec=loading.to_document(spec),
        cells=[search.cell for search in plan.searches],
        objective=spec.search.objective,
        measures={metric.name: _measure(metric) for metric in spec.metrics or []},
        spaces=_spaces(plan),
        sweeps=sweeps,
        grids={search.cell.dataset: search.problem.grid for search in searches},
        random_start=max(random_start(search.problem) for search in searches),
        fingerprints=plan.fingerprints,
        versions={"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        device=layout.device,
        precision=spec.resources.precision,
        slots=layout.slots,
        workers=layout.workers,
        threads=layout.threads,
        data=plan.data,
        optimizer_states=plan.optimizer_states,
        priors=plan.priors,
        margin=searches[0].problem.margin,
        models={name: _model_plan(own) for name, own in plan.of_models.items()},
    )


def _model_plan(plan: Plan) -> ModelPlan:
    trained_bytes = {search.cell.dataset: search.trained_bytes for search in plan.searches if search.strategy}
    sizes = {
        dataset: (total_bytes // BYTES_PER_WEIGHT, trained_bytes[dataset] // BYTES_PER_WEIGHT)
        for dataset, total_bytes in plan.model_bytes.items()
    }
    return ModelPlan(spaces=_spaces(plan), priors=plan.priors, sizes=sizes)


def _spaces(plan: Plan) -> dict[str, dict[str, Any]]:
    return {
        optimizer.entry.name: {key: values.model_dump() for key, values in optimizer.whole_space.items()}
        for optimizer in plan.optimizers
    }


def _measure(metric: Metric) -> Measure:
    info = metric_info(metric)
    return Measure(maximize=maximizes(metric), scale=info.scale if info in METRICS.values() else None)


def check_folder(folder: ResultsFolder) -> None:
    """Refuses a results folder that a run could not claim, and leaves it as it is."""
    folder.check_usable()
    if folder.journal.exists() and folder.logs.exists():
        with folder.claimed():  # it creates nothing new here
            return
    try:
        _try_writing_in(folder.root)
    except OSError as error:
        raise BadInput(f"can't write to {folder.root}: {error.strerror}. Give another --out.") from None


def results_to_resume(folder: ResultsFolder, location: str | None) -> FolderIndex:
    """Reads the journal that a run would go on from: the folder's, or its copy's if that is ahead. It may be empty."""
    results = FolderIndex(folder)
    newer = None
    if location:
        with storage_errors(location):
            store = open_store(location)
            newer = StorageSync(folder, store, without_secrets(location)).newer_journal()
            _try_storing(store, folder.root.name)
    if newer is not None:
        with tempfile.TemporaryDirectory(prefix="raybench-") as scratch:
            results = FolderIndex(ResultsFolder(scratch))
            results.folder.journal.write_bytes(newer)
            results.refresh()
        results.folder = folder
    elif folder.journal.exists():
        results.refresh()
    return results


def _try_storing(store: FileStore, name: str) -> None:
    if isinstance(store, Directory):
        _try_writing_in(store.root / name)
        return
    probe = f"{name}.{uuid.uuid4().hex}.probe"  # only a write shows that a bucket exists, and takes files
    with store.writing(probe) as path:
        path.touch()
    store.delete(probe)


def _try_writing_in(folder: Path) -> None:
    """Raises the `OSError` that creating the folder, or a file in it, would."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    tempfile.TemporaryFile(dir=existing).close()
