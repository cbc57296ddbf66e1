"""`--dry-run`: the searches of a spec, and what they will cost."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raybench.cli.display import size
from raybench.execution import machine as machines
from raybench.execution.cost import costs, disk_needed
from raybench.execution.plan import Plan, make_plan, prepare
from raybench.execution.run import check_resumable, fit, folder_for
from raybench.records.results import Results
from raybench.report.text import table
from raybench.runtime.cluster import find_cluster
from raybench.spec import loading
from raybench.spec.space import Space
from raybench.tracking.writer import choose_uri


def price(source: loading.Source, overrides: Mapping[str, Any], out: Path | None) -> None:
    """Prints the price first, so that a spec that is too big for this machine can be priced on it."""
    with loading.opened(source, overrides) as experiment:
        folder = folder_for(experiment, out)
        # Only the corpora themselves can show whether they are those of a journal.
        plan = make_plan(prepare(experiment, download=folder.journal.exists()), weights=False)
        spec = plan.spec
        print(_searches(plan), cost_of(plan), sep="\n\n")

        folder.check_usable()
        choose_uri(spec.tracking.uri, folder)
        if folder.journal.exists():
            (results := Results(folder)).refresh()
            check_resumable(plan, results)
        slots, where = 1 if spec.resources.slots == "auto" else spec.resources.slots, "those of the cluster"
        if find_cluster() is None:
            shape = fit(plan, machines.this_machine(spec.resources), folder)
            slots, where = shape.slots, str(shape)
    checkpoints, models = disk_needed(plan, slots)
    print(f"Disk:      about {size(checkpoints)} for checkpoints, and {size(models)} for models")
    print(f"Resources: {where}\nResults:   {folder.root}")


def _searches(plan: Plan) -> str:
    spec, searches = plan.spec, costs(plan)
    first = [cost for cost in searches if cost.planned.cell.seed == spec.seeds[0]]
    lines = []
    for data in spec.data:
        splits = plan.datasets[str(data.name), spec.seeds[0]].splits
        recipe = next(cost.planned.recipe for cost in first if cost.planned.cell.dataset == data.name)
        lines.append(
            f"{data.name}: {len(splits['train']):,} pairs to train on, {len(splits['validation']):,} for validation "
            f"and {len(splits['test']):,} for test. A full training is {recipe.steps:,} steps, "
            f"evaluated {len(recipe.grid)} times."
        )
    rows = [
        [
            *map(str, cost.planned.cell[:4]),
            _space(cost.planned.problem.space),
            f"{'' if cost.exact else 'about '}{cost.trials}",
            f"{cost.planned.problem.budget:,}",
        ]
        for cost in first
    ]
    header = ["dataset", "optimizer", "mode", "strategy", "tunes", "trials", "steps"]
    return "\n".join([*lines, "", table(header, rows, left=5)])


def cost_of(plan: Plan) -> str:
    searches, seeds = costs(plan), plan.spec.seeds
    charged = sum(cost.planned.problem.budget for cost in searches)
    finals = sum(cost.planned.problem.full for cost in searches)
    swept = sum(cost.planned.sweep_steps for cost in searches)
    sweeps = f", {swept:,} for sweeps" if swept else ""
    trials = sum(cost.trials for cost in searches)
    return (
        f"Searches:  {len(searches)} over the seeds {', '.join(map(str, seeds))}, with about {trials:,} trials in all\n"
        f"Steps:     at most {charged:,} for searches{sweeps} and {finals:,} for finals. What is shared runs once"
    )


def _space(space: Space) -> str:
    return ", ".join(f"{key} {values}" if key.rpartition(":")[2] == "lr" else key for key, values in space.items())
