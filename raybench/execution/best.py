"""Keeps each dataset's best model, with a spec that trains it again."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from raybench.execution.plan import Plan
from raybench.records.folder import write_whole
from raybench.records.results import Results
from raybench.records.rows import Search
from raybench.spec.experiment import Experiment, Tracking
from raybench.spec.loading import to_yaml
from raybench.spec.recipe import Recipe
from raybench.spec.report import Report
from raybench.spec.space import OPTIMIZER

ORIGIN = "origin.json"


class BestModels:
    """Every final saves its model aside. Once it is in the journal, the model is kept or deleted."""

    def __init__(self, plan: Plan, results: Results) -> None:
        self._spec, self._results, self._folder = plan.spec, results, results.folder
        self._searches = {planned.cell: planned for planned in plan.searches}

    def aside(self, final: str) -> Path:
        return self._folder.checkpoints / f"model-{final}"

    def missing(self) -> Iterator[tuple[Search, Recipe]]:
        """Each dataset's best search, unless its model is the one kept."""
        for data in self._spec.data:
            best = self._results.best(str(data.name))
            origin = self._folder.models / str(data.name) / ORIGIN
            if best and not (origin.exists() and json.loads(origin.read_text("utf-8"))["final"] == best[1].key):
                yield best[0], self._searches[best[0].cell].recipe_of(best[0].params)

    def judge(self, final: str) -> None:
        if (aside := self.aside(final)).exists():
            missing = next(((search, recipe) for search, recipe in self.missing() if search.final == final), None)
            if missing:
                self._keep(final, *missing)
            else:
                shutil.rmtree(aside)

    def _keep(self, final: str, search: Search, recipe: Recipe) -> None:
        aside = self.aside(final)
        result = self._results.finals[final]
        origin = search.cell._asdict() | {"params": search.params, "final": final}
        origin |= result.model_dump(include={"best_step", "validation", "test", "signatures"})
        write_whole(aside / "spec.yaml", to_yaml(self._spec_of(search, recipe)))
        write_whole(aside / ORIGIN, json.dumps(origin, indent=2) + "\n")

        kept, old = self._folder.models / search.cell.dataset, self.aside("replaced")
        kept.parent.mkdir(exist_ok=True)
        if kept.exists():
            shutil.rmtree(old, ignore_errors=True)
            kept.rename(old)
        aside.rename(kept)
        shutil.rmtree(old, ignore_errors=True)

    def _spec_of(self, search: Search, recipe: Recipe) -> Experiment:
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
                "resources": spec.resources.model_copy(update={"threads": start.threads}),
                "tracking": Tracking(),
                "report": Report(),
            }
        )
