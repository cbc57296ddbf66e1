"""`--dry-run`: the searches of a spec, what they will cost, and what is new to its results folder."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from raybench.cli.display import size
from raybench.engine import machine as machines
from raybench.engine import opening, sharing
from raybench.engine.cost import costs, disk_needed, race_steps, retrains_winner, scoring_of
from raybench.engine.executor import cluster_for
from raybench.engine.growth import growth_of, steps_left
from raybench.engine.plan import Plan, SearchPlan, make_plan, prepare
from raybench.engine.resuming import as_begun, check_resumable, last_start
from raybench.executors.layout import SlotLayout
from raybench.metrics.registry import LOSS
from raybench.params import AUTO
from raybench.report.text import counted, table
from raybench.results.index import FolderIndex
from raybench.spec import loading
from raybench.spec.space import OPTIMIZER, counts_for, plain
from raybench.tracking.writer import choose_uri


def price(source: loading.SpecSource, overrides: Mapping[str, Any], out: Path | None) -> None:
    """Prints the price before it looks at the machine, so that a spec that is too big for it can be priced."""
    with loading.opened(source, overrides) as experiment:
        folder = opening.folder_for(experiment, out)
        opening.check_folder(folder)
        choose_uri(experiment.tracking.uri, folder)
        results = opening.results_to_resume(folder, experiment.resources.storage)
        checked = prepare(as_begun(experiment, results), download=False)
        plan = make_plan(checked, weights=False, last_start=last_start(results))
        spec = plan.spec
        print(_searches(plan), cost_of(plan), sep="\n\n")

        as_recorded = _with_recorded_directions(plan, results)
        check_resumable(as_recorded, results)
        if results.has_findings:
            _print_what_is_new(as_recorded, results)
        if cluster_for(spec.resources):
            slots = 1 if spec.resources.slots == "auto" else spec.resources.slots
            where = "those of the cluster"
            if spec.resources.slots_per_gpu == spec.resources.slots == "auto" and spec.resources.workers == 1:
                where += ". On GPUs, the run measures how many trials can share a card"
        else:
            machine = machines.this_machine(spec.resources)
            layout = machines.fit(plan, machine, folder)
            where = str(layout)
            most = sharing.limit_before_measuring(plan, plan.searches, machine, layout, folder)
            if most:
                layout = sharing.layout_with(most.trials, plan, machine)
                where = f"{layout}\nSharing:   {sharing.describe(most)}"
            if most and most.trials > 1:
                where = f"up to {where}. The run measures a trial first, and may take fewer"
            slots = layout.slots
    checkpoints, models, weights = disk_needed(plan, slots)
    print(f"Disk:      up to about {size(checkpoints + weights)} for checkpoints, and {size(models)} for models")
    print(f"Resources: {where}\nResults:   {folder.root}")


def _print_what_is_new(plan: Plan, results: FolderIndex) -> None:
    """Compares the plan with what the folder holds. The rows that this adds to `results` are written nowhere."""
    start = opening.start_row(plan, SlotLayout("cpu", 1, 1, 1))  # the layout decides nothing
    growth = growth_of(results, start)
    if growth:
        print(f"Changed:   {growth.what_changed}\nSo:        {growth.which_searches}")
        growth.warn_if_narrower()
    else:
        print("Changed:   nothing since the folder's last run")
    results.add(start)
    left = steps_left(plan, results)
    print(f"Left:      {f'at most {left:,} steps' if left else 'nothing'} to train, given what the folder holds")


def _with_recorded_directions(plan: Plan, results: FolderIndex) -> Plan:
    """Takes from the journal whether higher is better, for each metric that only a download could have told it."""
    measures = results.start.measures if results.starts else {}
    metrics = []
    for metric in plan.spec.metrics or []:
        untried = "evaluate" in metric.options and "maximize" not in metric.options and metric.name in measures
        metrics.append(metric.model_copy(update={"maximize": measures[metric.name].maximize}) if untried else metric)
    return replace(plan, spec=plan.spec.model_copy(update={"metrics": metrics}))


def _searches(plan: Plan) -> str:
    """Describes each dataset, and tabulates the first seed's searches."""
    spec = plan.spec
    first = [cost for cost in costs(plan) if cost.planned.cell.seed == spec.search_seeds[0]]
    lines = []
    for data in spec.data:
        splits = plan.datasets[str(data.name), spec.search_seeds[0]].splits
        recipe = next(cost.planned.recipe for cost in first if cost.planned.cell.dataset == data.name)
        lines.append(
            f"{data.name}: {len(splits['train']):,} pairs to train on, {len(splits['validation']):,} for validation "
            f"and {len(splits['test']):,} for test. A full training is {recipe.steps:,} steps, "
            f"evaluated {counted(len(recipe.grid), 'time')}."
        )
        own = [cost.planned for cost in first if cost.planned.cell.dataset == data.name]
        lengths = {steps for planned in own for steps in _lengths_by_batch_size(planned)}
        if lengths - {recipe.steps}:
            span = " to ".join(f"{steps:,}" for steps in sorted({min(lengths), max(lengths)}))
            lines.append(
                f"The batch sizes that are searched take {span} steps for the same epochs. Each is charged as "
                f"batches of {spec.train.batch_size} would be, and the steps below are of those."
            )
    names = ["dataset", *(["model"] if spec.lists_models else []), "optimizer", "mode", "strategy"]
    rows = [
        [
            *(str(getattr(cost.planned.cell, name)) for name in names),
            _space(cost.planned),
            f"{'' if cost.exact else 'about '}{cost.trials}",
            f"{cost.planned.problem.budget:,}",
        ]
        for cost in first
    ]
    header = [*names, "tunes", "trials", "steps"]
    return "\n".join([*lines, "", table(header, rows, left=len(names) + 1)])


def _lengths_by_batch_size(planned: SearchPlan) -> Iterator[int]:
    """Yields the steps of a full training at each choice of batch size, or at the ends of its range."""
    for name in planned.choices or [planned.cell.optimizer]:
        for key, values in planned.problem.space.items():
            if plain(key) == "train.batch_size" and counts_for(key, name):
                yield from (planned.recipe_of({OPTIMIZER: name, plain(key): value}).steps for value in values.values)


def cost_of(plan: Plan) -> str:
    """Returns a few lines on the searches, their steps, and the race that follows them."""
    searches = costs(plan)
    seeds = plan.spec.search_seeds
    charged = sum(cost.planned.problem.budget for cost in searches)
    finals = sum(cost.planned.problem.full for cost in searches if retrains_winner(plan, cost.planned))
    swept = sum(cost.planned.sweep_steps for cost in searches)
    sweeps = f", {swept:,} for sweeps" if swept else ""
    trials = sum(cost.trials for cost in searches)
    which_seeds = f"{'seed' if len(seeds) == 1 else 'seeds'} {', '.join(map(str, seeds))}"
    again = f", and {finals:,} to train winners again" if finals else ""
    lines = [
        f"Searches:  {len(searches)} on {which_seeds}, with about {trials:,} trials in all",
        f"Steps:     at most {charged:,} for searches{sweeps}{again}. What is shared runs once",
        *_scoring_lines(plan),
    ]
    least, most = race_steps(plan)
    if most:
        tuning = charged + swept + finals
        search = plan.spec.search
        lines += [
            f"Race:      their winners then train on {search.min_seeds} to {search.max_seeds} fresh seeds, "
            f"for at least {least:,} and at most {most:,} steps",
            f"In all:    at most {tuning + least:,} steps if the race ends after its first round, "
            f"and {tuning + most:,} if all stay to its last",
        ]
    return "\n".join(lines)


def _scoring_lines(plan: Plan) -> Iterator[str]:
    """Says what is scored beside the training. Decoding a pair costs many times what its loss does."""
    scoring = scoring_of(plan)
    if scoring.evaluations:
        how = "for their loss" if plan.spec.search.objective == LOSS else "which are decoded"
        yield (
            f"Scoring:   at most {scoring.evaluations:,} evaluations of trials, "
            f"over {scoring.evaluated_pairs:,} pairs in all, {how}"
        )
    decodes = any(metric.name != LOSS for metric in plan.spec.metrics or [])
    yield (
        f"Finals:    {scoring.finals:,} winners and untrained models, which {'decode' if decodes else 'score'} "
        f"{scoring.final_pairs:,} pairs of validation and test in all"
    )


def _space(planned: SearchPlan) -> str:
    """Lists the keys that a search tunes, with the learning rate's range and where `auto` starts."""
    problem = planned.problem
    shown = {key: f"{key} {values}" if plain(key) == "lr" else key for key, values in problem.space.items()}
    if planned.cell.strategy == AUTO:
        for rates in problem.rate_spaces():
            start = f"from {rates.nearest(math.log10(rates.start)):g}"
            shown[rates.key] = f"{shown[rates.key]}, {start}" if rates.bounded else f"{rates.key} {start}"
    return ", ".join(shown.values())
