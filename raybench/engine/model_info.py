"""Loads the spec's models once, before Ray starts: that downloads them, proves them, and gives their sizes."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from pydantic import ValidationError

from raybench.corpora.dataset import Dataset
from raybench.engine.spaces import OptimizerEntry
from raybench.spec.base import Value
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.model import T5, Model
from raybench.spec.space import Range, Space


class ModelInfo(NamedTuple):
    sizes: dict[str, int]  # the bytes of the largest model that a trial may have, by dataset
    fingerprints: dict[str, str]  # of the pretrained weights, by their name


def inspect_models(
    spec: ExperimentSpec,
    datasets: Mapping[tuple[str, int], Dataset],
    optimizers: list[OptimizerEntry],
    *,
    weights: bool,
) -> ModelInfo:
    from raybench.models.registry import create

    def size(model: Model, dataset: Dataset) -> int:
        return 4 * sum(parameter.numel() for parameter in create(model, dataset, weights=False).parameters())

    found = ModelInfo({}, {})
    searched = optimizers if "full" in spec.modes else []
    models = [spec.model, *(model for optimizer in searched for model in _large(spec.model, optimizer.whole_space))]
    models = list({model.model_dump_json(): model for model in models}.values())

    for (name, seed), dataset in datasets.items():
        if seed == spec.seeds[0]:
            found.sizes[name] = max(size(model, dataset) for model in models)
            for model in models:
                if weights and isinstance(model, T5) and model.pretrained not in found.fingerprints:
                    found.fingerprints[model.pretrained] = create(model, dataset).fingerprint()
    return found


def _large(model: Model, space: Space) -> Iterator[Model]:
    """The space's largest model is among these: every choice, with each number at its highest that can exist."""

    def highest(values: Range) -> list[Value]:
        if values.scale == "choice":
            return values.values
        return [values.bounds[1], values.bounds[1] - 1] if values.scale == "int" else [values.bounds[1]]

    axes = {key.removeprefix("model."): highest(values) for key, values in space.items() if key.startswith("model.")}
    for values in itertools.product(*axes.values()):
        with suppress(ValidationError):
            yield model.model_validate(model.model_dump() | dict(zip(axes, values, strict=True)))
