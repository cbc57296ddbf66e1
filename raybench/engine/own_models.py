"""Loads a model family that is the user's own class, and tries it before any training."""

import inspect
import logging
import math
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ValidationError

from raybench.corpora.dataset import Dataset
from raybench.digests import digest
from raybench.errors import BadInput, BadSpec, RaybenchError, first_line, where_raised
from raybench.models import own
from raybench.models.config import ModelConfig
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.model_list import blamed_on_entry
from raybench.spec.validation_errors import explain
from raybench.user_code.fingerprint import fingerprint, local_modules
from raybench.user_code.loading import LOCAL_MODULES, load
from raybench.user_code.watchdog import call_with_timeout

_KEY = "model.class"
_SEE_MANUAL = "docs/extending.md has an example."

log = logging.getLogger(__name__)


def with_classes_loaded(spec: ExperimentSpec) -> ExperimentSpec:
    """Returns the spec with each model that is the user's class imported, and validated by that class."""
    models = {}
    for index, (name, model) in enumerate(spec.models.items()):
        with blamed_on_entry(index, name):
            models[name] = loaded(model, spec.resources.hang_after)
    return spec.model_copy(update={"models": models})


def loaded(config: ModelConfig, hang_after: float) -> ModelConfig:
    """Imports the class that a section names, and validates the section by it. Any other is returned as it is."""
    if not isinstance(config, own.OwnConfig):
        return config
    given = config.constructor
    if given is None:
        raise BadSpec(_KEY, "write file.py:Class or module:Class.")
    try:
        found = load(given, hang_after) if isinstance(given, str) else given
        with blamed(config):
            config_class, model_class = _config_and_model(found, given)
        # A notebook's fingerprint misses a config's defaults, which pydantic takes out of the class.
        defaults = [repr(field.default) for field in config_class.model_fields.values()]
        code = f"{model_class.__name__}@{digest(fingerprint(config_class), fingerprint(model_class), defaults)}"
    except ValueError as error:
        raise BadSpec(_KEY, f"{error}.") from None
    modules = local_modules([*config_class.__mro__, *model_class.__mro__])
    LOCAL_MODULES.update(modules)
    files = {_path_of(module): Path(str(module.__file__)).read_bytes() for module in modules.values()}
    own.LOADED[code] = own.OwnFamily(config_class, files)

    reference = config.model_dump(mode="json", include={"constructor"})
    try:
        return own.validate(config.model_dump(exclude_unset=True) | reference | {"code_fingerprint": code})
    except ValidationError as error:
        cause = explain(error)
        raise BadSpec(f"model.{cause.key}".rstrip("."), cause.problem) from None


def _config_and_model(found: object, given: object) -> tuple[type[ModelConfig], type]:
    """Returns a family's two classes, given either. A model's config is the one beside it that builds it."""
    from raybench.models.contract import Seq2Seq

    if not (isinstance(found, type) and issubclass(found, ModelConfig | Seq2Seq)):
        raise BadSpec(_KEY, f"{given} is neither a Seq2Seq, such as a FromScratch, nor its config. {_SEE_MANUAL}")
    candidates = [found] if issubclass(found, ModelConfig) else vars(inspect.getmodule(found)).values()
    configs = [each for each in candidates if isinstance(each, type) and issubclass(each, ModelConfig)]
    models = {
        each: each.model_construct(family=own.FAMILY).model_class() for each in configs if not inspect.isabstract(each)
    }
    matching = [(config, model) for config, model in models.items() if found in (config, model)]
    if len(matching) > 1:
        raise BadSpec(_KEY, f"several configs build {found.__name__}. Name one, such as {matching[0][0].__name__}.")
    if not matching or not (isinstance(matching[0][1], type) and issubclass(matching[0][1], Seq2Seq)):
        raise BadSpec(_KEY, f"{found.__name__} needs a config whose `model_class` returns the model. {_SEE_MANUAL}")
    return matching[0]


def _path_of(module: ModuleType) -> str:
    """Returns a module's file, below the folder that it was imported from."""
    file = Path(str(module.__file__))
    depth = module.__name__.count(".") + 1 + (file.name == "__init__.py")
    return Path(*file.parts[-depth:]).as_posix()


@contextmanager
def blamed(config: ModelConfig) -> Iterator[None]:
    """Turns an error of the user's own model into a BadSpec that says where in their code it arose."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, RaybenchError) or not isinstance(config, own.OwnConfig):
            raise
        problem = f"{config.description} fails{where_raised(error)} ({type(error).__name__}: {first_line(error)})."
        raise BadSpec(_KEY, problem) from None


def check(config: ModelConfig, dataset: Dataset, hang_after: float) -> None:
    """Refuses an own model that can't take a step, or whose results would be wrong."""
    if not isinstance(config, own.OwnConfig):
        return
    from raybench.models.probe import broken_promise
    from raybench.models.registry import create

    with blamed(config):
        what = f"Trying {config.description}"
        problem = call_with_timeout(lambda: broken_promise(create(config, dataset), dataset), what, hang_after)
    if problem:
        raise BadSpec(_KEY, f"{config.description} {problem}")


def saved_section(folder: Path, section: dict[str, Any], overrides: Collection[str]) -> dict[str, Any]:
    """Returns the `model` section of a saved model's card. The folder may be anybody's, so it can't name code to run.

    An own model is refused unless the overrides name its class, or this process has loaded that very code.
    """
    if section["family"] != own.FAMILY:
        return section
    if _KEY in overrides:
        return section | {"class": None, "code_fingerprint": ""}
    if section.get("code_fingerprint") in own.LOADED:
        return section
    where, _, name = str(section["class"]).rpartition(":")
    file = Path(where).name if where.endswith(".py") else f"{Path(where).name}.py"
    copy = folder / own.CODE_FOLDER / file
    reference = f"{copy if copy.is_file() else 'FILE.py'}:{name}"
    raise BadInput(
        f"the model in {folder} needs its own code, which raybench never runs just because a folder asks for it. "
        f"If you trust it, name it yourself: --set {shlex.quote(f'{_KEY}={reference}')}"
    )


def loaded_for_saved(config: ModelConfig, section: dict[str, Any]) -> ModelConfig:
    """Imports the class that the user has named for a saved model, whose card has `section`."""
    if not isinstance(config, own.UnloadedConfig):
        return config
    named = loaded(config, math.inf)
    if named.model_dump()["code_fingerprint"] != section.get("code_fingerprint"):
        log.warning(
            "%s is not the code that this model was trained with, so its outputs may differ.", config.constructor
        )
    return named
