"""The spec's `model`, which is one section or a list of named ones."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializerFunctionWrapHandler, TypeAdapter, ValidationError, WrapSerializer

from raybench.errors import BadSpec
from raybench.models.config import ModelConfig
from raybench.spec.data import NAME
from raybench.spec.model import Model
from raybench.spec.validation_errors import explain

UNNAMED = ""  # the name of a spec's one model
MOST_MODELS = 20

_MODEL: TypeAdapter[ModelConfig] = TypeAdapter(Model)


@contextmanager
def blamed_on_entry(index: int, name: str) -> Iterator[None]:
    """Makes a BadSpec that is raised in the block say which of the listed models it is about."""
    try:
        yield
    except BadSpec as error:
        section, dot, rest = error.key.partition(".")
        if name and section == "model":
            raise BadSpec(f"model.{index}{dot}{rest}", error.problem) from None
        raise


def _by_name(value: Any) -> dict[str, ModelConfig]:
    if not isinstance(value, list | tuple) and not (isinstance(value, dict) and "name" in value):
        return {UNNAMED: _MODEL.validate_python(value)}
    entries = [value] if isinstance(value, dict) else value
    if not 1 <= len(entries) <= MOST_MODELS:
        raise BadSpec("model", f"list 1 to {MOST_MODELS} models, not {len(entries)}.")
    models: dict[str, ModelConfig] = {}
    for index, entry in enumerate(entries):
        name = _name_of(entry, f"model.{index}")
        if name.lower() in map(str.lower, models):
            raise BadSpec(f"model.{index}.name", f"two models are called {name}. Give each its own name.")
        with blamed_on_entry(index, name):
            models[name] = _validated({key: item for key, item in entry.items() if key != "name"})
        twins = [other for other, model in models.items() if other != name and model == models[name]]
        if twins:
            raise BadSpec(f"model.{index}", f"{name} is the same model as {twins[0]}. Change or remove one.")
    return models


def _name_of(entry: Any, where: str) -> str:
    if not isinstance(entry, dict) or entry.get("name") is None:
        example = "{name: t5, pretrained: google-t5/t5-small}"
        raise BadSpec(where, f"each model of a list is a mapping with a name, such as {example}.")
    name = entry["name"]
    if type(name) not in (str, int, float) or not re.fullmatch(NAME, str(name)):
        problem = f"{name!r} can't be a name. Use up to 80 letters, digits, spaces and . _ + -"
        hint = ". A hub's name for it goes in `pretrained`." if "/" in str(name) else ""
        raise BadSpec(f"{where}.name", problem + hint)
    return str(name)


def _validated(section: dict[str, Any]) -> ModelConfig:
    try:
        return _MODEL.validate_python(section)
    except ValidationError as error:
        cause = explain(error)
        raise BadSpec(f"model.{cause.key}".rstrip("."), cause.problem) from None


def as_written(sections: dict[str, Any]) -> Any:
    """Turns dumped sections, by name, into what a spec has under `model`."""
    if UNNAMED in sections:
        return sections[UNNAMED]
    return [{"name": name} | section for name, section in sections.items()]


def _serialized(models: dict[str, ModelConfig], serialize: SerializerFunctionWrapHandler) -> Any:
    return as_written(serialize(models))


Models = Annotated[dict[str, Model], BeforeValidator(_by_name), WrapSerializer(_serialized)]


def has_key(model: ModelConfig, key: str) -> bool:
    """Tells whether a model has this dotted key. One without a `lora` section has no `lora.rank`."""
    if model.takes_any_key:
        return True
    section: Any = model
    for name in key.split("."):
        if name not in getattr(type(section), "model_fields", ()):
            return False
        section = getattr(section, name)
    return True
