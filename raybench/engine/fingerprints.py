"""Digests of the things outside the spec that results depend on: data, metrics, weights and code.

The keys read like English, since they appear in messages, but they are STORED KEYS. The journal records them, and
resuming compares them by name, so a reworded key would let changed inputs pass unnoticed. All of them are written here
and in `metric_checks.fingerprints`. Never change one.
"""

from collections.abc import Mapping

from raybench.corpora.dataset import Dataset
from raybench.engine import metric_checks
from raybench.engine.spaces import OptimizerEntry
from raybench.optimizers.registry import OPTIMIZERS
from raybench.spec.experiment import ExperimentSpec
from raybench.storage.inputs import settings_fingerprints


def of_inputs(
    spec: ExperimentSpec,
    datasets: Mapping[tuple[str, int], Dataset],
    optimizers: list[OptimizerEntry],
    weights: Mapping[str, str],
) -> dict[str, str]:
    """Returns the digests for a spec of one model. `weights` has those of the pretrained weights, by their name."""
    real_datasets = {key: dataset for key, dataset in datasets.items() if not dataset.is_stand_in}
    found = {f"data {name}, seed {seed}": dataset.fingerprint for (name, seed), dataset in real_datasets.items()}
    for (name, seed), dataset in real_datasets.items():
        if seed == spec.search_seeds[0]:
            found[f"text of data {name}"] = dataset.whole_corpus
        if spec.model.reads_system_messages:
            found[f"system messages of data {name}, seed {seed}"] = dataset.fingerprint_for(system_messages=True)
    languages = {direction.target for dataset in datasets.values() for direction in dataset.directions}
    for metric in spec.metrics or []:
        found |= metric_checks.fingerprints(metric, languages)
    found["pretrained weights"] = weights.get(spec.model.weights_name, "")
    for name, fingerprint in weights.items():
        found[f"pretrained weights {name}"] = fingerprint
    if spec.model.weights_name:
        for file_name, fingerprint in settings_fingerprints(spec.model.weights_name).items():
            found[f"pretrained model's {file_name}"] = fingerprint
    for optimizer in optimizers:
        if optimizer.row not in OPTIMIZERS:
            found[f"code of optimizer {optimizer.entry.name}"] = optimizer.row
    return found


def of_listed_model(name: str, fingerprints: Mapping[str, str]) -> dict[str, str]:
    """Puts the model's name into those keys of `of_inputs` whose value may be another for each listed model."""

    def is_its_own(key: str) -> bool:
        return key == "pretrained weights" or key.startswith("pretrained model's ")

    return {f"{key} of model {name}" if is_its_own(key) else key: value for key, value in fingerprints.items()}
