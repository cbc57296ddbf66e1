"""The margin and the direction of any metric, and not only of the primary one."""

import copy

from raybench.report.evidence import Evidence
from raybench.spec.report import default_margin


def margin_in(evidence: Evidence, metric: str) -> float:
    """Returns the difference that is too small to matter. `report.margin` sets that of the primary metric alone."""
    if metric == evidence.metric:
        return evidence.margin
    return default_margin(metric, evidence.scale(metric))


def sign_of(evidence: Evidence, metric: str) -> int:
    """Returns 1 if higher is better in this metric, and -1 if lower is."""
    return 1 if evidence.start.measures[metric].maximize else -1


def in_metric(evidence: Evidence, metric: str) -> Evidence:
    """Returns the same evidence, with another primary metric for its comparisons."""
    other = copy.copy(evidence)
    other.metric = metric
    other.margin = margin_in(evidence, metric)
    return other
