"""Where the search for a learning rate starts. benchmarks/priors.py measured the figures in priors.json."""

import json
import math
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from raybench.results.rows import Prior

FAR = 4  # a setting that is this many times the measured one was never measured, so the prior is less sure
FAR_WIDTH = 3.0
MOST_MOVED = 16  # a setting counts as at most this many times the measured one, since no power law holds for ever


@cache
def _measured() -> dict[str, Any]:
    return dict(json.loads(files("raybench.search").joinpath("priors.json").read_bytes()))


def measured_prior(optimizer: str, *, pretrained: bool, settings: Mapping[str, int]) -> Prior | None:
    """Returns a built-in optimizer's prior, moved to a training's `steps`, `batch_size` and `units`."""
    kind = _measured()["finetune" if pretrained else "scratch"]
    entry = kind["optimizers"].get(optimizer)
    if entry is None:
        return None
    at = {key: setting["at"] for key, setting in kind["settings"].items()}
    is_far = any(abs(math.log(settings[key] / at[key])) > math.log(FAR) for key in at.keys() & settings.keys())
    width = max(entry["width"], FAR_WIDTH) if is_far else entry["width"]
    return Prior(lr=moved(optimizer, entry["lr"], at, settings, pretrained=pretrained), width=width, source="measured")


def moved(optimizer: str, rate: float, old: Mapping[str, int], new: Mapping[str, int], *, pretrained: bool) -> float:
    """Moves a rate that was best at the `old` settings to the `new` ones, by the measured exponents."""
    kind = _measured()["finetune" if pretrained else "scratch"]
    moves_like = kind["optimizers"].get(optimizer, {}).get("moves_like")
    for key, setting in kind["settings"].items():
        if key in old and key in new:
            ratio = min(max(new[key] / old[key], 1 / MOST_MOVED), MOST_MOVED)
            rate *= ratio ** setting["exponents"].get(moves_like, 0)
    return float(f"{rate:.2g}")
