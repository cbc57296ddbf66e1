"""Gives a worker what a training reads: its corpus, and the files that its recipe names.

A worker on the driver's machine uses `Inputs`. Any other uses `FetchedInputs`, which copies the files into its cache.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from raybench import cache, pretrained
from raybench.corpora import store
from raybench.corpora.dataset import Dataset
from raybench.digests import ABSENT, digest
from raybench.spec.metric import METRIC_PATH_OPTIONS
from raybench.spec.recipe import Recipe
from raybench.storage.stores import FileAccess

KIND = "inputs"  # the folder of the cache that holds the copies

_SETTINGS_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "spiece.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
# The models from which bert-score chooses by language, where the spec names none.
BERTSCORE_DEFAULTS = (
    "roberta-large",
    "bert-base-chinese",
    "dbmdz/bert-base-turkish-cased",
    "bert-base-multilingual-cased",
)
_UNUSED_SUFFIXES = (
    ".pt",
    ".pth",
    ".h5",
    ".msgpack",
    ".ot",
    ".onnx",
)  # large files beside the weights that are never read


class Inputs:
    """The inputs of a worker on the driver's machine, where every path in a recipe is valid as it is."""

    def __init__(self, datasets: Mapping[str, Dataset]) -> None:
        self._datasets = datasets  # by fingerprint

    def dataset(self, fingerprint: str) -> Dataset:
        return self._datasets[fingerprint]

    def localized(self, recipe: Recipe) -> Recipe:
        """Returns the recipe with paths that are valid on this machine."""
        return recipe

    def as_at_home(self, text: str) -> str:
        """Replaces this machine's paths in a text with the driver's, which undoes `localized`."""
        return text


class InputFiles(NamedTuple):
    """Lists the content of one file or folder on the driver."""

    key: str  # a digest of its files' paths, sizes and times
    name: str  # the last part of its path, which the copy keeps
    files: dict[str, str]  # the driver's path of each, by its path in the worker's cache


def input_files(recipes: Iterable[Recipe]) -> dict[str, InputFiles]:
    """Lists the files and folders that these recipes read, by the names that the recipes use for them.

    A model from the hub is included, so that all nodes have the same revision and need no token.
    """
    found: dict[str, Path | None] = {}
    for recipe in recipes:
        names = {*recipe.weights, *_bertscore_hub_models(recipe)}
        found |= {name: pretrained.cached_folder(name) for name in names - found.keys()}
        paths = [str(metric.options.get(key)) for metric in recipe.metrics for key in METRIC_PATH_OPTIONS]
        paths += [file.path for file in recipe.model.files.values()]
        found |= {path: Path(path) for path in paths if path not in found and Path(path).exists()}
    return {name: _list_files(path.absolute()) for name, path in found.items() if path}


def _bertscore_hub_models(recipe: Recipe) -> list[str]:
    """Returns the hub's models that the recipe's BERTScore may ask for. A worker fetches only those that it does."""
    for metric in recipe.metrics:
        if metric.name == "bertscore":
            stated = metric.options.get("model")
            names = [stated] if stated else BERTSCORE_DEFAULTS
            return [name for name in names if not Path(name).is_absolute()]
    return []


def settings_fingerprints(name: str) -> dict[str, str]:
    """Returns a digest, by file name, of each config and tokenizer file of a pretrained model."""
    folder = pretrained.cached_folder(name)
    files = [folder / file for file in _SETTINGS_FILES] if folder else []
    found = {file.name: digest(file.read_bytes().hex()) for file in files if file.is_file()}
    # Adding or deleting a template changes every prompt. The hub's cache gets one only with the vocabulary.
    if Path(name).is_dir() or found.keys() - {"config.json", "tokenizer_config.json"}:
        found.setdefault("chat_template.jinja", ABSENT)
    return found


def _list_files(path: Path) -> InputFiles:
    files = [file for file in path.iterdir() if file.suffix not in _UNUSED_SUFFIXES] if path.is_dir() else [path]
    if path.is_dir() and any(path.glob("model*.safetensors")):  # then these are never read
        files = [file for file in files if not file.match("pytorch_model*.bin")]
    stats = {file: file.stat() for file in sorted(files) if file.is_file()}
    key = digest([(str(file), stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()])
    return InputFiles(key, path.name, {file.relative_to(path.parent).as_posix(): str(file) for file in stats})


def corpus_files(datasets: Iterable[Dataset]) -> dict[str, str]:
    """Maps the name by which a worker asks for each file of these corpora to its path on the driver."""
    stores = {one for dataset in datasets for one in dataset.stores}
    return {f"{store.KIND}/{one.key}/{name}": str(one.folder / name) for one in stores for name in store.FILES}


def served_paths(found: Iterable[InputFiles]) -> dict[str, str]:
    """Maps the name by which a worker asks for each of these files to its path on the driver."""
    return {f"{KIND}/{entry.key}/{name}": path for entry in found for name, path in entry.files.items()}


class FetchedInputs(Inputs):
    """Copies each input from the driver into this machine's cache, unless it is there already."""

    def __init__(
        self, datasets: Mapping[str, Dataset], input_files: Mapping[str, InputFiles], driver: FileAccess
    ) -> None:
        super().__init__(datasets)
        self._input_files = input_files
        self._driver = driver
        self._paths: dict[str, str] = {}  # the path of each copy, by its name on the driver

    def _cached(self, kind: str, key: str, names: Iterable[str]) -> Path:
        return cache.built_once(kind, key, partial(self._copy, f"{kind}/{key}", names))

    def _copy(self, origin: str, names: Iterable[str], folder: Path) -> None:
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            self._driver.fetch(f"{origin}/{name}", folder / name)

    def dataset(self, fingerprint: str) -> Dataset:
        dataset = super().dataset(fingerprint)
        for one in dataset.stores:
            self._cached(store.KIND, one.key, store.FILES)
        return dataset

    def localized(self, recipe: Recipe) -> Recipe:
        if recipe.model.takes_any_key:  # it was unpickled before the user's code came
            recipe = Recipe.model_validate(recipe.model_dump())
        # These keep their names in the recipe, since BERTScore's layer and signature go by them.
        by_name = [name for name in _bertscore_hub_models(recipe) if name in self._input_files]
        pretrained.use_copies({name: partial(self._local_path, name) for name in by_name})
        if not self._input_files:
            return recipe
        document = recipe.model_dump()
        model = recipe.model
        if model.weights_name in self._input_files:  # the copy is of the revision that the driver has
            unset = dict.fromkeys(model.location_keys())
            document["model"] |= unset | {model.weights_key: self._local_path(model.weights_name)}
        path_keys = [(document["model"][key], "path") for key in recipe.model.files]
        for metric in document["metrics"]:
            path_keys += [(metric, key) for key in METRIC_PATH_OPTIONS if metric.get(key) not in by_name]
        for section, key in path_keys:
            if section.get(key) in self._input_files:
                section[key] = self._local_path(section[key])
        weights: dict[str, Any] = {self._paths.get(name, name): value for name, value in recipe.weights.items()}
        return Recipe.model_validate(document | {"weights": weights})

    def _local_path(self, name: str) -> str:
        if name not in self._paths:
            entry = self._input_files[name]
            self._paths[name] = str(self._cached(KIND, entry.key, entry.files) / entry.name)
        return self._paths[name]

    def as_at_home(self, text: str) -> str:
        for name, path in self._paths.items():
            text = text.replace(path, name)
        return text
