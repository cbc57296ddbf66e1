"""Keeps each dataset's best model, with a spec that trains it again."""

import json
import logging
import os
import shutil
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from raybench.engine.plan import Plan, SearchPlan
from raybench.errors import RaybenchError, is_disk_full
from raybench.results.folder import write_atomically
from raybench.results.index import FolderIndex
from raybench.results.rows import SearchRecord
from raybench.spec.experiment import ExperimentSpec, TrackingConfig
from raybench.spec.loading import to_yaml
from raybench.spec.recipe import Recipe
from raybench.spec.report import ReportConfig
from raybench.spec.space import OPTIMIZER
from raybench.storage.stores import Directory, FileStore
from raybench.storage.sync import ORIGIN
from raybench.training.jobs import model_name

log = logging.getLogger(__name__)


class BestModels:
    """Every final saves its model beside the checkpoints. Once it is in the journal, the model is kept or deleted."""

    def __init__(self, plan: Plan, results: FolderIndex, store: FileStore) -> None:
        self._spec = plan.spec
        self._results = results
        self._folder = results.folder
        self._store = store
        self._searches = {planned.cell: planned for planned in plan.searches}
        self._unreadable: Counter[str] = Counter()  # failed attempts to keep a model, by final
        for data in plan.spec.data:
            self._finish_swap(str(data.name))

    def missing(self) -> Iterator[tuple[SearchPlan, Recipe]]:
        """Yields each dataset's best search and its winner's recipe, unless that model is already kept."""
        for data in self._spec.data:
            best = self._results.best(str(data.name))
            if best is None:
                continue
            search, final = best
            if not _has_model(self._folder.models / str(data.name), final.key):
                planned = self._searches[search.cell]
                yield planned, planned.recipe_of(search.params)

    def keep_if_best(self, final: str) -> None:
        """Keeps a final's model if it is its dataset's best, and deletes the stored archive either way."""
        for planned, recipe in list(self.missing()):
            if recipe.final == final:
                try:
                    self._keep(planned, recipe)
                except (OSError, zipfile.BadZipFile) as error:
                    self._unreadable[final] += 1
                    if is_disk_full(error):
                        raise
                    if self._unreadable[final] > 1:
                        raise RaybenchError(f"can't keep the best model: {error}. The same command resumes.") from None
                    log.warning("The best model so far could not be kept, and is trained again: %s.", error)
        with suppress(OSError):
            self._store.delete(model_name(final))

    def _swap_paths(self, dataset: str) -> tuple[Path, Path, Path]:
        """Returns the folders of the kept model, of its replacement, and of the model that is being replaced."""
        staging = self._folder.checkpoints
        return self._folder.models / dataset, staging / f"{dataset}.next-model", staging / f"{dataset}.last-model"

    def _keep(self, planned: SearchPlan, recipe: Recipe) -> None:
        """Unpacks a final's model, adds its spec and origin, and swaps it in for the kept one."""
        search = self._results.search(planned.cell)
        result = self._results.finals[recipe.final]
        assert search is not None
        kept, new, old = self._swap_paths(planned.cell.dataset)
        shutil.rmtree(new, ignore_errors=True)
        with self._store.reading(model_name(result.key)) as path, zipfile.ZipFile(path) as archive:
            archive.extractall(new)
        write_atomically(new / "spec.yaml", to_yaml(self._spec_of(search, recipe)))
        origin = search.cell._asdict() | {"params": search.params, "final": result.key}
        origin |= result.model_dump(include={"best_step", "validation", "test", "signatures"})
        origin["files"] = {path.name: path.stat().st_size for path in sorted(new.iterdir())}
        write_atomically(new / ORIGIN, json.dumps(origin, indent=2) + "\n")
        for path in filter(Path.is_file, new.rglob("*")):  # its only other copy is about to go
            with path.open("rb") as file:
                os.fsync(file.fileno())

        kept.parent.mkdir(exist_ok=True)
        if kept.exists():
            kept.rename(old)
        new.rename(kept)
        self._finish_swap(planned.cell.dataset)

    def _finish_swap(self, dataset: str) -> None:
        """Deletes the replaced model, and moves the user's own files from it to the new one.

        It also completes or undoes a swap that a kill interrupted.
        """
        kept, new, old = self._swap_paths(dataset)
        if old.exists() and not kept.exists():
            old.rename(kept)
        elif old.exists():
            our_files = _read_origin(old).get("files", {})
            for path in [path for path in old.iterdir() if path.name != ORIGIN]:
                if path.name not in our_files:
                    name = f"{path.name}.earlier" if (kept / path.name).exists() else path.name
                    path.rename(kept / name)
                elif path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            shutil.rmtree(old)
        shutil.rmtree(new, ignore_errors=True)

    def _spec_of(self, search: SearchRecord, recipe: Recipe) -> ExperimentSpec:
        """Returns a spec that trains only this search's winner."""
        spec = self._spec
        start = self._results.start
        cell = search.cell
        name = search.params.get(OPTIMIZER, cell.optimizer)
        optimizer = next(optimizer for optimizer in spec.optimizers if optimizer.name == name)
        return spec.model_copy(
            update={
                "name": f"{spec.name[:75]}-best",
                "data": [data for data in spec.data if data.name == cell.dataset],
                "model": recipe.model,
                "optimizers": [
                    optimizer.model_copy(update={"fixed": recipe.hyperparameters, "space": {}, "sweep": None})
                ],
                "modes": ["default"],
                "seeds": [cell.seed],
                "train": recipe.train.model_copy(update={"steps": recipe.steps, "epochs": None}),
                "search": spec.search.model_copy(
                    update={"space": {}, "sweep": None, "joint": False, "test_trials": False}
                ),
                "generate": recipe.generate,
                "resources": spec.resources.model_copy(
                    update={"threads": start.threads, "storage": None, "time_limit": None}
                ),
                "tracking": TrackingConfig(),
                "report": ReportConfig(),
            }
        )


def _has_model(model: Path, final: str) -> bool:
    """Returns whether the folder holds this final's model, with complete weights. The user may edit its other files."""
    origin = _read_origin(model)
    stored = Directory(model)
    weights = {name: size for name, size in origin.get("files", {}).items() if name.endswith(".safetensors")}
    return origin.get("final") == final and all(stored.size(name) == size for name, size in weights.items())


def _read_origin(model: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((model / ORIGIN).read_text("utf-8")))
    except (OSError, ValueError):
        return {}
