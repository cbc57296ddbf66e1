"""Named sets of overrides that a script offers as flags, and the two that the optimizer study's scripts share."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Variant(NamedTuple):
    """A flag of an experiment script, with the overrides that it applies to the spec."""

    name: str  # of the flag. It is also added to the experiment's name, so the results are kept apart
    about: str  # for --help
    overrides: Mapping[str, Any]


SMOKE = Variant(
    "smoke",
    "take the same path in minutes, with a tiny LSTM on the built-in corpus, and download nothing",
    {
        "data": {
            "name": "synthetic-en-de",
            "limit": {"train": 48, "validation": 16, "test": 16},
            "validation_sample": "by_seed",
        },
        "model": {
            "family": "lstm",
            "units": 16,
            "layers": 1,
            "encoder": "uni",
            "vocabulary": "words",
            "max_target_tokens": 32,
        },
        "seeds": [1],
        "train.steps": 18,
        "train.batch_size": 8,
        "train.evals": 3,
        "search.budget": 4,
        "metrics": ["rouge1", "rouge2"],
    },
)

POULOS_2024 = Variant(
    "as-published",
    "follow the protocol of Poulos 2024, with its faults: rates up to 1e-3, 30 trials of TPE alone, "
    "padding in the loss, outputs of 21 tokens, ASCII ROUGE, and 32 bits",
    {
        "search.space.lr": {"log": [1e-7, 1e-3]},
        "strategies": ["tpe"],
        "search.budget": 30,
        "train.loss_on_padding": True,
        "generate.max_new_tokens": 21,
        "metrics.rouge1.ascii": True,
        "metrics.rouge2.ascii": True,
        "resources.precision": "fp32",
    },
)
