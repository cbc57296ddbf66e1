"""Builds the spec's models before any training, which downloads them, shows that they load, and gives their sizes."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from pydantic import ValidationError

from raybench.corpora.dataset import Dataset
from raybench.engine.spaces import OptimizerEntry
from raybench.params import Value
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.model import Model
from raybench.spec.space import Range, Space


class ModelInfo(NamedTuple):
    """What the plan needs to know about the models."""

    sizes: dict[str, int]  # the bytes of the largest model that a trial may have, by dataset
    fingerprints: dict[str, str]  # of the pretrained weights, by their name


def inspect_models(
    spec: ExperimentSpec,
    datasets: Mapping[tuple[str, int], Dataset],
    optimizers: list[OptimizerEntry],
    *,
    weights: bool,
) -> ModelInfo:
    """Measures the models that trials may have. Without `weights`, none is downloaded or fingerprinted."""
    from raybench.models.registry import create

    def size(model: Model, dataset: Dataset) -> int:
        return 4 * sum(parameter.numel() for parameter in create(model, dataset, weights=False).parameters())

    found = ModelInfo({}, {})
    models = [spec.model]
    if "full" in spec.modes:
        for optimizer in optimizers:
            models += _largest_candidates(spec.model, optimizer.whole_space)
    models = list({model.model_dump_json(): model for model in models}.values())  # each once

    for (name, seed), dataset in datasets.items():
        if seed == spec.search_seeds[0]:
            found.sizes[name] = max(size(model, dataset) for model in models)
            for model in models:
                if weights and model.weights_name and model.weights_name not in found.fingerprints:
                    found.fingerprints[model.weights_name] = create(model, dataset).fingerprint()
    return found


def _largest_candidates(model: Model, space: Space) -> Iterator[Model]:
    """Yields models among which is the space's largest: every choice, with each number at its highest."""

    def highest(values: Range) -> list[Value]:
        if values.scale == "choice":
            return values.values
        high = values.bounds[1]
        return [high, high - 1] if values.scale == "int" else [high]  # a number may have to be even

    axes = {key.removeprefix("model."): highest(values) for key, values in space.items() if key.startswith("model.")}
    for values in itertools.product(*axes.values()):
        with suppress(ValidationError):
            yield model.with_values(dict(zip(axes, values, strict=True)))
