"""How long an experiment will take: its work, times the seconds that each unit took, over the slots."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from raybench.engine.doctor.timing import Timings, time_units
from raybench.engine.doctor.workload import WorkUnit, workload
from raybench.engine.plan import Plan
from raybench.executors.layout import SlotLayout
from raybench.executors.ray.node_tasks import Host, NodeRunner, NodeTask
from raybench.spec.recipe import Recipe


class Estimate(NamedTuple):
    layout: SlotLayout
    host: str  # where the times were taken
    timings: Timings
    work: Counter[WorkUnit]
    unshared: Counter[WorkUnit]

    def seconds(self, work: Mapping[WorkUnit, int]) -> float:
        """Trials that share a card are taken to be no faster together than one alone."""
        layout = self.layout
        at_once = layout.totals.gpus / layout.workers if layout.device == "cuda" else layout.slots
        return sum(count * self.timings.seconds[unit] for unit, count in work.items()) / at_once


def estimate(plan: Plan, layout: SlotLayout, hosts: NodeRunner, host: Host) -> Estimate | Exception:
    recipes = _recipes(plan)
    datasets = {dataset.fingerprint: dataset for dataset in plan.datasets.values()}
    with hosts.shipping(datasets, [own[0] for own in recipes.values()]) as inputs:
        work = partial(time_units, recipes, inputs, layout, plan.spec.resources)
        count = {"cpu": 0, "cuda": 1, "tpu": layout.workers}[layout.device]
        timings = hosts.visit({host: NodeTask(work, layout.device, count)}, patience=None)[host]
    if isinstance(timings, Exception):
        return timings
    return Estimate(layout, host.name, timings, workload(plan, shared=True), workload(plan, shared=False))


def _recipes(plan: Plan) -> dict[str, list[Recipe]]:
    """One for each optimizer, by dataset. What a user's class has no default for is taken from mid-range."""
    spaces = {optimizer.row: optimizer.whole_space for optimizer in plan.optimizers}
    found: dict[str, dict[str, Recipe]] = {}
    for planned in plan.searches:
        if planned.strategy and planned.cell.seed == plan.spec.seeds[0]:
            for recipe in planned.choices.values() or [planned.recipe]:
                unset = [key for key, value in recipe.hyperparameters.items() if value is None]
                values = {key: space.at(0.5) for key, space in spaces[recipe.optimizer].items() if key in unset}
                found.setdefault(planned.cell.dataset, {})[recipe.optimizer] = recipe.with_params(values)
    return {name: list(own.values()) for name, own in found.items()}
