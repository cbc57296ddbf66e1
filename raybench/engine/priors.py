"""Chooses where `auto` starts for each dataset and optimizer: by the spec, an earlier study, or a measured prior."""

import logging
import statistics
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

from raybench.engine.spaces import OptimizerEntry
from raybench.errors import BadInput, BadSpec
from raybench.metrics.registry import METRICS, metric_info
from raybench.models import families
from raybench.params import AUTO
from raybench.report.text import listed
from raybench.results.index import FolderIndex, JournalIndex
from raybench.results.model_view import ModelView
from raybench.results.rows import Prior, Start
from raybench.search.learning_rate import UNKNOWN_WIDTH
from raybench.search.priors import Kind, measured_prior, moved
from raybench.spec import loading
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.model import Model
from raybench.spec.recipe import Recipe
from raybench.spec.report import default_margin

KNOWN_WIDTH = 2.0  # the factor between the first rates, around one that the user gave or has found before

_KEY = "search.warm_start"

log = logging.getLogger(__name__)


def margin(spec: ExperimentSpec) -> float:
    """Returns the gain in the objective that is too small to matter. An unknown scale counts as the finer one."""
    objective = spec.search.objective
    if spec.report.margin and spec.report.metric in (None, objective):
        return spec.report.margin
    infos = [metric_info(metric) for metric in spec.metrics or [] if metric.name == objective]
    return default_margin(objective, next((info.scale for info in infos if info in METRICS.values()), 1))


def choose(
    spec: ExperimentSpec,
    optimizers: list[OptimizerEntry],
    recipes: Mapping[str, Recipe],
    last_start: Start | None,
    model_name: str,
) -> dict[str, dict[str, Prior]]:
    """Returns the priors by dataset and optimizer. `recipes` has an untuned one for each dataset.

    A resumed experiment keeps those that it began with, though a later release or the earlier study may have others.
    """
    if spec.search.warm_start and AUTO not in spec.strategy_names:
        raise BadSpec(_KEY, f"only the strategy {AUTO} starts from priors. Add it to strategies, or remove this key.")
    earlier_study = cache(partial(_read_earlier, spec, model_name))  # a resumed experiment may not need it
    priors: dict[str, dict[str, Prior]] = {}
    for dataset, recipe in recipes.items():
        priors[dataset] = {}
        for optimizer in [each for each in optimizers if "lr" in each.whole_space]:
            prior = _recorded(spec, last_start, dataset, optimizer) or _from_spec(optimizer)
            earlier = earlier_study() if prior is None and spec.search.warm_start else None
            if earlier:
                prior = _from_earlier(earlier, dataset, optimizer, recipe)
            prior = prior or _usual(optimizer, recipe)
            if prior:
                bounded = "lr" in optimizer.given_keys
                priors[dataset][optimizer.entry.name] = prior.model_copy(update={"bounded": bounded})
    is_new = last_start is None or last_start.spec["search"].get("warm_start") != spec.search.warm_start
    if spec.search.warm_start and is_new and (not model_name or earlier_study()):
        _check_warm_start_is_used(spec, priors)
    return priors


def _recorded(spec: ExperimentSpec, start: Start | None, dataset: str, optimizer: OptimizerEntry) -> Prior | None:
    if start is None or start.spec["search"].get("warm_start") != spec.search.warm_start:
        return None
    prior = start.priors.get(dataset, {}).get(optimizer.entry.name)
    return None if optimizer.entry.start_lr or (prior and prior.source == "start_lr") else prior


def _from_spec(optimizer: OptimizerEntry) -> Prior | None:
    rate = optimizer.entry.start_lr
    return Prior(lr=rate, width=KNOWN_WIDTH, source="start_lr") if rate else None


def _usual(optimizer: OptimizerEntry, recipe: Recipe) -> Prior | None:
    """Returns the measured prior, or for a user's class its default rate. Gradient descent takes SGD's."""
    if optimizer.entry.constructor is None:
        name = "sgd" if optimizer.info.full_batch else optimizer.row
        settings = _settings(recipe.model, recipe.steps, recipe.train.batch_size)
        measured = measured_prior(name, _kind(recipe.model), settings)
        if measured and recipe.model.family == families.OWN and not recipe.model.weights_name:
            return measured.model_copy(update={"width": UNKNOWN_WIDTH})  # it is an LSTM's
        if measured:
            return measured
    rate = optimizer.info.defaults.get("lr")
    return Prior(lr=rate, width=UNKNOWN_WIDTH, source="default") if isinstance(rate, int | float) and rate > 0 else None


def _kind(model: Model) -> Kind:
    if model.adapter:
        return "lora"
    return "finetune" if model.weights_name else "scratch"


def _settings(model: Model, steps: int, batch_size: int) -> dict[str, float]:
    settings: dict[str, float] = {"steps": steps, "batch_size": batch_size}
    if model.units_key:
        settings["units"] = getattr(model, model.units_key)
    if model.adapter:
        settings |= {"rank": model.adapter.rank, "alpha": model.adapter.alpha}
    return settings


def _read_earlier(spec: ExperimentSpec, model_name: str) -> JournalIndex | None:
    """Returns the earlier study's results on the model that is most like the spec's. A listed model may have none."""
    folder = str(spec.search.warm_start)
    try:
        results = FolderIndex.read(Path(folder))
        models = loading.load(results.start.spec).models
    except BadInput as error:
        raise BadSpec(_KEY, str(error)) from None
    ours = spec.model
    of_family = [name for name, model in models.items() if model.stored_family == ours.stored_family]
    alike = [name for name in of_family if _kind(models[name]) == _kind(ours)]
    if alike:
        name = max(alike, key=lambda name: (models[name].weights_name == ours.weights_name, name == model_name))
        return ModelView(results, name) if name else results
    if model_name:
        log.info("%s tuned no model like %s, so that takes the usual priors.", folder, model_name)
        return None
    if of_family:
        how = "without LoRA, and this study is with it" if ours.adapter else "with LoRA, and this study is without"
        raise BadSpec(_KEY, f"{folder} was tuned {how}. Their rates differ, so name another study, or remove this key.")
    raise BadSpec(
        _KEY,
        f"{folder} tuned {listed([model.description for model in models.values()])}, whose learning rates say nothing "
        f"of those of {ours.description}. Name a study of the same model family, or remove this key.",
    )


def _from_earlier(earlier: JournalIndex, dataset: str, optimizer: OptimizerEntry, recipe: Recipe) -> Prior | None:
    """Takes the geometric mean of the winners' rates: on this dataset and in mode basic, if the study has them."""
    start = earlier.start
    name = optimizer.entry.name
    searches = [search for search in earlier.searches if search.winner is not None and search.cell.mode != "default"]
    winners = [earlier.trial(search.cell, search.winner or 0) for search in searches]
    tuned = [each for each in winners if each and each.optimizer == name and each.stage != "race"]
    tuned = [each for each in tuned if "lr" in start.spaces.get(name, {}) and float(each.params["lr"] or 0) > 0]
    tuned = [each for each in tuned if each.cell.dataset == dataset] or tuned
    tuned = [each for each in tuned if each.cell.mode == "basic"] or tuned
    if not tuned:
        return None

    spec = loading.load(start.spec)
    now = _settings(recipe.model, recipe.steps, recipe.train.batch_size)
    rates = []
    for winner in tuned:
        then = _settings(spec.model, start.grids[winner.cell.dataset][-1], spec.train.batch_size)
        rate = float(winner.params["lr"] or 0)
        rates.append(moved(optimizer.row, _kind(recipe.model), rate, then, now))
    return Prior(lr=float(f"{statistics.geometric_mean(rates):.2g}"), width=KNOWN_WIDTH, source="warm_start")


def _check_warm_start_is_used(spec: ExperimentSpec, priors: Mapping[str, Mapping[str, Prior]]) -> None:
    sources = {name: prior.source for of_dataset in priors.values() for name, prior in of_dataset.items()}
    missing = [name for name, source in sources.items() if source in ("measured", "default")]
    folder = spec.search.warm_start
    if "warm_start" not in sources.values() and not missing:
        raise BadSpec(_KEY, "each optimizer's start_lr or fixed lr comes first. Remove those, or this key.")
    if "warm_start" not in sources.values():
        raise BadSpec(_KEY, f"{folder} has no tuned learning rate for {listed(missing)}. Name a study that has.")
    if missing:
        log.info("%s has no tuned learning rate for %s, so the usual prior is taken.", folder, listed(missing))
