"""The margin and the direction of any metric, and not only of the primary one."""

from raybench.metrics.registry import LOSS
from raybench.report.evidence import LOSS_MARGIN, SCORE_MARGIN, Evidence


def margin_in(evidence: Evidence, metric: str) -> float:
    """Returns the difference that is too small to matter. `report.margin` sets that of the primary metric alone."""
    if metric == evidence.metric:
        return evidence.margin
    return LOSS_MARGIN if metric == LOSS else SCORE_MARGIN * evidence.scale(metric)


def sign_of(evidence: Evidence, metric: str) -> int:
    """Returns 1 if higher is better in this metric, and -1 if lower is."""
    return 1 if evidence.start.measures[metric].maximize else -1
