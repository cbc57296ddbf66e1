"""The row that opens each start of an experiment: all that a report needs to know of its plan."""

import platform
import time
from importlib.metadata import version

from raybench.execution.plan import Plan
from raybench.metrics.table import METRICS, maximizes, row_of
from raybench.records.rows import Measure, Start
from raybench.runtime.shape import Shape
from raybench.search.samplers import random_start
from raybench.spec import loading

_LIBRARIES = ("raybench", "torch", "transformers", "ray", "optuna", "hyperopt", "pytorch-optimizer", "numpy")


def start_row(plan: Plan, shape: Shape) -> Start:
    spec, searches = plan.spec, [planned for planned in plan.searches if planned.strategy]
    return Start(
        time=time.time(),
        name=spec.name,
        spec=loading.to_document(spec),
        cells=[planned.cell for planned in plan.searches],
        objective=spec.search.objective,
        measures={
            metric.name: Measure(
                maximize=maximizes(metric), scale=row_of(metric).scale if row_of(metric) in METRICS.values() else None
            )
            for metric in spec.metrics or []
        },
        spaces={c.entry.name: {key: r.model_dump() for key, r in c.whole_space.items()} for c in plan.contenders},
        sweeps={c.entry.name: c.sweep.lr.model_dump() for c in plan.contenders if c.sweep},
        grids={planned.cell.dataset: planned.problem.grid for planned in searches},
        random_start=max(random_start(planned.problem) for planned in searches),
        fingerprints=plan.fingerprints,
        versions={"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        device=shape.device,
        precision=spec.resources.precision,
        slots=shape.slots,
        workers=shape.workers,
        threads=shape.threads,
        data=plan.data,
    )
