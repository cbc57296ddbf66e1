"""The spec's `report` section."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from raybench.errors import BadSpec, unknown
from raybench.spec.base import Mode, Section

# These are about 1% of perplexity, and half a point out of 100.
LOSS_MARGIN = 0.01
SCORE_MARGIN = 0.005  # of a score's scale

LOSSES_DIFFER = "the loss can't compare several models, since each has its own tokens."


def default_margin(metric: str, scale: float) -> float:
    """Returns the difference that is too small to matter. `scale` is 1, or 100 for a score out of 100."""
    return LOSS_MARGIN if metric == "loss" else SCORE_MARGIN * scale


class ReportConfig(Section):
    """Says by which metric, mode and strategy the report compares the optimizers."""

    metric: str | None = None
    """The metric of the verdicts and the answer. The loss can't compare several models.
    Default: `search.objective`."""
    margin: float | None = Field(None, gt=0)
    """A difference too small to matter. Default: 0.01 for the loss, 0.5 for scores out of 100, else 0.005."""
    mode: Mode | None = None
    """The mode in which optimizers and strategies are compared. Default: the most tuned."""
    strategy: str | None = None
    """The strategy under which optimizers and modes are compared. Default: the first."""
    intervals: Literal["anytime", "once"] = "anytime"
    """`anytime` intervals may be read after every seed. `once` is narrower, and holds only if you fixed the seeds
    beforehand."""
    study: Literal["auto", "poulos_2024", "none"] = "auto"
    """`poulos_2024` adds that study's figures and claims, and `none` leaves them out. `auto` adds them for T5 on that
    study's corpora."""

    def primary_metric(self, objective: str, metrics: Sequence[str], models: int) -> str:
        """Returns the metric that the verdicts and the answer rest on. Between several models, it is never the loss."""
        if models < 2:
            return self.metric or objective
        of_text = [name for name in metrics if name != "loss"]
        if not of_text:
            raise BadSpec("metrics", f"{LOSSES_DIFFER} List a metric of the text, such as chrf or rougeL.")
        if self.metric == "loss":
            raise BadSpec("report.metric", f"{LOSSES_DIFFER} Choose a metric of the text: {', '.join(of_text)}.")
        return self.metric or (objective if objective in of_text else of_text[0])

    def check(self, metrics: Sequence[str], modes: Sequence[str], strategies: Sequence[str]) -> None:
        """Refuses a name that the experiment doesn't have."""
        for key, valid in {"metric": metrics, "mode": modes, "strategy": strategies}.items():
            name = getattr(self, key)
            if name is not None and name not in valid:
                raise BadSpec(f"report.{key}", unknown(f"{key} of this experiment,", name, valid))
