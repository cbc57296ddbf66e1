"""The spec's `report` section. docs/report.md says what each key means."""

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
    margin: float | None = Field(None, gt=0)
    mode: Mode | None = None
    strategy: str | None = None
    intervals: Literal["anytime", "once"] = "anytime"
    study: Literal["auto", "poulos_2024", "none"] = "auto"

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
