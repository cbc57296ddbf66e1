"""The spec's `model` and `generate` sections."""

import hashlib
import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from raybench.spec.base import Section, refuse_unknown


class Family(Section):
    default_clip: ClassVar[float] = 0.0
    # The values that results of format 1 were trained with by default, where today's default is another.
    format_1_defaults: ClassVar[dict[str, Any]] = {}

    max_source_tokens: int = Field(512, ge=4)
    max_target_tokens: int = Field(512, ge=4)


class T5(Family):
    """Any Hugging Face sequence-to-sequence model."""

    format_1_defaults: ClassVar[dict[str, Any]] = {"add_characters": False, "clean_up_outputs": True}

    family: Literal["t5"] = "t5"
    pretrained: str = "google-t5/t5-small"
    dropout: float | None = Field(None, ge=0, lt=1)
    tokenizer: dict[Literal["src_lang", "tgt_lang"], str] = Field(default_factory=dict)
    add_characters: bool = True
    clean_up_outputs: bool = False

    @field_validator("pretrained")
    @classmethod
    def _absolute_if_local(cls, name: str) -> str:
        path = Path(name).expanduser()  # workers run in another directory
        return str(path.absolute()) if name and os.path.isdir(path) else name  # noqa: PTH112 (it never raises)


class VocabularyFile(Section):
    """Written as a path. It is known by its content, so a changed file is never mixed with old results."""

    path: str
    fingerprint: str

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        value = value if isinstance(value, dict) else {"path": value}
        if "path" not in value or "fingerprint" in value:  # a recorded spec can be read without its files
            return value
        path = Path(str(value["path"])).expanduser().absolute()
        return value | {"path": str(path), "fingerprint": _fingerprint(_read(path))}

    def read(self) -> bytes:
        content = _read(Path(self.path))
        if _fingerprint(content) != self.fingerprint:
            raise ValueError(f"{self.path} has changed since this spec was recorded. Restore it, or give its path anew")
        return content


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(
            f"can't read {path}: {error.strerror}. Give a file with one token a line, or a SentencePiece .model"
        ) from None


def _fingerprint(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


VOCABULARY_FILES = ("source_vocabulary", "target_vocabulary")


class Impossible(ValueError):
    """Values that are each valid, but can't go together. A search draws again."""


class Lstm(Family):
    """The models of the TensorFlow NMT tutorial (Luong, Brevdo and Zhao 2017)."""

    default_clip: ClassVar[float] = 5.0
    format_1_defaults: ClassVar[dict[str, Any]] = {"vocabulary": "words"}

    family: Literal["lstm"] = "lstm"
    units: int = Field(256, gt=0, le=65536)
    layers: int = Field(2, gt=0, le=256)
    encoder: Literal["uni", "bi", "gnmt"] = "bi"
    attention: Literal["none", "luong", "scaled_luong", "bahdanau", "normed_bahdanau"] = "luong"
    architecture: Literal["standard", "gnmt", "gnmt_v2"] = "standard"
    residual: bool = False
    reverse_source: bool = False
    dropout: float = Field(0.2, ge=0, lt=1)
    vocabulary: Literal["words", "subwords"] = "subwords"
    vocabulary_size: int = Field(16000, ge=8)
    source_vocabulary: VocabularyFile | None = None
    target_vocabulary: VocabularyFile | None = None
    max_train_tokens: PositiveInt = 50

    @property
    def vocabulary_files(self) -> dict[str, VocabularyFile]:
        return {key: file for key in VOCABULARY_FILES if (file := getattr(self, key))}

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


# The keys that only one method of decoding reads.
METHOD_KEYS = {"sample": ("temperature", "seed"), "beam": ("beam_width", "length_penalty", "coverage_penalty")}


class Generate(Section):
    method: Literal["greedy", "sample", "beam"] = "greedy"
    max_new_tokens: PositiveInt | None = None
    temperature: float = Field(1.0, gt=0)
    seed: int = Field(0, ge=0, lt=2**32)
    beam_width: int = Field(10, gt=0, le=10_000)
    length_penalty: float = Field(0.0, ge=0, le=20)
    coverage_penalty: NonNegativeFloat = 0.0

    @property
    def width(self) -> int:
        """The most outputs that are under way for one source."""
        return self.beam_width if self.method == "beam" else 1

    @property
    def idle(self) -> dict[str, str]:
        """The keys that are set but that this method doesn't read, each with the method that would."""
        stated = self.model_dump(exclude_defaults=True)
        return {
            key: method
            for method, keys in METHOD_KEYS.items()
            for key in keys
            if key in stated and method != self.method
        }
