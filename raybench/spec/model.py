"""The spec's `model` and `generate` sections."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from raybench.spec.base import Section, refuse_unknown


class Family(Section):
    default_clip: ClassVar[float] = 0.0

    max_source_tokens: int = Field(512, ge=4)
    max_target_tokens: int = Field(512, ge=4)


class T5(Family):
    """Any Hugging Face sequence-to-sequence model."""

    family: Literal["t5"] = "t5"
    pretrained: str = "google-t5/t5-small"
    dropout: float | None = Field(None, ge=0, lt=1)
    tokenizer: dict[Literal["src_lang", "tgt_lang"], str] = Field(default_factory=dict)

    @field_validator("pretrained")
    @classmethod
    def _absolute_if_local(cls, name: str) -> str:
        path = Path(name).expanduser()  # workers run in another directory
        return str(path.absolute()) if name and os.path.isdir(path) else name  # noqa: PTH112 (it never raises)


class Lstm(Family):
    """The attention model of the TensorFlow NMT tutorial (Luong, Brevdo and Zhao 2017)."""

    default_clip: ClassVar[float] = 5.0

    family: Literal["lstm"] = "lstm"
    units: int = Field(256, gt=0, le=65536)
    layers: int = Field(2, gt=0, le=256)
    encoder: Literal["uni", "bi"] = "bi"
    attention: Literal["luong", "scaled_luong"] = "luong"
    architecture: Literal["standard"] = "standard"
    dropout: float = Field(0.2, ge=0, lt=1)
    vocabulary_size: int = Field(16000, ge=8)
    max_train_tokens: PositiveInt = 50

    @model_validator(mode="after")
    def _can_exist(self) -> Self:
        if self.encoder == "bi" and self.layers % 2:
            raise ValueError(
                f"the bi encoder gives half its layers to each direction, so layers can't be {self.layers}. "
                "Use an even number, or `encoder: uni`"
            )
        return self


FAMILIES: dict[str, type[Family]] = {"t5": T5, "lstm": Lstm}


def family_of(section: dict[str, Any]) -> Any:
    return section.get("family", "t5" if "pretrained" in section else "lstm")


def _with_family(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    family = family_of(value)
    if not isinstance(family, str) or family not in FAMILIES:
        raise refuse_unknown("family", family, FAMILIES, at="family")
    return {"family": family} | value


Model = Annotated[T5 | Lstm, Field(discriminator="family"), BeforeValidator(_with_family)]


class Generate(Section):
    method: Literal["greedy"] = "greedy"
    max_new_tokens: PositiveInt | None = None
