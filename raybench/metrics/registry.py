"""Every metric, and the functions that score with one. Reading the registry imports no scoring library."""

import pkgutil
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from raybench.metrics import own
from raybench.metrics.cleaning import clean
from raybench.metrics.texts import Score, Texts
from raybench.spec.metric import FUNCTION, Metric
from raybench.spec.recipe import Recipe

LOSS = "loss"
CURVE = "curve"  # an option of slow metrics. If it is false, a final takes them only at its best step
LOSS_SIGNATURE = "cross-entropy|nats per target token|padding:masked"
PADDED_LOSS_SIGNATURE = "cross-entropy|nats per target position|padding:counted to {width} tokens"


@dataclass(frozen=True)
class MetricInfo:
    """A metric's entry in the registry."""

    about: str
    function: str  # "module:name" in this package, called as (texts, **options). Empty for the loss
    options: Mapping[str, Any] = field(default_factory=dict)  # each one's default, or its type if that is None
    maximize: bool = True
    scale: int = 1  # 100 for a score out of 100
    downloads: bool = False  # it downloads a model, so a dry run doesn't try it
    lowercases: bool = False  # it always ignores case, whatever its options say
    reads_lines: bool = False  # it reads lines as sentences, so a sentence marker becomes a line break

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: None if isinstance(value, type) else value for name, value in self.options.items()}


def _bleu(about: str, tokenize: object, smooth: str) -> MetricInfo:
    return MetricInfo(about, "sacre:bleu", {"lowercase": False, "tokenize": tokenize, "smooth": smooth}, scale=100)


def _rouge(function: str, about: str, **options: bool) -> MetricInfo:
    options = {"stem": True, "ascii": False, **options}
    return MetricInfo(f"{about}, F1 from 0 to 1", f"rouge:{function}", options, lowercases=True, reads_lines=True)


METRICS: dict[str, MetricInfo] = {
    LOSS: MetricInfo("Cross-entropy per real target token", "", maximize=False),
    "bleu": _bleu("sacreBLEU's BLEU, from 0 to 100", str, "exp"),
    "bleu_tokenized": _bleu("BLEU on text that is already tokenized, unsmoothed", "none", "none"),
    "chrf": MetricInfo("sacreBLEU's chrF, from 0 to 100", "sacre:chrf", {"lowercase": False}, scale=100),
    "chrf++": MetricInfo("chrF with words and word pairs", "sacre:chrf_with_words", {"lowercase": False}, scale=100),
    "ter": MetricInfo(
        "Edits per 100 reference words. Lower is better", "sacre:ter", {"lowercase": True}, maximize=False, scale=100
    ),
    "rouge1": _rouge("rouge1", "Shared words"),
    "rouge2": _rouge("rouge2", "Shared word pairs"),
    "rougeL": _rouge("rouge_l", "Longest common subsequence"),
    "rougeLsum": _rouge("rouge_lsum", "Longest common subsequences by sentence", split=True),
    "meteor": MetricInfo("NLTK's METEOR, from 0 to 1", "meteor:score", {"wordnet": bool}, lowercases=True),
    "bertscore": MetricInfo(
        "BERTScore's F1, from 0 to 1",
        "bertscore:score",
        {"model": str, "layer": int, "prefix_space": False, CURVE: True},
        downloads=True,
    ),
}
# A metric that has this option is one of the `evaluate` library's, and may have any name.
EVALUATE = "evaluate"
_FROM_EVALUATE = MetricInfo("", "library:score", reads_lines=True)
_OWN_FUNCTION = MetricInfo("", "own:score", reads_lines=True)

# The metrics of a spec that lists none, by task.
USUAL = {"translation": ["bleu", "chrf"], "summarization": ["rouge1", "rouge2", "rougeL"]}


def metric_info(metric: Metric) -> MetricInfo:
    if FUNCTION in metric.options:
        return _OWN_FUNCTION
    return _FROM_EVALUATE if EVALUATE in metric.options else METRICS[metric.name]


def maximizes(metric: Metric) -> bool:
    """Tells whether higher is better. The metric's options must have been filled in by `metric_checks.settle`."""
    return bool(metric.options.get("maximize", metric_info(metric).maximize))


def curve_metrics(recipe: Recipe) -> list[Metric]:
    """Returns the metrics that a final computes at every evaluation, and not only at its best step."""
    return [metric for metric in recipe.metrics if metric.options.get(CURVE, True) or metric.name == recipe.objective]


def cleaned_for(metric: Metric, texts: Texts) -> tuple[Texts, list[str]]:
    """Returns the texts as this metric scores them, and what its signature has to say of the changes."""
    info = metric_info(metric)
    options = {} if info in (_FROM_EVALUATE, _OWN_FUNCTION) else info.defaults | metric.options
    lowercases = (info.lowercases or options.get("lowercase", False)) and not options.get("ascii")
    return clean(texts, boundary="\n" if info.reads_lines else " ", lowercases=lowercases)


def score(metric: Metric, texts: Texts) -> Score:
    """Cleans the texts, and scores them with one metric."""
    info = metric_info(metric)
    assert len(texts.outputs) == len(texts.references)
    options = {name: value for name, value in (info.defaults | metric.options).items() if name != CURVE}
    cleaned, notes = cleaned_for(metric, texts)
    if info is _OWN_FUNCTION:
        result = own.score(
            cleaned, metric, {name: options[name] for name in options if name not in (FUNCTION, "maximize")}
        )
    else:
        result = pkgutil.resolve_name(f"{__package__}.{info.function}")(cleaned, **options)
    return result._replace(signature="|".join([result.signature, *notes]))


def score_by_direction(metric: Metric, groups: Mapping[str, Texts]) -> Score:
    """Returns the mean of each direction's score. They are scored apart, since tokenizers differ by language."""
    scores = {direction: score(metric, texts) for direction, texts in groups.items()}
    if len(scores) == 1:
        return next(iter(scores.values()))
    signatures = "; ".join(dict.fromkeys(one.signature for one in scores.values()))
    parts = [one.examples for one in scores.values() if one.examples]

    def examples() -> Sequence[float]:
        return [value for part in parts for value in part()]

    def pseudo_values() -> Sequence[float]:
        """Every direction counts alike, so an example of a small one moves the mean more."""
        sources = (one.pseudo_values or one.examples for one in scores.values())
        by_direction = [source() for source in sources if source]
        mean_size = statistics.fmean(map(len, by_direction))
        weighted = []
        for values in by_direction:
            centre = statistics.fmean(values)
            weighted += [value + (own - centre) * mean_size / len(values) for own in values]
        return weighted

    value = statistics.fmean(one.value for one in scores.values())
    signature = f"mean:{','.join(scores)}|{signatures}"
    return Score(value, signature, examples, pseudo_values) if parts else Score(value, signature)
