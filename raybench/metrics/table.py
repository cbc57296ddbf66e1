"""Every metric. Reading the table imports no scoring library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from raybench.metrics import rouge, sacre

LOSS = "loss"
LOSS_SIGNATURE = "cross-entropy|nats per target token|padding:masked"


class Score(NamedTuple):
    value: float
    signature: str


@dataclass(frozen=True)
class Metric:
    about: str
    # (outputs, references, language, **options) -> value, signature. The loss has none: the model gives it.
    function: Callable[..., tuple[float, str]] | None
    options: Mapping[str, bool] = field(default_factory=dict)
    maximize: bool = True


def _rouge(kind: str, about: str) -> Metric:
    return Metric(f"{about}, F1 from 0 to 1", partial(rouge.score, kind), {"stem": True})


METRICS: dict[str, Metric] = {
    LOSS: Metric("Cross-entropy per real target token", None, maximize=False),
    "bleu": Metric("sacreBLEU's BLEU, from 0 to 100", sacre.bleu, {"lowercase": False}),
    "chrf": Metric("sacreBLEU's chrF, from 0 to 100", sacre.chrf, {"lowercase": False}),
    "rouge1": _rouge("rouge1", "Shared words"),
    "rouge2": _rouge("rouge2", "Shared word pairs"),
    "rougeL": _rouge("rougeL", "Longest common subsequence"),
    "rougeLsum": _rouge("rougeLsum", "Longest common subsequences by sentence"),
}

USUAL = {"translation": ["bleu", "chrf"], "summarization": ["rouge1", "rouge2", "rougeL"]}


def score(name: str, outputs: list[str], references: list[str], language: str | None, **options: Any) -> Score:
    metric = METRICS[name]
    assert metric.function is not None and len(outputs) == len(references)
    return Score(*metric.function(outputs, references, language, **{**metric.options, **options}))
