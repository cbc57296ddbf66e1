"""Shows each saved model as a logged model: in MLflow's Models tab, and as the output of the search that found it.

The weights are uploaded once, as artifacts of the experiment's run. A logged model's description links to them, and
it has files of its own only where those can be hard links.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus, Metric

from raybench.digests import digest
from raybench.results.folder import read_origin
from raybench.results.index import FolderIndex
from raybench.results.rows import Cell, Final, SearchRecord
from raybench.tracking import names, pages
from raybench.tracking.store import MlflowStore

_DESCRIPTION = "raybench.description"  # a hash of the description that raybench wrote


def has_additions(model: LoggedModel) -> bool:
    """Returns whether a user has described, tagged, scored or registered one of raybench's logged models."""
    tags = model.tags.keys() if _has_edited_description(model) else model.tags.keys() - {names.NOTE}
    metrics = [metric.key for metric in model.metrics or []]
    return not (all(map(names.is_own_tag, tags)) and all(map(names.is_own_metric, metrics)))


def _has_edited_description(model: LoggedModel) -> bool:
    return names.NOTE in model.tags and digest(model.tags[names.NOTE]) != model.tags.get(_DESCRIPTION)


def _is_ready(model: LoggedModel) -> bool:
    return bool(model.status == LoggedModelStatus.READY)


class LoggedModels:
    """Keeps one logged model for each folder in `models/`.

    `run_of` returns the id of a search's run. `rewrite_run` replaces a search's run by one that has no outputs.
    """

    def __init__(
        self,
        store: MlflowStore,
        index: FolderIndex,
        experiment_run: str,
        run_of: Callable[[Cell], str],
        rewrite_run: Callable[[str], None],
    ) -> None:
        self._store = store
        self._client = store.client
        self._index = index
        self._experiment_run = experiment_run
        self._run_of = run_of
        self._rewrite_run = rewrite_run

    def sync(self, *, is_finished: bool) -> None:
        """Retires the models that the folder has replaced. New ones wait until the experiment is finished."""
        stored = self._store.logged_models()
        if stored is None:
            return
        for path in sorted(self._index.folder.models.glob("*")):
            origin = read_origin(path)
            final = self._index.finals.get(str(origin.get("final")))
            if final:
                models = [model for model in stored if model.tags.get(names.MIRRORS) == names.mirrors_model(path.name)]
                self._sync_folder(path, final, self._search_of(origin) if is_finished else None, models)

    def _sync_folder(self, path: Path, final: Final, search: SearchRecord | None, models: list[LoggedModel]) -> None:
        current = [model for model in models if model.tags.get(names.ENDED_AS) == final.key]
        if search:
            current = [model for model in current if model.source_run_id == self._run_of(search.cell)]
        kept = max(current, key=lambda model: (has_additions(model), _is_ready(model)), default=None)
        for model in models:
            if model is not kept:
                self._retire(model)
        if search:
            self._complete(kept or self._create(path, search, final), path, final)

    def _search_of(self, origin: Mapping[str, object]) -> SearchRecord | None:
        """Returns the search that the origin file names, or else the first that has the same final."""
        searches = [search for search in self._index.searches if search.final == origin["final"]]
        as_text = {name: str(value) for name, value in origin.items()}
        named = [search for search in searches if names.cell_tags(search.cell).items() <= as_text.items()]
        return next(iter(named or searches), None)

    def _create(self, path: Path, search: SearchRecord, final: Final) -> LoggedModel:
        params = names.cell_tags(search.cell) | search.params | final.hyperparameters | {"best_step": final.best_step}
        tags = {"kind": "model", names.MIRRORS: names.mirrors_model(path.name), names.ENDED_AS: final.key}
        return self._client.create_logged_model(
            self._store.experiment_id,
            name=re.sub(r"[^\w +-]", "_", path.name),  # MLflow refuses a dot
            source_run_id=self._run_of(search.cell),
            tags=tags | self._store.own_tags,
            params={names.key(name): str(value) for name, value in params.items()},
        )

    def _complete(self, model: LoggedModel, path: Path, final: Final) -> None:
        """Adds what the model lacks. Each step can be repeated, and the status READY comes last."""
        description = self._description(path)
        if model.tags.get(names.NOTE) != description and not _has_edited_description(model):
            tags = {names.NOTE: description, _DESCRIPTION: digest(description)}
            self._client.set_logged_model_tags(model.model_id, tags)
        self._store.link_model(model.model_id, path)
        if not _is_ready(model):
            self._tie_to_run(model, final)
            self._client.finalize_logged_model(model.model_id, "READY")

    def _description(self, path: Path) -> str:
        page = pages.artifacts(self._store.experiment_id, self._experiment_run)
        return (
            f"The model that the answer names. Its files are `models/{path.name}`, in the results folder and in "
            f"[the experiment's run]({page}). `raybench generate` takes that folder."
        )

    def _tie_to_run(self, model: LoggedModel, final: Final) -> None:
        """Makes the model an output of its search's run, and gives it that run's scores at the best step."""
        run_id = str(model.source_run_id)
        step = final.best_step or 0
        keys = [f"validation_{name}" for name in final.validation] + [f"test_{name}" for name in final.test]
        # A model's metric is always a run's too. With the time of the run's own point, the run gains no second one.
        scores = [
            Metric(point.key, point.value, point.timestamp, step, model_id=model.model_id)
            for key in keys
            for point in self._client.get_metric_history(run_id, names.key(key))
            if point.step == step
        ]
        stored = {metric.key for metric in model.metrics or []}
        self._client.log_batch(run_id, [score for score in scores if score.key not in stored], synchronous=True)
        outputs = self._client.get_run(run_id).outputs
        if not outputs or model.model_id not in {output.model_id for output in outputs.model_outputs}:
            self._client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step)])

    def _retire(self, model: LoggedModel) -> None:
        """Deletes a model that the folder no longer has. One that a user has added to stays, and is theirs from now."""
        if not has_additions(model):
            if _is_ready(model):  # an output can't be taken back, and the UI shows an error for one that is deleted
                self._rewrite_run(str(model.source_run_id))
            self._store.discard_model(model.model_id)
            return
        tags = dict.fromkeys(("kind", names.MIRRORS), names.REPLACED)
        if not _has_edited_description(model):
            description = "The answer no longer names this model. It stays because you added to it, or registered it."
            tags |= {names.NOTE: description, _DESCRIPTION: digest(description)}
        self._client.set_logged_model_tags(model.model_id, tags)
