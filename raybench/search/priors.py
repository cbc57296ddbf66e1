"""Where the search for a learning rate starts. benchmarks/priors.py measured the figures in priors.json."""

import json
import math
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from raybench.results.rows import Prior

Kind = Literal["scratch", "finetune", "lora"]  # of training

FAR = 4  # a setting that is this many times the measured one was never measured, so the prior is less sure
FAR_WIDTH = 3.0
MOST_MOVED = 16  # a setting counts as at most this many times the measured one, since no power law holds for ever


@cache
def _measured() -> dict[str, Any]:
    return dict(json.loads(files("raybench.search").joinpath("priors.json").read_bytes()))


def measured_prior(optimizer: str, kind: Kind, settings: Mapping[str, float]) -> Prior | None:
    """Returns a built-in optimizer's prior, moved to these `steps`, `batch_size`, `units`, `rank` and `alpha`."""
    measured = _measured()[kind]
    entry = measured["optimizers"].get(optimizer)
    if entry is None:
        return None
    at = {key: setting["at"] for key, setting in measured["settings"].items()}
    is_far = any(abs(math.log(settings[key] / at[key])) > math.log(FAR) for key in at.keys() & settings.keys())
    width = max(entry["width"], FAR_WIDTH) if is_far else entry["width"]
    return Prior(lr=moved(optimizer, kind, entry["lr"], at, settings), width=width, source="measured")


def moved(optimizer: str, kind: Kind, rate: float, old: Mapping[str, float], new: Mapping[str, float]) -> float:
    """Moves a rate that was best at the `old` settings to the `new` ones, by the measured exponents."""
    measured = _measured()[kind]
    moves_like = measured["optimizers"].get(optimizer, {}).get("moves_like")
    for key, setting in measured["settings"].items():
        if key in old and key in new:
            ratio = min(max(new[key] / old[key], 1 / MOST_MOVED), MOST_MOVED)
            rate *= ratio ** setting["exponents"].get(moves_like, 0)
    return float(f"{rate:.2g}")
