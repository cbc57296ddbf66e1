"""The `model` section of the family `causal`."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, field_validator

from raybench.models.config import FromPretrainedConfig
from raybench.models.families.causal import templates

if TYPE_CHECKING:
    from raybench.models.contract import Seq2Seq


class CausalConfig(FromPretrainedConfig):
    """Names a causal language model, and says how a source becomes its prompt."""

    default_clip = 1.0  # as in transformers' Trainer
    decoder_reads_source = True
    loss_changing_keys = ("max_target_tokens", "chat_template")
    inference_keys = ("system",)

    family: Literal["causal"] = "causal"
    pretrained: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    dropout: float | None = Field(None, ge=0, lt=1)
    """The dropout rate. Default: the model's own."""
    prompt: str | None = None
    """A template with `{source}`, and optionally `{source_language}` and `{target_language}`. Default: by the task."""
    system: str | None = None
    """The system message. An empty string gives none. Default: the corpus's."""
    chat_template: bool = True
    """Uses the tokenizer's chat template, if it has one."""

    def model_class(self) -> type["Seq2Seq"]:
        # Late, so that reading a spec imports neither torch nor transformers.
        from raybench.models.families.causal.model import CausalModel

        return CausalModel

    @property
    def reads_system_messages(self) -> bool:
        return self.system is None

    @field_validator("prompt", mode="before")
    @classmethod
    def _is_a_template(cls, prompt: Any) -> Any:
        if isinstance(prompt, dict):
            raise ValueError("put the prompt in quotes, or YAML reads its braces or its colon as a mapping")
        if isinstance(prompt, str):
            templates.fields_of(prompt)
        return prompt
