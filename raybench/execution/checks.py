"""Checks a spec's names against the tables, reads its corpora, and fills in the defaults that depend on them."""

import logging
from collections.abc import Collection
from dataclasses import replace

from raybench.corpora import faults, unseen
from raybench.corpora.corpus import Corpus, overlap_of
from raybench.corpora.reading import read_corpus
from raybench.errors import BadSpec, unknown
from raybench.execution import scoring
from raybench.execution.inspection import warn
from raybench.search.table import STRATEGIES
from raybench.spec.experiment import Experiment
from raybench.spec.model import T5
from raybench.training.schedules import SCHEDULES

DEFAULT_EPOCHS = 3

log = logging.getLogger(__name__)


def settle(spec: Experiment, *, download: bool = True) -> tuple[Experiment, list[Corpus]]:
    """Without `download`, what would have to be fetched is taken on trust, and the result can only be priced."""
    _check_names(spec)
    scoring.check_names(spec.metrics or [], spec.search.objective)
    # An LSTM's size depends on the text, through its vocabulary.
    corpora = read_corpora(spec, download=download or not isinstance(spec.model, T5))
    metrics = scoring.settle(spec.metrics, spec.search.objective, corpora, download=download)
    spec.report.check([metric.name for metric in metrics], spec.modes, spec.strategies)
    train = spec.train.model_copy(
        update={
            "clip": spec.model.default_clip if spec.train.clip is None else spec.train.clip,
            "epochs": spec.train.epochs or (DEFAULT_EPOCHS if spec.train.steps is None else None),
        }
    )
    filled = {"data": [corpus.data for corpus in corpora], "metrics": metrics, "train": train}
    return spec.model_copy(update=filled), corpora


def _check_names(spec: Experiment) -> None:
    def check(key: str, kind: str, name: str, table: Collection[str]) -> None:
        if name not in table:
            raise BadSpec(key, unknown(kind, name, table))

    for index, strategy in enumerate(spec.strategies):
        check(f"strategies.{index}", "strategy", strategy, STRATEGIES)
    check("train.schedule", "schedule", spec.train.schedule, SCHEDULES)


def read_corpora(
    spec: Experiment, *, to_score: bool = False, prefixed: bool = True, download: bool = True
) -> list[Corpus]:
    """Warns of their faults too. `prefixed` says whether the model will take its prefix from them."""
    corpora: dict[str, Corpus] = {}
    for index, data in enumerate(spec.data):
        data = data.model_copy(update={"overlap": overlap_of(data)})  # before a file's name becomes the corpus's
        try:
            stand_in = None if download else unseen.stand_in(data.model_copy(update={"overlap": "keep"}))
            corpus = stand_in or read_corpus(data, to_score=to_score)
        except BadSpec as error:
            raise BadSpec(f"data.{index}.{error.key}", error.problem) from None
        if corpus.name.lower() in corpora:
            raise BadSpec(f"data.{index}", f"two corpora are called {corpus.name}. Give each its own name.")
        corpora[corpus.name.lower()] = corpus
        if stand_in:
            log.info("%s isn't downloaded yet, so it is priced at its published size.", corpus.name)
            continue
        findings = tuple(faults.findings(corpus))
        warn(corpus.name, findings)
        # The readers have logged their own warnings.
        stores = [part.store for parts in corpus.readings.values() for part in parts]
        warnings = dict.fromkeys(warning for store in stores for warning in store.facts["warnings"])
        corpora[corpus.name.lower()] = replace(corpus, findings=(*warnings, *findings))
        unknown_task = data.prefix is None and not (corpus.t5_prefix or corpus.directions[1:])
        if prefixed and isinstance(spec.model, T5) and unknown_task:
            log.warning(
                "%s: the languages are unknown, so the model gets no task prefix. "
                "For T5, give data.source and data.target as languages, or set data.prefix.",
                corpus.name,
            )
    return list(corpora.values())
