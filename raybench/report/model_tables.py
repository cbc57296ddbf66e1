"""The tables with a row for each of the listed models, at the settings that lead on validation."""

from statistics import median
from typing import NamedTuple

from raybench.metrics.registry import LOSS
from raybench.report.answer import answer_for
from raybench.report.bold import bold_rows
from raybench.report.evidence import Arm, Evidence
from raybench.report.formats import MEAN_AND_DEVIATION, Column, Entry, Header, Number, Table
from raybench.report.labels import baseline_name, metric_label
from raybench.report.score_tables import recommended, seeds_entry
from raybench.report.time_to_target import has_several_devices, training_seconds
from raybench.report.verdicts import best_arms, scopes

_NOTE = f"Each model has the settings that lead on validation. Scores are on the test split: {MEAN_AND_DEVIATION}."


class ModelCost(NamedTuple):
    """What one arm's model takes. Each is the median over its seeds."""

    seconds: float  # of one full training
    parameters: float
    trained_parameters: float


def cost_of(evidence: Evidence, dataset: str, arm: Arm) -> ModelCost | None:
    finals = evidence.finals(dataset, arm).values()
    by_seed = [(training_seconds(each.curve), *evidence.size(dataset, arm, each)) for each in finals]
    return ModelCost(*map(median, zip(*by_seed, strict=True))) if by_seed else None


def note_on_seconds(evidence: Evidence) -> str:
    note = "Seconds are the median for one training, without its evaluations."
    return f"{note} They come from more than one device." if has_several_devices(evidence) else note


def models(evidence: Evidence, dataset: str) -> Table:
    """Builds the table of each model's scores beside its training time and its size."""
    arms = list(best_arms(evidence, dataset).values())
    metrics = [metric for metric in evidence.start.metrics if metric != LOSS or len(arms) == 1]
    primary = metric_label(evidence)
    rows: list[list[Entry]] = []
    for arm, name in zip(arms, _names(evidence, dataset), strict=True):
        before = primary.spread(evidence.scores(dataset, arm.baseline).values())
        rows.append([name, str(arm._replace(model="")), seeds_entry(evidence, dataset, arm), before])
    for metric in metrics:
        marks = bold_rows(evidence, dataset, [[arm] for arm in arms], metric)
        for row, arm, bold in zip(rows, arms, marks, strict=True):
            row.append(metric_label(evidence, metric).spread(evidence.scores(dataset, arm, metric).values(), bold))
    for row, arm in zip(rows, arms, strict=True):
        cost = cost_of(evidence, dataset, arm)
        if cost:
            row += [Number(cost.seconds, ",.1f"), _millions(cost.parameters), _millions(cost.trained_parameters)]
        else:
            row += [None, None, None]

    before_training = primary.column(baseline_name(evidence))._replace(key=f"untrained {evidence.metric}")
    header: Header = ["model", "search", Column("seeds", "Seeds"), before_training]
    header += [metric_label(evidence, metric).column() for metric in metrics]
    header += ["seconds", Column("million parameters", "Size (M)"), Column("million trained", "Trained (M)")]
    note = f"{_NOTE} {note_on_seconds(evidence)} Sizes are in millions of parameters, and include an adapter's."
    return evidence.table("models", dataset, "The models", header, rows, note, metrics)


def _millions(count: float) -> Number:
    return Number(count / 1e6, ",.1f" if count >= 1e6 else ".2g")


def by_dataset(evidence: Evidence) -> Table:
    """Builds the table of the primary metric with a column for each dataset. It has no rows unless there are two."""
    label = metric_label(evidence)
    rows: list[list[Entry]] = []
    if len(evidence.datasets) > 1:
        *_, widest_scope = scopes(evidence)
        rows = [[name] for name in _names(evidence, widest_scope)]
        for dataset in evidence.datasets:
            arms = best_arms(evidence, dataset).values()
            marks = bold_rows(evidence, dataset, [[arm] for arm in arms])
            for row, arm, bold in zip(rows, arms, marks, strict=True):
                row.append(label.spread(evidence.scores(dataset, arm).values(), bold))
    header: Header = ["model", *(Column(name, name, "value", label.column().notes) for name in evidence.datasets)]
    title = f"Test {label.with_arrow} of each model on each dataset"
    return evidence.table("by_dataset", None, title, header, rows, _NOTE, [evidence.metric])


def _names(evidence: Evidence, scope: str) -> list[Entry]:
    answer = answer_for(evidence, scope)
    return [recommended(model) if answer and answer.model == model else model for model in evidence.models]
