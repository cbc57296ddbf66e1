"""Base classes for a family's `model` section of the spec. Importing this imports no torch."""

import hashlib
import os
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, get_args

from pydantic import Field, ValidationInfo, field_validator, model_validator

from raybench.params import Value
from raybench.spec.base import Section, set_dotted

if TYPE_CHECKING:
    from raybench.models.contract import Seq2Seq

ALL_LINEAR = "all-linear"  # peft's word for every linear layer but the output layer


class Impossible(ValueError):
    """Raised by a config whose values are each valid, but can't go together. A search then draws again."""


class VocabularyFile(Section):
    """A file that a spec names by its path. Its content is fingerprinted, so an edit never mixes with old results."""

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
        """Returns the file's content. Raises ValueError if it no longer has the recorded fingerprint."""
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


class ModelConfig(Section):
    """A family's keys, and all that the rest of raybench may ask about a family without building its model.

    A subclass must declare `family: Literal["name"] = "name"` and implement `model_class`. Its other fields become
    keys of the spec, and can be searched. The class variables below name keys without their `model.` prefix.
    """

    same_family_as: ClassVar[str | None] = None  # the family's first name, if this config only gives it another
    takes_any_key: ClassVar[bool] = False  # it stands for a user's class that has not been imported
    default_clip: ClassVar[float] = 0.0  # the default of `train.clip`, where 0 means no clipping
    takes_task_prefix: ClassVar[bool] = False  # whether sources get a prefix such as "summarize: "
    decoder_reads_source: ClassVar[bool] = False  # so the source counts as text that an output may not repeat
    studies: ClassVar[tuple[str, ...]] = ()  # the values of `report.study` whose published scores are of this family

    weights_key: ClassVar[str | None] = None  # names the pretrained weights, as a hub name or a folder
    units_key: ClassVar[str | None] = None  # the hidden size, by which a prior for training from scratch is moved
    file_keys: ClassVar[tuple[str, ...]] = ()  # each holds a VocabularyFile or None
    unsearchable_keys: ClassVar[tuple[str, ...]] = ()  # besides `family` and the file keys
    loss_changing_keys: ClassVar[tuple[str, ...]] = ("max_target_tokens",)  # decide which tokens the loss covers
    inference_keys: ClassVar[tuple[str, ...]] = ()  # may be changed when a saved model is used
    main_keys: ClassVar[tuple[str, ...]] = ()  # written out by `raybench init`
    # The values that results of format 1 were trained with by default, where today's default is another.
    format_1_defaults: ClassVar[dict[str, Any]] = {}

    max_source_tokens: int = Field(512, ge=4)
    """Longer sources are cut. For a causal model, this counts the whole prompt."""
    max_target_tokens: int = Field(512, ge=4)
    """Longer targets are cut. Outputs are still scored against whole references."""
    family: str
    """`lstm`, `t5` or `causal`. `seq2seq` is another name for `t5`. Default: `lstm`; `t5` with `pretrained`."""

    @abstractmethod
    def model_class(self) -> type["Seq2Seq"]:
        """Returns the class of the family's model."""

    def may_report_attention(self, searched_keys: Collection[str]) -> bool:
        """Tells whether any trial's `Stepper` may return attention weights, which the coverage penalty needs."""
        return False

    @property
    def stored_family(self) -> str:
        """The name of the family in stored keys and in comparisons, whichever of its names the spec has."""
        return self.same_family_as or self.family

    @property
    def weights_name(self) -> str:
        """The hub name or folder of the pretrained weights. It is empty for a model that is trained from scratch."""
        return str(getattr(self, self.weights_key)) if self.weights_key else ""

    @property
    def adapter(self) -> "Lora | None":
        """The LoRA adapter, if that is all that is trained."""
        return None

    @property
    def reads_system_messages(self) -> bool:
        """Whether the system messages of a corpus of chats are part of the model's input."""
        return False

    @property
    def description(self) -> str:
        """What a message calls the model."""
        return self.weights_name or f"the {self.family} model"

    @property
    def files(self) -> dict[str, VocabularyFile]:
        """The files that this config names, by key."""
        return {key: getattr(self, key) for key in self.file_keys if getattr(self, key)}

    @classmethod
    def location_keys(cls) -> list[str]:
        """Returns the keys that say where the pretrained weights are. Results go by the weights' fingerprint."""
        return [cls.weights_key] if cls.weights_key else []

    @classmethod
    def fixed_keys(cls) -> list[str]:
        """Returns the keys that must be the same for all trials."""
        return ["family", *cls.file_keys, *cls.unsearchable_keys]

    @classmethod
    def searchable_keys(cls) -> list[str]:
        """Returns the keys that a search may vary. A key of a nested section is dotted, as in `lora.rank`."""
        return list(_dotted_keys(cls, skip=cls.fixed_keys()))

    def with_values(self, values: Mapping[str, Value]) -> Self:
        """Returns a validated copy in which these searchable keys have new values."""
        document = self.model_dump()
        for key, value in values.items():
            set_dotted(document, key, value)
        return self.model_validate(document)

    def identity(self) -> dict[str, Any]:
        """Returns what goes into a training's stored key, with no paths. Changing its form would orphan results.

        A key is left out at its first default, so that neither a new key nor a new default changes a stored key.
        """
        left_out = {*self.format_1_defaults, *self.location_keys()}
        identity = self.model_dump(mode="json", exclude_defaults=True, exclude=left_out)
        for key, first_default in self.format_1_defaults.items():
            if getattr(self, key) != first_default:
                identity[key] = getattr(self, key)
        return identity | {key: file.fingerprint for key, file in self.files.items()}

    def without_paths(self) -> dict[str, Any]:
        """Returns the keys as JSON values, less those that only say where the weights and files are."""
        document = self.model_dump(mode="json", exclude=set(self.location_keys()))
        for key in self.files:
            del document[key]["path"]
        return document | {"family": self.stored_family}


def _dotted_keys(section: type[Section], skip: Collection[str], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        key = prefix + name
        if key in skip:
            continue
        kinds = [field.annotation, *get_args(field.annotation)]  # the section may be optional
        nested = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
        if nested:
            yield from _dotted_keys(nested[0], skip, f"{key}.")
        else:
            yield key


class FromScratchConfig(ModelConfig):
    """The keys of a `FromScratch` model, which learns a vocabulary for each side or reads it from a file."""

    file_keys = ("source_vocabulary", "target_vocabulary")
    loss_changing_keys = ("vocabulary", "vocabulary_size", "max_target_tokens")

    vocabulary: Literal["words", "subwords"] = "subwords"
    """`subwords` or `words`."""
    vocabulary_size: int = Field(16000, ge=8)
    """The most tokens on each side, with the four special ones."""
    source_vocabulary: VocabularyFile | None = None
    """A file of tokens, one a line, or a SentencePiece `.model`, to use instead."""
    target_vocabulary: VocabularyFile | None = None
    """The same for the target side."""


class Lora(Section):
    """The `model.lora` section. An adapted layer computes `W x + (alpha / rank) B A dropout(x)`."""

    rank: int = Field(16, ge=1, le=4096)
    """The adapter's rank, which peft calls `r`."""
    alpha: float = Field(32.0, gt=0)
    """The adapter's output is scaled by `alpha / rank`."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The dropout on the adapter's input."""
    modules: str = ALL_LINEAR  # names are sorted and joined by commas: one value, so that it can be searched
    """The layers to adapt, by the ends of their names, such as `[q, v]`."""

    @field_validator("modules", mode="before")
    @classmethod
    def _one_spelling(cls, modules: Any) -> str:
        listed = modules if isinstance(modules, list | tuple) else [modules]
        if not all(isinstance(item, str) for item in listed):
            raise ValueError(f"give {ALL_LINEAR}, or layers' names such as [q_proj, v_proj], not {modules!r}")
        names = {name.strip() for item in listed for name in item.split(",")} - {""}
        if not names or (ALL_LINEAR in names and len(names) > 1):
            raise ValueError(f"give either {ALL_LINEAR}, or layers' names such as [q_proj, v_proj]")
        return ",".join(sorted(names))


class FromPretrainedConfig(ModelConfig):
    """The keys of a `FromPretrained` model, which fine-tunes a Hugging Face model, whole or through an adapter."""

    weights_key = "pretrained"
    main_keys = ("pretrained",)

    pretrained: str
    """A Hugging Face model, by name or folder."""
    revision: str | None = None
    """Pins a hub model to a commit, tag or branch. Default: `main`."""
    lora: Lora | None = None
    """Trains only a LoRA adapter. Give `true`, or its keys."""

    @property
    def weights_name(self) -> str:
        """A pinned model is `name@revision`, which the functions of `raybench.pretrained` take."""
        return f"{self.pretrained}@{self.revision}" if self.revision else self.pretrained

    @property
    def adapter(self) -> Lora | None:
        return self.lora

    @classmethod
    def location_keys(cls) -> list[str]:
        return ["pretrained", "revision"]

    @classmethod
    def fixed_keys(cls) -> list[str]:
        return [*super().fixed_keys(), "revision"]

    @model_validator(mode="before")
    @classmethod
    def _lora_as_a_switch(cls, section: Any) -> Any:
        if isinstance(section, dict) and isinstance(section.get("lora"), bool):
            return section | {"lora": {} if section["lora"] else None}
        return section

    @field_validator("pretrained")
    @classmethod
    def _absolute_if_local(cls, name: str) -> str:
        path = Path(name).expanduser()  # workers run in another directory
        return str(path.absolute()) if name and os.path.isdir(path) else name  # noqa: PTH112 (it never raises)

    @field_validator("revision", mode="before")
    @classmethod
    def _of_a_hub_model(cls, revision: Any, info: ValidationInfo) -> Any:
        if isinstance(revision, int | float):  # YAML has already made 1.1 of 1.10
            raise ValueError("this reads as a number. Put it in quotes")
        if revision and Path(info.data.get("pretrained", "")).is_absolute():
            raise ValueError("only a model on the hub has revisions, and model.pretrained is a folder. Remove this")
        return revision or None
