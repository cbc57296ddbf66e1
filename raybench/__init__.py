"""Which optimizer, how much tuning, and which search strategy: answered on your own data."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raybench.cli import main
    from raybench.errors import BadInput, RaybenchError
    from raybench.execution.run import run
    from raybench.records.results import load_results
    from raybench.spec.experiment import Experiment
    from raybench.spec.variants import AS_PUBLISHED, SMOKE, Variant

__all__ = ["AS_PUBLISHED", "SMOKE", "BadInput", "Experiment", "RaybenchError", "Variant", "load_results", "main", "run"]

# Imported on first use, so that `raybench --help` and Ray's helper processes start quickly.
_HOMES = {
    "AS_PUBLISHED": "raybench.spec.variants",
    "SMOKE": "raybench.spec.variants",
    "BadInput": "raybench.errors",
    "Experiment": "raybench.spec.experiment",
    "RaybenchError": "raybench.errors",
    "Variant": "raybench.spec.variants",
    "load_results": "raybench.records.results",
    "main": "raybench.cli",
    "run": "raybench.execution.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raybench' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
