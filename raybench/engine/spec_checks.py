"""Checks a spec's names against the registries, reads its corpora, and fills in the defaults that depend on them."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

from raybench.corpora import faults, reading, unseen
from raybench.corpora.corpus import Corpus, overlap_of
from raybench.engine import metric_checks
from raybench.engine.data_checks import warn
from raybench.errors import BadSpec, unknown
from raybench.metrics.registry import LOSS, USUAL
from raybench.search.loading import check_strategy_names
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.report import LOSSES_DIFFER
from raybench.training.schedules import SCHEDULES

DEFAULT_EPOCHS = 3

log = logging.getLogger(__name__)


def settle(spec: ExperimentSpec, *, download: bool = True) -> tuple[ExperimentSpec, list[Corpus]]:
    """Returns the spec with every default filled in, and its corpora.

    Without `download`, what would have to be fetched is taken on trust, and the result can only be priced.
    """
    check_names(spec)
    corpora = read_corpora(spec, download=download)
    metrics = metric_checks.settle(
        spec.metrics, spec.search.objective, corpora, download=download, hang_after=spec.resources.hang_after
    )
    spec.report.check([metric.name for metric in metrics], spec.modes, spec.strategy_names)
    train = spec.train
    if train.clip is None and not spec.lists_models:  # each listed model gets its own, from `for_model`
        train = train.model_copy(update={"clip": spec.model.default_clip})
    if train.steps is None and train.epochs is None:
        train = train.model_copy(update={"epochs": DEFAULT_EPOCHS})
    filled = {"data": [corpus.data for corpus in corpora], "metrics": metrics, "train": train}
    if len(spec.models) > 1:
        metric = spec.report.primary_metric(spec.search.objective, [each.name for each in metrics], len(spec.models))
        filled["report"] = spec.report.model_copy(update={"metric": metric})
    return spec.model_copy(update=filled), corpora


def check_names(spec: ExperimentSpec) -> None:
    """Refuses an unknown strategy, schedule, metric or corpus, before any corpus is read."""

    def check(key: str, kind: str, name: str, registry: Collection[str]) -> None:
        if name not in registry:
            raise BadSpec(key, unknown(kind, name, registry))

    check_strategy_names(spec)
    if spec.races and spec.report.intervals == "once":
        raise BadSpec("report.intervals", "`seeds: auto` reads them after every seed. Use anytime, or list the seeds.")
    check("train.schedule", "schedule", spec.train.schedule, SCHEDULES)
    metric_checks.check_names(spec.metrics or [], spec.search.objective)
    spec.report.check(_possible_metrics(spec), spec.modes, spec.strategy_names)
    _check_models_can_be_compared(spec)
    names: list[str] = []
    for index, data in enumerate(spec.data):
        with _blamed_on_data(index):
            reading.check_names(data)
        if data.name:
            _check_is_new(index, data.name, names)
            names.append(data.name.lower())


def _check_models_can_be_compared(spec: ExperimentSpec) -> None:
    """Each of several models may be tuned by its loss, but a spec that names only the loss would compare them by it."""
    metric = spec.report.primary_metric(spec.search.objective, _possible_metrics(spec), len(spec.models))
    asks_for_loss = "objective" in spec.search.model_fields_set and spec.search.objective == LOSS
    if asks_for_loss and metric != LOSS and spec.report.metric is None:
        raise BadSpec(
            "search.objective",
            f"{LOSSES_DIFFER} Set this to a metric of the text. Or, to tune each model by its loss and then compare "
            "them by their text, remove this key or name that metric in report.metric.",
        )


def _possible_metrics(spec: ExperimentSpec) -> list[str]:
    """Names the metrics that the experiment may have. The usual ones depend on a task that only the data may show."""
    if spec.metrics is None:
        tasks: list[str] = []
        for data in spec.data:
            tasks += [data.task] if data.task else list(USUAL)
        listed = [name for task in tasks for name in USUAL[task]]
    else:
        listed = [metric_checks.expand(metric).name for metric in spec.metrics]
    return list(dict.fromkeys([LOSS, *listed, spec.search.objective]))


def _check_is_new(index: int, name: str, earlier: Collection[str]) -> None:
    if name.lower() in earlier:
        raise BadSpec(f"data.{index}", f"two corpora are called {name}. Give each its own name.")


@contextmanager
def _blamed_on_data(index: int) -> Iterator[None]:
    """Puts `data.<index>.` before the key of a BadSpec that is raised in the block."""
    try:
        yield
    except BadSpec as error:
        raise BadSpec(f"data.{index}.{error.key}", error.problem) from None


def check_trains(spec: ExperimentSpec) -> None:
    """Refuses an experiment of no steps."""
    if spec.train.steps == 0:
        raise BadSpec("train.steps", "an experiment needs a step or more. `raybench train` takes 0, to score a model.")


def read_corpora(
    spec: ExperimentSpec, *, to_score: bool = False, prefixed: bool = True, download: bool = True
) -> list[Corpus]:
    """Reads the spec's corpora, and warns of their faults.

    `to_score` says that they are only scored on, and `prefixed` that the model will take its task prefix from them.
    """
    corpora: dict[str, Corpus] = {}
    for index, data in enumerate(spec.data):
        data = data.model_copy(update={"overlap": overlap_of(data)})  # before a file's name becomes the corpus's
        with _blamed_on_data(index):
            stand_in = None if download else unseen.stand_in(data)
            corpus = stand_in or reading.read_corpus(data, to_score=to_score)
        _check_is_new(index, corpus.name, corpora)
        corpora[corpus.name.lower()] = corpus
        if stand_in:
            log.info("%s isn't downloaded yet, so it is priced at its published size.", corpus.name)
            continue
        system_messages = all(model.reads_system_messages for model in spec.models.values())
        findings = tuple(faults.findings(corpus, system_messages=system_messages))
        warn(corpus.name, findings)
        # The readers have logged their own warnings.
        stores = [part.store for parts in corpus.readings.values() for part in parts]
        warnings = dict.fromkeys(warning for store in stores for warning in store.facts["warnings"])
        corpora[corpus.name.lower()] = replace(corpus, findings=(*warnings, *findings))
        unknown_task = data.prefix is None and not corpus.t5_prefix and len(corpus.directions) <= 1
        if prefixed and any(model.takes_task_prefix for model in spec.models.values()) and unknown_task:
            log.warning("%s: %s", corpus.name, _why_no_prefix(corpus))
    return list(corpora.values())


def _why_no_prefix(corpus: Corpus) -> str:
    if corpus.directions[0].source:
        return "the targets' language is unknown, so T5 gets no task prefix. Give it, as in data.language: de."
    return (
        "the languages are unknown, so T5 gets no task prefix. Give one, as in "
        'data.prefix: "translate English to German: ". If the columns have usual names, such as source and target, '
        "you can instead give data.source and data.target as languages."
    )
