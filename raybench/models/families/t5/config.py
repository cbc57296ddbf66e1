"""The `model` section of the family `t5`."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field

from raybench.models.config import FromPretrainedConfig

if TYPE_CHECKING:
    from raybench.models.contract import Seq2Seq


class HuggingFaceConfig(FromPretrainedConfig):
    """Names a Hugging Face sequence-to-sequence model, and says how it is adapted to a corpus."""

    takes_task_prefix = True
    studies = ("poulos_2024",)
    unsearchable_keys = ("tokenizer",)
    inference_keys = ("clean_up_outputs",)
    format_1_defaults: ClassVar[dict[str, Any]] = {"add_characters": False, "clean_up_outputs": True}

    family: Literal["t5"] = "t5"
    pretrained: str = "google-t5/t5-small"
    dropout: float | None = Field(None, ge=0, lt=1)
    """The dropout rate. Default: the model's own."""
    tokenizer: dict[Literal["src_lang", "tgt_lang"], str] = Field(default_factory=dict)
    """The `src_lang` and `tgt_lang` of a multilingual model, in its own codes. Default: by the languages."""
    add_characters: bool = True
    """Adds the training split's characters that the vocabulary lacks."""
    clean_up_outputs: bool = False
    """Drops unknown tokens, and T5's spaces before punctuation, to reproduce results that were made that way."""

    def model_class(self) -> type["Seq2Seq"]:
        # Late, so that reading a spec imports neither torch nor transformers.
        from raybench.models.families.t5.model import HuggingFaceSeq2Seq

        return HuggingFaceSeq2Seq
