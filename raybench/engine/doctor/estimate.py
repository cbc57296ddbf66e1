"""Estimates an experiment's duration: its units of work, times the seconds that each took, divided by the slots."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from raybench.corpora.dataset import by_fingerprint
from raybench.engine.doctor.timing import Timings, time_units
from raybench.engine.doctor.workload import WorkUnit, workload
from raybench.engine.plan import Plan
from raybench.executors.layout import SlotLayout
from raybench.executors.ray.node_tasks import Host, NodeRunner, NodeTask
from raybench.spec.recipe import Recipe


class Estimate(NamedTuple):
    """The work of an experiment, and how long each unit of it took on one node."""

    layout: SlotLayout
    host: str  # where the times were taken
    timings: Timings
    work: Counter[WorkUnit]
    unshared: Counter[WorkUnit]  # the work if searches share no training
    race_seeds: int  # the fresh seeds that the work counts, which are the race's first round; 0 without a race

    def seconds(self, work: Mapping[WorkUnit, int]) -> float:
        """Returns the work's wall-clock seconds. Trials that share a GPU count as no faster together than one alone."""
        layout = self.layout
        at_once = layout.totals.gpus / layout.workers if layout.device == "cuda" else layout.slots
        return sum(count * self.timings.seconds[unit] for unit, count in work.items()) / at_once


def estimate(plan: Plan, layout: SlotLayout, runner: NodeRunner, host: Host) -> Estimate | Exception:
    """Times the plan's units of work on `host`. Returns the estimate, or the exception that the timing raised."""
    recipes = _recipes(plan)
    datasets = by_fingerprint(plan.datasets.values())
    with runner.serving_inputs(datasets, [of_dataset[0] for of_dataset in recipes.values()]) as get_inputs:
        function = partial(time_units, recipes, get_inputs, layout, plan.spec.resources)
        count = {"cpu": 0, "cuda": 1, "tpu": layout.workers}[layout.device]
        timings = runner.run({host: NodeTask(function, layout.device, count)}, timeout=None)[host]
    if isinstance(timings, Exception):
        return timings
    race_seeds = plan.spec.search.min_seeds if plan.spec.races else 0
    return Estimate(layout, host.name, timings, workload(plan, shared=True), workload(plan, shared=False), race_seeds)


def _recipes(plan: Plan) -> dict[str, list[Recipe]]:
    """Returns one recipe for each optimizer, by dataset. A hyperparameter with no default gets its range's middle."""
    spaces = {optimizer.row: optimizer.whole_space for optimizer in plan.optimizers}
    found: dict[str, dict[str, Recipe]] = {}
    for planned in plan.searches:
        if planned.strategy and planned.cell.seed == plan.spec.search_seeds[0]:
            for recipe in planned.choices.values() or [planned.recipe]:
                unset = [key for key, value in recipe.hyperparameters.items() if value is None]
                values = {key: space.at(0.5) for key, space in spaces[recipe.optimizer].items() if key in unset}
                found.setdefault(planned.cell.dataset_and_model, {})[recipe.optimizer] = recipe.with_params(values)
    return {name: list(of_dataset.values()) for name, of_dataset in found.items()}
