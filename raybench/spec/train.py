"""The spec's `train` section."""

from typing import Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from raybench.errors import BadSpec
from raybench.spec.base import Section

STEADY_SCHEDULES = ("constant", "warmup")  # the others change the learning rate late in a training


class TrainConfig(Section):
    """The `train` section, which applies to every trial unless a search space varies one of its keys."""

    steps: NonNegativeInt | None = None
    """The length of a full training, in place of `epochs`. With 0, `raybench train` only scores."""
    epochs: float | None = Field(None, gt=0)
    """The length of a full training, in passes over the data. Default: 3."""
    batch_size: PositiveInt = 16
    """The pairs in each step, over all workers."""
    evals: PositiveInt = 9
    """How many evenly spaced evaluations a full training has."""
    schedule: str = "constant"
    """How the learning rate changes during a training."""
    warmup_steps: NonNegativeInt | None = None
    """The learning rate rises linearly over this many steps. Default: the schedule's."""
    warmup_ratio: float | None = Field(None, ge=0, le=1)
    """The warm-up as a share of the training, in place of `warmup_steps`."""
    raise_by: float = Field(0.5, gt=0)
    """`raise_on_plateau` adds this multiple of the first learning rate."""
    raise_after: PositiveInt = 1
    """`raise_on_plateau` waits for this many evaluations without a better loss."""
    clip: NonNegativeFloat | None = None
    """The largest norm of the gradient. 0 turns clipping off. Default: `lstm` 5, `causal` 1, else 0."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """Applies to the training loss only."""
    loss_on_padding: bool = False
    """Counts padding in the loss. Use it only to reproduce Poulos 2024."""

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
