"""Loads the spec's models once, before Ray starts: that downloads them, proves them, and gives their sizes."""

from typing import NamedTuple

from raybench.corpora.dataset import Dataset
from raybench.execution.spaces import Contender
from raybench.spec.base import Params
from raybench.spec.experiment import Experiment
from raybench.spec.model import T5, Model


class Survey(NamedTuple):
    sizes: dict[str, int]  # the bytes of the largest model that a trial may have, by dataset
    fingerprints: dict[str, str]  # of the pretrained weights, by their name


def survey(
    spec: Experiment, datasets: dict[tuple[str, int], Dataset], contenders: list[Contender], *, weights: bool
) -> Survey:
    from raybench.models.table import create

    def changed(model: Model, values: Params) -> Model:
        return model.model_validate(model.model_dump() | values)

    def size(model: Model, dataset: Dataset) -> int:
        return 4 * sum(parameter.numel() for parameter in create(model, dataset, weights=False).parameters())

    found = Survey({}, {})
    spaces = [
        {
            key.removeprefix("model."): values
            for key, values in contender.whole_space.items()
            if key.startswith("model.")
        }
        for contender in (contenders if "full" in spec.modes else [])
    ]
    # The largest model of a space has each number at its highest, and the largest of each choice.
    models = [spec.model]
    for space in filter(None, spaces):
        highest = {key: values.values[-1] for key, values in space.items()}
        models += [changed(spec.model, highest | {key: value}) for key in space for value in space[key].values]
    models = list({model.model_dump_json(): model for model in models}.values())

    for (name, seed), dataset in datasets.items():
        if seed == spec.seeds[0]:
            found.sizes[name] = max(size(model, dataset) for model in models)
            for model in models:
                if weights and isinstance(model, T5) and model.pretrained not in found.fingerprints:
                    found.fingerprints[model.pretrained] = create(model, dataset).fingerprint()
    return found
