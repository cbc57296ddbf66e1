"""The `model` section of the family `lstm`."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from raybench.models.config import FromScratchConfig, Impossible

if TYPE_CHECKING:
    from raybench.models.contract import Seq2Seq


class LstmConfig(FromScratchConfig):
    """Chooses among the models of the TensorFlow NMT tutorial (Luong, Brevdo and Zhao 2017)."""

    default_clip = 5.0
    units_key = "units"
    main_keys = ("units", "layers")
    format_1_defaults: ClassVar[dict[str, Any]] = {"vocabulary": "words"}

    family: Literal["lstm"] = "lstm"
    units: int = Field(256, gt=0, le=65536)
    """The width of the layers and embeddings."""
    layers: int = Field(2, gt=0, le=256)
    """The depth of the encoder, and of the decoder."""
    encoder: Literal["uni", "bi", "gnmt"] = "bi"
    """`uni`, `bi` or `gnmt`. `bi` needs an even number of layers."""
    attention: Literal["none", "luong", "scaled_luong", "bahdanau", "normed_bahdanau"] = "luong"
    """`none`, `luong`, `scaled_luong`, `bahdanau` or `normed_bahdanau`."""
    architecture: Literal["standard", "gnmt", "gnmt_v2"] = "standard"
    """The decoder: `standard`, `gnmt` or `gnmt_v2`."""
    residual: bool = False
    """Adds residual connections above the first layer. GNMT always has them."""
    reverse_source: bool = False
    """Reads each source backwards, which helps a model without attention."""
    dropout: float = Field(0.2, ge=0, lt=1)
    """The dropout on the input of every LSTM layer."""
    max_train_tokens: PositiveInt = 50
    """In translation, training pairs are cut to this length."""

    def model_class(self) -> type["Seq2Seq"]:
        from raybench.models.families.lstm.model import LstmSeq2Seq  # late, so that reading a spec imports no torch

        return LstmSeq2Seq

    def may_report_attention(self, searched_keys: Collection[str]) -> bool:
        return self.attention != "none" or "attention" in searched_keys

    @property
    def description(self) -> str:
        return "the LSTM"

    @model_validator(mode="after")
    def _can_exist(self) -> Self:
        if self.encoder == "bi" and self.layers % 2:
            raise Impossible(
                f"the bi encoder gives half its layers to each direction, so layers can't be {self.layers}. "
                "Use an even number, or `encoder: uni`"
            )
        if self.encoder == "gnmt" and self.layers < 2:
            raise Impossible(
                "the gnmt encoder has a forward layer above its bidirectional one, so layers can't be 1. "
                "Use 2 or more, or `encoder: uni`"
            )
        if self.architecture != "standard" and self.attention == "none":
            raise Impossible(
                f"the {self.architecture} architecture feeds attention to every layer, so attention can't be none. "
                "Choose an attention, or `architecture: standard`"
            )
        return self
