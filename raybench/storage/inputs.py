"""What a training reads: its corpus, and the files that its recipe names. A worker may lack the driver's disk."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from raybench import cache, pretrained
from raybench.corpora import store
from raybench.corpora.dataset import Dataset
from raybench.digests import digest
from raybench.spec.model import Lstm
from raybench.spec.recipe import Recipe
from raybench.storage.stores import FileAccess

KIND = "inputs"  # in the cache

_SETTINGS = ("config.json", "tokenizer.json", "tokenizer_config.json", "spiece.model", "vocab.json", "merges.txt")
_METRIC_FILES = ("model", "evaluate")
# The models from which bert-score chooses by language, where the spec names none.
BERTSCORE_DEFAULTS = (
    "roberta-large",
    "bert-base-chinese",
    "dbmdz/bert-base-turkish-cased",
    "bert-base-multilingual-cased",
)
_TRAINERS_LEFTOVERS = (".pt", ".pth", ".h5", ".msgpack", ".ot", ".onnx")  # beside a model's weights, and large


class Inputs:
    """On the driver's machine, where every path holds."""

    def __init__(self, datasets: Mapping[str, Dataset]) -> None:
        self._datasets = datasets  # by fingerprint

    def dataset(self, fingerprint: str) -> Dataset:
        return self._datasets[fingerprint]

    def localized(self, recipe: Recipe) -> Recipe:
        return recipe

    def as_at_home(self, text: str) -> str:
        """Undoes `localized` in a text."""
        return text


class InputFiles(NamedTuple):
    """A file or a folder of the driver's."""

    key: str
    name: str  # its last part, which it keeps
    files: dict[str, str]  # the driver's path of each, by its path in the worker's cache


def input_files(recipes: Iterable[Recipe]) -> dict[str, InputFiles]:
    """By what the recipes call them. A hub's model goes too: then all nodes have one revision, and need no token."""
    found: dict[str, Path | None] = {}
    for recipe in recipes:
        names = {*recipe.weights, *_bertscore_hub_models(recipe)}
        found |= {name: pretrained.cached_folder(name) for name in names - found.keys()}
        paths = [str(metric.options.get(key)) for metric in recipe.metrics for key in _METRIC_FILES]
        paths += (
            [file.path for file in recipe.model.vocabulary_files.values()] if isinstance(recipe.model, Lstm) else []
        )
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
    """Of the files beside a pretrained model's weights that decide what it computes."""
    folder = pretrained.cached_folder(name)
    files = [folder / file for file in _SETTINGS] if folder else []
    return {f"pretrained model's {file.name}": digest(file.read_bytes().hex()) for file in files if file.is_file()}


def _list_files(path: Path) -> InputFiles:
    files = [file for file in path.iterdir() if file.suffix not in _TRAINERS_LEFTOVERS] if path.is_dir() else [path]
    if path.is_dir() and any(path.glob("model*.safetensors")):  # then these are never read
        files = [file for file in files if not file.match("pytorch_model*.bin")]
    stats = {file: file.stat() for file in sorted(files) if file.is_file()}
    key = digest([(str(file), stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()])
    return InputFiles(key, path.name, {file.relative_to(path.parent).as_posix(): str(file) for file in stats})


def corpus_files(datasets: Iterable[Dataset]) -> dict[str, str]:
    """The driver's path of each, by the name that a worker asks for."""
    stores = {one for dataset in datasets for one in dataset.stores}
    return {f"{store.KIND}/{one.key}/{name}": str(one.folder / name) for one in stores for name in store.FILES}


def served_paths(found: Iterable[InputFiles]) -> dict[str, str]:
    return {f"{KIND}/{parcel.key}/{name}": path for parcel in found for name, path in parcel.files.items()}


class FetchedInputs(Inputs):
    """Copies each input from the driver into this machine's cache, unless it is there already."""

    def __init__(
        self, datasets: Mapping[str, Dataset], input_files: Mapping[str, InputFiles], driver: FileAccess
    ) -> None:
        super().__init__(datasets)
        self._parcels, self._driver = input_files, driver
        self._paths: dict[str, str] = {}  # here, by the name at home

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
        # These keep their names in the recipe, since BERTScore's layer and signature go by them.
        by_name = [name for name in _bertscore_hub_models(recipe) if name in self._parcels]
        pretrained.use_copies({name: partial(self._here, name) for name in by_name})
        if not self._parcels:
            return recipe
        document = recipe.model_dump()
        model = document["model"]
        places = [(model, "pretrained"), *((file, "path") for file in model.values() if isinstance(file, dict))]
        places += [
            (metric, key) for metric in document["metrics"] for key in _METRIC_FILES if metric.get(key) not in by_name
        ]
        for section, key in places:
            if section.get(key) in self._parcels:
                section[key] = self._here(section[key])
        weights: dict[str, Any] = {self._paths.get(name, name): value for name, value in recipe.weights.items()}
        return Recipe.model_validate(document | {"weights": weights})

    def _here(self, name: str) -> str:
        if name not in self._paths:
            parcel = self._parcels[name]
            self._paths[name] = str(self._cached(KIND, parcel.key, parcel.files) / parcel.name)
        return self._paths[name]

    def as_at_home(self, text: str) -> str:
        for name, path in self._paths.items():
            text = text.replace(path, name)
        return text
