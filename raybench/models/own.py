"""The `model` section of a family that is the user's own class. Importing this imports no torch.

Reading a spec never imports the class, so its section is at first an `UnloadedConfig`, which takes any key. Running
the spec loads the class. From then on, a section with that code's fingerprint is validated by the user's config.
"""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, model_validator

from raybench.errors import BadSpec
from raybench.models.config import FromPretrainedConfig, FromScratchConfig, ModelConfig
from raybench.spec.classes import ClassReference

if TYPE_CHECKING:
    from raybench.models.contract import Seq2Seq

FAMILY = "own"
CODE_FOLDER = "code"  # within a saved model's


class OwnFamily(NamedTuple):
    """A user's config class, with the content of each file of its code, by a relative path."""

    config_class: type[ModelConfig]
    files: dict[str, bytes]


LOADED: dict[str, OwnFamily] = {}  # by `code_fingerprint`


class OwnConfig(ModelConfig):
    """The keys that raybench adds to those of the user's config."""

    family: Literal["own"] = "own"
    constructor: ClassReference = Field(alias="class")
    """Your own model, as `file.py:Class` or `module:Class`, in place of `family`."""
    code_fingerprint: str = ""
    """raybench records your code's fingerprint here, whatever the spec says."""

    @property
    def description(self) -> str:
        name = self.constructor.__name__ if isinstance(self.constructor, type) else str(self.constructor)
        return f"the model {name.rpartition(':')[2]}"

    @classmethod
    def fixed_keys(cls) -> list[str]:
        return [*super().fixed_keys(), "class", "constructor", "code_fingerprint"]

    def identity(self) -> dict[str, Any]:
        return {key: value for key, value in super().identity().items() if key != "class"}

    def without_paths(self) -> dict[str, Any]:
        """Gives the same whether the class is loaded or not, so it knows a file's key by its value."""
        document = self.model_dump(mode="json", exclude={"constructor", *FromPretrainedConfig.location_keys()})
        for value in document.values():
            if isinstance(value, dict) and "fingerprint" in value:
                value.pop("path", None)
        return document

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets a process that lacks the user's code pass the section on."""
        return validate, (self.model_dump(),)


class UnloadedConfig(OwnConfig):
    """A section whose class has not been imported."""

    model_config = ConfigDict(extra="allow")

    takes_any_key = True
    inference_keys = ("class",)
    # A spec's file anchors the paths under these keys, which the class may have inherited.
    file_keys = FromScratchConfig.file_keys
    weights_key = "pretrained"

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        return value

    @property
    def weights_name(self) -> str:
        return str(getattr(self, "pretrained", ""))

    @property
    def files(self) -> dict[str, Any]:
        return {}

    def model_class(self) -> type["Seq2Seq"]:
        raise BadSpec("model.class", f"the code of {self.description} has not been loaded.")


def validate(section: Mapping[str, Any]) -> OwnConfig:
    """Returns the section as the user's config if this process has loaded its code, and otherwise unloaded."""
    family = LOADED.get(str(section.get("code_fingerprint")))
    return (_with_own_keys(family.config_class) if family else UnloadedConfig).model_validate(section)


@functools.cache
def _with_own_keys(config_class: type[ModelConfig]) -> type[OwnConfig]:
    namespace = {"__module__": __name__, "model_config": config_class.model_config}
    return type(config_class.__name__, (OwnConfig, config_class), namespace)
