"""The spec's `train` section."""

from typing import Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from raybench.errors import BadSpec
from raybench.spec.base import Section

STEADY_SCHEDULES = ("constant", "warmup")  # the others change the learning rate late in a training


class TrainConfig(Section):
    """The `train` section, which applies to every trial unless a search space varies one of its keys."""

    steps: NonNegativeInt | None = None
    epochs: float | None = Field(None, gt=0)
    batch_size: PositiveInt = 16
    evals: PositiveInt = 9
    schedule: str = "constant"
    warmup_steps: NonNegativeInt | None = None
    warmup_ratio: float | None = Field(None, ge=0, le=1)
    raise_by: float = Field(0.5, gt=0)
    raise_after: PositiveInt = 1
    clip: NonNegativeFloat | None = None
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    loss_on_padding: bool = False

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give steps or epochs, not both")
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise ValueError("give warmup_steps or warmup_ratio, not both")
        return self

    @property
    def depends_on_length(self) -> bool:
        """Whether the learning rate of a step may differ between a long training and a short one."""
        return self.schedule != "constant" or bool(self.warmup_ratio)

    def check_warmup(self, steps: int, key: str = "train.warmup_steps") -> None:
        """Raises BadSpec, blaming `key`, if the warm-up is longer than a training of `steps` steps."""
        if (self.warmup_steps or 0) > steps > 0:
            raise BadSpec(key, f"a training has only {steps} steps. Warm up for fewer.")
