"""Which optimizer, how much tuning, and which search strategy: answered on your own data."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raybench.api.experiment import Experiment
    from raybench.api.inference import Scores, evaluate, generate, score
    from raybench.api.results import Results, load_results
    from raybench.api.run import run
    from raybench.api.train import TrainedModel, train
    from raybench.cli import main
    from raybench.cli.analysing import analyse
    from raybench.errors import BadInput, RaybenchError, TimeUp
    from raybench.report.answer import Answer
    from raybench.spec.variants import POULOS_2024, SMOKE, Variant

__version__ = "0.2.0"
__all__ = [
    "POULOS_2024",
    "SMOKE",
    "Answer",
    "BadInput",
    "Experiment",
    "RaybenchError",
    "Results",
    "Scores",
    "TimeUp",
    "TrainedModel",
    "Variant",
    "analyse",
    "evaluate",
    "generate",
    "load_results",
    "main",
    "run",
    "score",
    "train",
]

# Each name is imported on first use, so that `raybench --help` and Ray's helper processes start quickly.
_MODULE_OF = {
    "POULOS_2024": "raybench.spec.variants",
    "SMOKE": "raybench.spec.variants",
    "Answer": "raybench.report.answer",
    "BadInput": "raybench.errors",
    "Experiment": "raybench.api.experiment",
    "RaybenchError": "raybench.errors",
    "Results": "raybench.api.results",
    "Scores": "raybench.api.inference",
    "TimeUp": "raybench.errors",
    "TrainedModel": "raybench.api.train",
    "Variant": "raybench.spec.variants",
    "analyse": "raybench.cli.analysing",
    "evaluate": "raybench.api.inference",
    "generate": "raybench.api.inference",
    "load_results": "raybench.api.results",
    "main": "raybench.cli",
    "run": "raybench.api.run",
    "score": "raybench.api.inference",
    "train": "raybench.api.train",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # with __getattr__ in sight, a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'raybench' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_OF[name]), name)
