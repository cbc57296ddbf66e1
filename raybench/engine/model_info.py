"""Builds the spec's models before any training, which downloads them, shows that they load, and gives their sizes."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from pydantic import ValidationError

from raybench.corpora.dataset import Dataset
from raybench.engine import memory_checks, own_models
from raybench.engine.spaces import OptimizerEntry
from raybench.params import Value
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.model import Model
from raybench.spec.space import Range, Space
from raybench.training.footprint import Footprint, ModelSize

MemoryCheck = Callable[[Footprint], None]  # raises BadSpec if the machine can't hold it


class ModelInfo(NamedTuple):
    """What the plan needs to know about the models."""

    sizes: dict[str, ModelSize]  # by dataset: the most weights, in all and trained, that a trial's model may have
    fingerprints: dict[str, str]  # of the pretrained weights, by their name
    footprints: list[Footprint]  # of each such model, with the optimizer that keeps the most


def size_of(model: Model, dataset: Dataset) -> ModelSize:
    """Counts a model's weights, in all and trained. None is downloaded."""
    return next(_sizes_of([model], dataset))


def largest_model(model: Model, spaces: list[Space], dataset: Dataset) -> Model:
    """Returns the model with the most weights that a trial in one of these spaces may have."""
    candidates = [candidate for space in spaces for candidate in _largest_candidates(model, space)]
    models = list({one.model_dump_json(): one for one in candidates or [model]}.values())  # each once
    if len(models) == 1:
        return models[0]
    sizes = list(_sizes_of(models, dataset))
    return models[sizes.index(max(sizes))]


def _sizes_of(models: list[Model], dataset: Dataset) -> Iterator[ModelSize]:
    from raybench.models.registry import create

    built = None
    for model in models:
        with own_models.blamed(model):
            if not (built and built.switch_to(model)):
                built = create(model, dataset, weights=False)
            size = ModelSize.of(built)
        yield size


def inspect_models(
    spec: ExperimentSpec,
    datasets: Mapping[tuple[str, int], Dataset],
    optimizers: list[OptimizerEntry],
    states: Mapping[str, float],
    check_memory: MemoryCheck,
    *,
    weights: bool,
) -> ModelInfo:
    """Measures the models that trials may have. Without `weights`, none is downloaded or fingerprinted.

    `states` has each optimizer's state as a multiple of the weights. The memory is checked before any weights are read.
    """
    from raybench.models.registry import create

    found = ModelInfo({}, {}, [])
    models = [spec.model]
    if "full" in spec.modes:
        for optimizer in optimizers:
            models += _largest_candidates(spec.model, optimizer.whole_space)
    models = list({model.model_dump_json(): model for model in models}.values())  # each once
    of_first_seed = {name: dataset for (name, seed), dataset in datasets.items() if seed == spec.search_seeds[0]}

    for name, dataset in of_first_seed.items():
        sizes = list(dict.fromkeys(_sizes_of(models, dataset)))
        found.sizes[name] = ModelSize(*map(max, zip(*sizes, strict=True)))
        for size in sizes:
            footprints = [Footprint(size, optimizer, state) for optimizer, state in states.items()]
            found.footprints.append(max(footprints, key=lambda footprint: footprint.optimizer_state))
    for footprint in found.footprints:
        check_memory(footprint)

    if weights:
        name, dataset = next(iter(of_first_seed.items()))
        if spec.model.weights_name:
            memory_checks.check_loadable(found.sizes[name])
        own_models.check(spec.model, dataset, spec.resources.hang_after)
        for model in models:
            if model.weights_name and model.weights_name not in found.fingerprints:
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
