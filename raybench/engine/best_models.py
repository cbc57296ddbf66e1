"""Keeps the model that each dataset's answer names, with a spec that trains it again."""

import json
import logging
import os
import shutil
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from raybench.engine.plan import Plan, SearchPlan
from raybench.errors import RaybenchError, is_disk_full
from raybench.params import AUTO
from raybench.report.evidence import Evidence
from raybench.report.standing import best_model_of, chosen_model
from raybench.report.text import number
from raybench.results.folder import ORIGIN, read_origin, write_atomically
from raybench.results.index import FolderIndex
from raybench.results.rows import Final, SearchRecord
from raybench.results.selection import comparable_scores
from raybench.spec.experiment import ExperimentSpec, StrategyEntry, TrackingConfig
from raybench.spec.loading import to_yaml
from raybench.spec.recipe import Recipe
from raybench.spec.report import ReportConfig
from raybench.spec.space import OPTIMIZER
from raybench.storage.stores import Directory, FileStore
from raybench.training.jobs import model_name

RUNNERS_UP = 2  # how many arms' models wait in the store, beside the leader's

log = logging.getLogger(__name__)


class BestModels:
    """Every final saves its model beside the checkpoints. The one that the answer names is moved into `models/`.

    The answer may change with each seed, so the models of the next few arms wait in the store until the run ends. If
    the choice falls on yet another, the scheduler trains it again.

    A model from before the study grew stays until every search has ended, since the answer may come back to it, or
    until the time limit pauses the run. If a worse one then replaces it, it goes to `earlier_models/`.
    """

    def __init__(self, plan: Plan, results: FolderIndex, store: FileStore, has_ended: Callable[[], bool]) -> None:
        self._has_ended = has_ended
        self._spec = plan.spec
        self._results = results
        self._folder = results.folder
        self._store = store
        self._searches = {planned.cell: planned for planned in plan.searches} | plan.race_templates
        self._datasets = [str(data.name) for data in plan.spec.data]
        self._stored: set[str] = set()  # the finals whose models are in the store
        self._unreadable: Counter[str] = Counter()  # failed attempts to keep a model, by final
        for dataset in self._datasets:
            self._finish_swap(dataset)
        self._write_best_spec()

    def missing(self) -> Iterator[tuple[SearchPlan, Recipe]]:
        """Yields the search and the recipe of each dataset's chosen model, unless that is already kept."""
        evidence = Evidence(self._results)
        for dataset in self._datasets:
            chosen = chosen_model(evidence, dataset)
            if chosen and not self._is_kept(dataset, chosen[1].key):
                planned = self._searches[chosen[0].cell]
                yield planned, planned.recipe_of(chosen[0].params)

    def _is_kept(self, dataset: str, final: str) -> bool:
        """A folder of format 1 chose its model by another rule. That one stays, until more is trained there."""
        origin = read_origin(self._folder.models / dataset)
        is_as_released = self._results.first_format == 1 and not any(
            other.by_pair for other in self._results.finals.values()
        )
        is_wanted = origin.get("final") == final or (is_as_released and origin.get("final") in self._results.finals)
        return is_wanted and has_whole_weights(self._folder.models / dataset, origin)

    def update(self, *new_finals: str, is_pausing: bool = False) -> None:
        """Keeps each chosen model that is in the store, and deletes those that are unlikely to be chosen any more."""
        self._stored.update(new_finals)
        if not (self._stored or self._folder.earlier_models.exists()):
            return
        waiting = set()
        for planned, recipe in list(self.missing()):
            dataset = planned.cell.dataset
            if self._final_before_growth(dataset) and not (is_pausing or self._has_ended()):
                waiting.add(recipe.final)
            elif recipe.final in self._stored or self._is_among_earlier(dataset, recipe.final):
                self._try_to_keep(planned, recipe)
        for final in self._stored - waiting - set(self._contenders()):
            self._delete(final)

    def _final_before_growth(self, dataset: str) -> Final | None:
        """Returns the final of the kept model, if that was trained for an earlier plan and is whole."""
        kept = self._folder.models / dataset
        origin = read_origin(kept)
        is_earlier = origin.get("final") in self._results.finals_before_growth
        return self._results.finals[origin["final"]] if is_earlier and has_whole_weights(kept, origin) else None

    def _earlier_path(self, dataset: str, final: str) -> Path:
        return self._folder.earlier_models / Path(f"{dataset}-{final}").name

    def _is_among_earlier(self, dataset: str, final: str) -> bool:
        path = self._earlier_path(dataset, final)
        origin = read_origin(path)
        return origin.get("final") == final and has_whole_weights(path, origin) and not self._unreadable[final]

    def _spare_if_better(self, dataset: str, successor: Final) -> None:
        """Copies the kept model to `earlier_models/`, if it is from an earlier plan and beats its successor."""
        earlier = self._final_before_growth(dataset)
        if earlier is None:
            return
        start = self._results.start
        metric = Evidence(self._results).metric
        if metric not in earlier.validation:
            metric = start.objective
        was, now = comparable_scores([earlier, successor], metric)
        sign = 1 if start.measures[metric].maximize else -1
        if sign * now >= sign * was:
            return
        path = self._earlier_path(dataset, earlier.key)
        kept = self._folder.models / dataset
        _copy_model(kept, path)
        write_atomically(path / ORIGIN, (kept / ORIGIN).read_bytes())
        log.info(
            "The model that the answer now names has a validation %s of %s. The one saved before has %s, and is in %s.",
            metric if now == successor.validation[metric] else f"{metric} over the whole text",
            number(now, metric),
            number(was, metric),
            path,
        )

    def _try_to_keep(self, planned: SearchPlan, recipe: Recipe) -> None:
        try:
            self._keep(planned, recipe)
        except (OSError, zipfile.BadZipFile) as error:
            self._unreadable[recipe.final] += 1
            if is_disk_full(error):
                raise
            if self._unreadable[recipe.final] > 1:
                raise RaybenchError(f"can't keep the best model: {error}. The same command resumes.") from None
            log.warning("The best model so far could not be kept, and is trained again: %s.", error)
            self._delete(recipe.final)

    def _delete(self, final: str) -> None:
        self._stored.discard(final)
        with suppress(OSError):
            self._store.delete(model_name(final))

    def _contenders(self) -> Iterator[str]:
        """Yields the best final of each of the arms whose best finals lead."""
        evidence = Evidence(self._results)
        for dataset in self._datasets:
            finals = {}
            for arm in evidence.arms_of(dataset):
                best = best_model_of(evidence, dataset, arm)
                if best:
                    finals[best[1].key] = -evidence.sign * best[1].validation[evidence.metric]
            if len(evidence.arms) > 1:
                yield from sorted(finals, key=finals.__getitem__)[: 1 + RUNNERS_UP]

    def _write_best_spec(self) -> None:
        """Makes best.yaml the spec of the first dataset's model, if it is missing or is another dataset's."""
        source, *others = (self._folder.models / dataset / "spec.yaml" for dataset in self._datasets)
        of_others = [path.read_bytes() for path in others if path.is_file()]
        best = self._folder.best_spec
        if source.is_file() and (not best.exists() or best.read_bytes() in of_others):
            write_atomically(best, source.read_bytes())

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
        if result.key in self._stored:
            with self._store.reading(model_name(result.key)) as path, zipfile.ZipFile(path) as archive:
                archive.extractall(new)
        else:
            _copy_model(self._earlier_path(planned.cell.dataset, result.key), new)
        write_atomically(new / "spec.yaml", to_yaml(self._spec_of(search, recipe)))
        origin = search.cell.stated() | {"params": search.params, "final": result.key}
        origin |= result.model_dump(include={"best_step", "validation", "test", "signatures"})
        origin["files"] = {path.name: path.stat().st_size for path in sorted(new.iterdir())}
        write_atomically(new / ORIGIN, json.dumps(origin, indent=2) + "\n")
        flush_to_disk(new)  # its only other copy is about to go

        self._spare_if_better(planned.cell.dataset, result)
        if planned.cell.dataset == self._datasets[0]:
            self._folder.best_spec.unlink(missing_ok=True)
        kept.parent.mkdir(exist_ok=True)
        if kept.exists():
            kept.rename(old)
        new.rename(kept)
        self._finish_swap(planned.cell.dataset)
        self._write_best_spec()

    def _finish_swap(self, dataset: str) -> None:
        """Deletes the replaced model, and moves the user's own files from it to the new one.

        It also completes or undoes a swap that a kill interrupted.
        """
        kept, new, old = self._swap_paths(dataset)
        if old.exists() and not kept.exists():
            old.rename(kept)
        elif old.exists():
            our_files = read_origin(old).get("files", {})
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
        spec = self._spec.for_model(search.cell.model).with_model(recipe.model)
        start = self._results.start
        cell = search.cell
        name = search.params.get(OPTIMIZER, cell.optimizer)
        optimizer = next(optimizer for optimizer in spec.optimizers if optimizer.name == name)
        return spec.model_copy(
            update={
                "name": f"{spec.name[:75]}-best",
                "data": [data for data in spec.data if data.name == cell.dataset],
                "optimizers": [
                    optimizer.model_copy(
                        update={"fixed": recipe.hyperparameters, "space": {}, "sweep": None, "start_lr": None}
                    )
                ],
                "modes": ["default"],
                "strategies": [entry for entry in spec.strategies if not entry.sampler] or [StrategyEntry(name=AUTO)],
                "seeds": [cell.seed],
                "train": recipe.train.model_copy(update={"steps": recipe.steps, "epochs": None}),
                "search": spec.search.model_copy(
                    update={"space": {}, "sweep": None, "joint": False, "test_trials": False, "warm_start": None}
                ),
                "generate": recipe.generate,
                "resources": spec.resources.model_copy(
                    update={"threads": start.threads, "storage": None, "time_limit": None}
                ),
                "tracking": TrackingConfig(),
                "report": ReportConfig(),
            }
        )


def _copy_model(model: Path, target: Path) -> None:
    """Copies the files that are raybench's, without the origin file, which marks a copy as whole."""
    ours = read_origin(model).get("files", {})
    target.mkdir(parents=True, exist_ok=True)
    for path in [path for path in model.iterdir() if path.name in ours]:
        if path.is_dir():
            shutil.copytree(path, target / path.name, dirs_exist_ok=True)
        else:
            shutil.copyfile(path, target / path.name)
    flush_to_disk(target)


def flush_to_disk(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def has_whole_weights(model: Path, origin: dict[str, Any]) -> bool:
    """Checks only the weights, since the user may edit a model's other files."""
    weights = {name: size for name, size in origin.get("files", {}).items() if name.endswith(".safetensors")}
    return all(Directory(model).size(name) == size for name, size in weights.items())
