"""The row that opens each start of an experiment: all that a report needs to know of its plan."""

import platform
import time
from importlib.metadata import version

from raybench.engine.plan import Plan
from raybench.executors.layout import SlotLayout
from raybench.metrics.registry import METRICS, maximizes, metric_info
from raybench.results.rows import Measure, Start
from raybench.search.samplers import random_start
from raybench.spec import loading

_LIBRARIES = ("raybench", "torch", "transformers", "ray", "optuna", "hyperopt", "pytorch-optimizer", "numpy")


def start_row(plan: Plan, layout: SlotLayout) -> Start:
    spec, searches = plan.spec, [planned for planned in plan.searches if planned.strategy]
    return Start(
        time=time.time(),
        name=spec.name,
        spec=loading.to_document(spec),
        cells=[planned.cell for planned in plan.searches],
        objective=spec.search.objective,
        measures={
            metric.name: Measure(
                maximize=maximizes(metric),
                scale=metric_info(metric).scale if metric_info(metric) in METRICS.values() else None,
            )
            for metric in spec.metrics or []
        },
        spaces={c.entry.name: {key: r.model_dump() for key, r in c.whole_space.items()} for c in plan.optimizers},
        sweeps={c.entry.name: c.sweep.lr.model_dump() for c in plan.optimizers if c.sweep},
        grids={planned.cell.dataset: planned.problem.grid for planned in searches},
        random_start=max(random_start(planned.problem) for planned in searches),
        fingerprints=plan.fingerprints,
        versions={"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        device=layout.device,
        precision=spec.resources.precision,
        slots=layout.slots,
        workers=layout.workers,
        threads=layout.threads,
        data=plan.data,
    )
