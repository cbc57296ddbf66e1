"""Checks a spec's names against the tables, reads its corpora, and fills in the defaults that depend on them."""

import logging
from collections.abc import Collection

from raybench.corpora.corpus import Corpus, read_corpus
from raybench.errors import BadSpec, unknown
from raybench.metrics.table import LOSS, METRICS, USUAL
from raybench.search.table import STRATEGIES
from raybench.spec.experiment import Experiment, Metric
from raybench.spec.model import T5
from raybench.training.schedules import SCHEDULES

DEFAULT_EPOCHS = 3

log = logging.getLogger(__name__)


def settle(spec: Experiment) -> tuple[Experiment, list[Corpus]]:
    _check_names(spec)
    corpora = _read_corpora(spec)
    train = spec.train.model_copy(
        update={
            "clip": spec.model.default_clip if spec.train.clip is None else spec.train.clip,
            "epochs": spec.train.epochs or (DEFAULT_EPOCHS if spec.train.steps is None else None),
        }
    )
    filled = {"data": [corpus.data for corpus in corpora], "metrics": _metrics(spec, corpora), "train": train}
    return spec.model_copy(update=filled), corpora


def _check_names(spec: Experiment) -> None:
    def check(key: str, kind: str, name: str, table: Collection[str]) -> None:
        if name not in table:
            raise BadSpec(key, unknown(kind, name, table))

    for index, strategy in enumerate(spec.strategies):
        check(f"strategies.{index}", "strategy", strategy, STRATEGIES)
    check("train.schedule", "schedule", spec.train.schedule, SCHEDULES)
    check("search.objective", "metric", spec.search.objective, METRICS)
    for index, metric in enumerate(spec.metrics or []):
        check(f"metrics.{index}", "metric", metric.name, METRICS)
        for option, value in metric.options.items():
            key, defaults = f"metrics.{index}.{option}", METRICS[metric.name].options
            check(key, f"option of {metric.name}", option, ["name", *defaults])
            if type(value) is not type(defaults[option]):
                raise BadSpec(key, f"give a value like {str(defaults[option]).lower()}, not {value!r}.")


def _read_corpora(spec: Experiment) -> list[Corpus]:
    corpora: dict[str, Corpus] = {}
    for index, data in enumerate(spec.data):
        try:
            corpus = read_corpus(data)
        except BadSpec as error:
            raise BadSpec(f"data.{index}.{error.key}", error.problem) from None
        if corpus.name.lower() in corpora:
            raise BadSpec(f"data.{index}", f"two corpora are called {corpus.name}. Give each its own name.")
        corpora[corpus.name.lower()] = corpus
        if corpus.dropped:
            log.warning("%s: pairs left out because one side is empty: %d.", corpus.name, corpus.dropped)
        if isinstance(spec.model, T5) and data.prefix is None and not corpus.t5_prefix:
            log.warning(
                "%s: the languages are unknown, so the model gets no task prefix. "
                "For T5, set one such as data.prefix: 'translate English to German: '.",
                corpus.name,
            )
    return list(corpora.values())


def _metrics(spec: Experiment, corpora: list[Corpus]) -> list[Metric]:
    """The loss, the spec's metrics or else the usual ones for the task, and the objective."""
    usual = [Metric(name=name) for corpus in corpora for name in USUAL[str(corpus.data.task)]]
    chosen = {LOSS: Metric(name=LOSS)} | {m.name: m for m in (usual if spec.metrics is None else spec.metrics)}
    chosen.setdefault(spec.search.objective, Metric(name=spec.search.objective))
    return [Metric(name=name, **{**METRICS[name].options, **metric.options}) for name, metric in chosen.items()]
