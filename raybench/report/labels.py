"""How tables and figures name a metric and the model before training, and on which scale they show a score."""

from collections.abc import Iterable
from typing import NamedTuple

from raybench.report import formats
from raybench.report.evidence import Evidence
from raybench.report.formats import Column, Number, Spread
from raybench.report.text import capitalized
from raybench.results.rows import UNTRAINED

_NAMES_IN_PAPERS = {
    "loss": "loss",
    "bleu": "BLEU",
    "bleu_tokenized": "tokenized BLEU",
    "chrf": "chrF",
    "chrf++": "chrF++",
    "ter": "TER",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "rougeLsum": "ROUGE-Lsum",
    "meteor": "METEOR",
    "bertscore": "BERTScore",
}
_OUT_OF_100_IN_PAPERS = {"rouge1", "rouge2", "rougeL", "rougeLsum", "meteor", "bertscore"}


class MetricLabel(NamedTuple):
    """One metric as a paper shows it."""

    key: str  # its name in the spec
    name: str
    maximize: bool
    factor: int  # 100 for a score from 0 to 1 that is shown out of 100
    decimals: int

    @property
    def with_arrow(self) -> str:
        return f"{self.name} {'↑' if self.maximize else '↓'}"

    @property
    def scale_note(self) -> str:
        return f"{self.name.partition('-')[0]} is out of 100." if self.factor == 100 else ""

    def column(self, split: str = "") -> Column:
        """Returns the heading of a column of scores, such as `Test ROUGE-1 ↑`."""
        label = f"{split} {self.with_arrow}".lstrip()
        if split or self.key in ("loss", "bleu_tokenized"):  # other names have their own capitals
            label = capitalized(label)
        direction = "↑ means that higher is better." if self.maximize else "↓ means that lower is better."
        return Column(f"{split} {self.key}".lstrip(), label, "value", (direction, self.scale_note))

    def number(self, value: float | None, *, signed: bool = False, extra_digits: int = 0) -> Number | None:
        format_spec = f"{'+' if signed else ''}.{self.decimals + extra_digits}f"
        return None if value is None else Number(value, format_spec, self.factor)

    def spread(self, values: Iterable[float], bold: str = "") -> Spread | None:
        entry = formats.spread(values, f".{self.decimals}f")
        return entry._replace(factor=self.factor, bold=bold) if entry else None

    def amount(self, value: float) -> str:
        """Formats a margin on the scale of the scores."""
        return f"{self.factor * value:g}"

    @property
    def in_sentence(self) -> str:
        """Its name beside a score or a margin. The spec's name never stands beside a number on another scale."""
        return self.key if self.factor == 1 else self.name

    def score(self, value: float) -> str:
        """Formats a score as the tables do."""
        return formats.entry_text(self.number(value))


def metric_label(evidence: Evidence, metric: str | None = None) -> MetricLabel:
    """Returns the label of a metric, by default the primary one. A user's own keeps its name and its scale."""
    metric = metric or evidence.metric
    measure = evidence.start.measures[metric]
    label = built_in_label(metric, measure.maximize)
    if measure.scale is None:
        label = label._replace(name=metric, factor=1)
    return label._replace(decimals=1 if 100 in (label.factor, evidence.scale(metric)) else 3)


def built_in_label(metric: str, maximize: bool) -> MetricLabel:
    """Returns the label of one of raybench's metrics, which the experiment need not have."""
    factor = 100 if metric in _OUT_OF_100_IN_PAPERS else 1
    return MetricLabel(metric, _NAMES_IN_PAPERS.get(metric, metric), maximize, factor, 1 if factor == 100 else 3)


def baseline_name(evidence: Evidence) -> str:
    """Returns the word for the model before training: `zero-shot` if it is pretrained, and else `untrained`."""
    is_pretrained = all(own.start.spec["model"].get("pretrained") for own in evidence.for_model.values())
    return "zero-shot" if is_pretrained else UNTRAINED
