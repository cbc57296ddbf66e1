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
    tokenizer: dict[Literal["src_lang", "tgt_lang"], str] = Field(default_factory=dict)
    add_characters: bool = True
    clean_up_outputs: bool = False

    def model_class(self) -> type["Seq2Seq"]:
        # Late, so that reading a spec imports neither torch nor transformers.
        from raybench.models.families.t5.model import HuggingFaceSeq2Seq

        return HuggingFaceSeq2Seq
