"""`raybench list`: prints every name that a spec can use, from the registries."""

from argparse import Namespace
from pathlib import Path

from raybench.corpora.named import CORPORA
from raybench.metrics.registry import METRICS
from raybench.optimizers.registry import OPTIMIZERS
from raybench.search.registry import STRATEGIES
from raybench.spec import loading
from raybench.training.schedules import SCHEDULES


def command(arguments: Namespace) -> None:
    for title, entries in descriptions().items():
        print(f"{title}:")
        for name, description in entries.items():
            print(f"  {name:<21}{description}".rstrip())


def descriptions() -> dict[str, dict[str, str]]:
    """Returns each registry's names, with what they stand for."""
    return {
        "optimizers": {name: f"{entry.about}. Tunes {', '.join(entry.space)}" for name, entry in OPTIMIZERS.items()},
        "strategies": {name: entry.about for name, entry in STRATEGIES.items()},
        "schedules": {name: entry.about for name, entry in SCHEDULES.items()},
        "metrics": {name: entry.about for name, entry in METRICS.items()},
        "corpora": {name: entry.about for name, entry in CORPORA.items()},
        "presets": {name: _first_comment(path) for name, path in loading.PRESETS.items()},
    }


def _first_comment(preset: Path) -> str:
    """Returns the comment on a preset's first line, which describes it."""
    return preset.read_text("utf-8").splitlines()[0].lstrip("# ")
