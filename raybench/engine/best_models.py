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
        self._spec, self._results, self._folder, self._store = plan.spec, results, results.folder, store
        self._searches = {planned.cell: planned for planned in plan.searches}
        self._unreadable: Counter[str] = Counter()  # by final
        for data in plan.spec.data:
            self._finish_swap(str(data.name))

    def missing(self) -> Iterator[tuple[SearchPlan, Recipe]]:
        """Each dataset's best search, unless its model is the one kept."""
        for data in self._spec.data:
            best = self._results.best(str(data.name))
            if best and not _holds(self._folder.models / str(data.name), best[1].key):
                yield (planned := self._searches[best[0].cell]), planned.recipe_of(best[0].params)

    def keep_if_best(self, final: str) -> None:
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

    def _places(self, dataset: str) -> tuple[Path, Path, Path]:
        """Of the model that is kept, of one on its way in, and of one on its way out."""
        aside = self._folder.checkpoints
        return self._folder.models / dataset, aside / f"{dataset}.next-model", aside / f"{dataset}.last-model"

    def _keep(self, planned: SearchPlan, recipe: Recipe) -> None:
        search, result = self._results.search(planned.cell), self._results.finals[recipe.final]
        assert search is not None
        kept, new, old = self._places(planned.cell.dataset)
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
        """Deletes the last model, and moves what the user has put beside it to the next. A kill may cut this short."""
        kept, new, old = self._places(dataset)
        if old.exists() and not kept.exists():
            old.rename(kept)
        elif old.exists():
            ours = _origin(old).get("files", {})
            for path in [path for path in old.iterdir() if path.name != ORIGIN]:
                if path.name in ours:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
                else:
                    path.rename(kept / (f"{path.name}.earlier" if (kept / path.name).exists() else path.name))
            shutil.rmtree(old)
        shutil.rmtree(new, ignore_errors=True)

    def _spec_of(self, search: SearchRecord, recipe: Recipe) -> ExperimentSpec:
        spec, start, cell = self._spec, self._results.start, search.cell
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


def _holds(model: Path, final: str) -> bool:
    """With weights that are whole. The user may well edit its other files."""
    origin, stored = _origin(model), Directory(model)
    weights = {name: size for name, size in origin.get("files", {}).items() if name.endswith(".safetensors")}
    return origin.get("final") == final and all(stored.size(name) == size for name, size in weights.items())


def _origin(model: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((model / ORIGIN).read_text("utf-8")))
    except (OSError, ValueError):
        return {}
