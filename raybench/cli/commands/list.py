"""`raybench list`."""

from argparse import Namespace

from raybench.corpora.named import CORPORA
from raybench.metrics.registry import METRICS
from raybench.optimizers.registry import OPTIMIZERS
from raybench.search.registry import STRATEGIES
from raybench.spec import loading
from raybench.training.schedules import SCHEDULES


def command(arguments: Namespace) -> None:
    sections = {
        "optimizers": {name: f"{row.about}. Tunes {', '.join(row.space)}" for name, row in OPTIMIZERS.items()},
        "strategies": {name: row.about for name, row in STRATEGIES.items()},
        "schedules": {name: row.about for name, row in SCHEDULES.items()},
        "metrics": {name: row.about for name, row in METRICS.items()},
        "corpora": {name: row.about for name, row in CORPORA.items()},
        "presets": {
            name: path.read_text("utf-8").splitlines()[0].lstrip("# ") for name, path in loading.PRESETS.items()
        },
    }
    for title, entries in sections.items():
        print(f"{title}:", *(f"  {name:<21}{about}".rstrip() for name, about in entries.items()), sep="\n")
