"""The model families. Each module or package in this folder is one, and its name is the spec's `model.family`.

It must hold a `ModelConfig` subclass whose `family` is that name. A family is imported only when a spec names it.
A section with `class` is of the user's own family: see `raybench.models.own`.
"""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from raybench.errors import BadSpec, unknown
from raybench.models import own
from raybench.models.config import ModelConfig

OWN = own.FAMILY
DEFAULT = "lstm"
DEFAULT_PRETRAINED = "t5"  # for a section that names pretrained weights and no family


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]


def config_class(name: object) -> type[ModelConfig]:
    """Imports a family, and returns its config's class. Raises BadSpec for an unknown name."""
    if not isinstance(name, str):
        raise BadSpec("model.family", unknown("family", name, names()))
    return own.UnloadedConfig if name == OWN else _import_config_class(name)


@functools.cache  # every trial's recipe is validated anew
def _import_config_class(name: str) -> type[ModelConfig]:
    if name not in names():
        raise BadSpec("model.family", unknown("family", name, names()))
    module = importlib.import_module(f"{__name__}.{name}")
    for value in vars(module).values():
        if isinstance(value, type) and issubclass(value, ModelConfig) and value.model_fields["family"].default == name:
            return value
    raise BadSpec(
        "model.family", f'{module.__file__} needs a ModelConfig subclass with `family: Literal["{name}"] = "{name}"`.'
    )


def family_of(section: Mapping[str, Any]) -> Any:
    """Returns the family that an unvalidated `model` section states or implies."""
    if "class" in section:
        return section.get("family", OWN)
    return section.get("family", DEFAULT_PRETRAINED if "pretrained" in section else DEFAULT)


def changes_family(section: Mapping[str, Any], key: str, value: object) -> bool:
    """Tells whether setting a key of an unvalidated `model` section moves it to another family."""
    family = family_of(section)
    if key == "family":
        return bool(_first_name(value) != _first_name(family))
    if key == "class" or family == OWN:
        return bool(family != OWN)
    return key == "pretrained" and (family not in names() or key not in config_class(family).valid_keys())


def _first_name(family: object) -> object:
    return (config_class(family).same_family_as or family) if family in names() else family


def validate(section: dict[str, Any]) -> ModelConfig:
    """Returns a `model` section as the config class of its family."""
    family = family_of(section)
    if family == OWN:
        return own.validate(section)
    if "class" in section:
        raise BadSpec("model.family", "a model with `class` is a family of its own. Remove one of the two keys.")
    return config_class(family).model_validate({"family": family} | section)
