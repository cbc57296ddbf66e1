"""The spec's `model` and `generate` sections. Each model family defines its own keys, in `raybench.models.families`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, SerializeAsAny
from pydantic_core import PydanticKnownError

from raybench.models import families
from raybench.models.config import ModelConfig
from raybench.spec.base import Section


def _as_its_family(section: Any) -> ModelConfig:
    if isinstance(section, ModelConfig):
        return section
    if not isinstance(section, dict):
        raise PydanticKnownError("dict_type")
    return families.validate(section)


# A field of this type is validated and written as the ModelConfig subclass that its `family` names.
Model = Annotated[SerializeAsAny[ModelConfig], BeforeValidator(_as_its_family)]

# The keys that only one method of decoding reads.
METHOD_KEYS = {"sample": ("temperature", "seed"), "beam": ("beam_width", "length_penalty", "coverage_penalty")}


class Generate(Section):
    """The `generate` section, which says how outputs are decoded."""

    method: Literal["greedy", "sample", "beam"] = "greedy"
    """`greedy`, `sample` or `beam`."""
    max_new_tokens: PositiveInt | None = None
    """The longest output. By default it is 1.25 times the longest target plus 4, or twice the source for most LSTM
    translation. Default: from the data."""
    min_new_tokens: NonNegativeInt = 0
    """No output ends before it has this many tokens."""
    no_repeat_ngram_size: NonNegativeInt = 0
    """No run of this many tokens occurs twice. Try 3 if summaries loop."""
    repetition_penalty: float = Field(1.0, gt=0)
    """Above 1, it makes tokens that have occurred less likely."""
    temperature: float = Field(1.0, gt=0)
    """Divides the logits, for `sample`."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the draws of `sample`."""
    beam_width: int = Field(10, gt=0, le=10_000)
    """The hypotheses that `beam` keeps."""
    length_penalty: float = Field(0.0, ge=0, le=20)
    """The α of Wu et al. 2016, for `beam`. Higher favours longer outputs."""
    coverage_penalty: NonNegativeFloat = 0.0
    """The β of Wu et al. 2016, for `beam`. It needs an LSTM with attention."""

    @property
    def width(self) -> int:
        """The number of hypotheses that are decoded at once for one source."""
        return self.beam_width if self.method == "beam" else 1

    @property
    def ignored_keys(self) -> dict[str, str]:
        """The keys that are set but that the chosen method doesn't read, each with the method that would."""
        stated = self.model_dump(exclude_defaults=True)
        return {
            key: method
            for method, keys in METHOD_KEYS.items()
            for key in keys
            if key in stated and method != self.method
        }
