"""The plan: every search of an experiment, in the order in which they start."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass

from raybench.corpora.dataset import Dataset
from raybench.errors import BadSpec
from raybench.execution import checks, spaces
from raybench.optimizers.table import OPTIMIZERS
from raybench.records.rows import Cell
from raybench.search.ledger import Strategy
from raybench.search.problem import Problem
from raybench.search.sequential import untuned
from raybench.search.table import STRATEGIES
from raybench.spec.experiment import Experiment, Optimizer
from raybench.spec.recipe import Recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Planned:
    """A search, or an untrained baseline, which has no strategy."""

    cell: Cell
    recipe: Recipe  # before any trial's values
    problem: Problem
    strategy: Strategy | None
    checkpoint_bytes: int


@dataclass(frozen=True)
class Plan:
    spec: Experiment  # with every default filled in
    datasets: dict[tuple[str, int], Dataset]  # by name and seed
    model_bytes: dict[str, int]  # by dataset
    weights: str
    searches: list[Planned]

    @property
    def fingerprints(self) -> dict[str, str]:
        data = {f"data {name}, seed {seed}": dataset.fingerprint for (name, seed), dataset in self.datasets.items()}
        return data | {"pretrained weights": self.weights}


def prepare(spec: Experiment) -> tuple[Experiment, dict[tuple[str, int], Dataset]]:
    """All the checks that need no torch, so that most mistakes are found within a second or two."""
    spec, corpora = checks.settle(spec)
    spaces.check_keys(spec)
    return spec, {(corpus.name, seed): corpus.draw(seed) for seed in spec.seeds for corpus in corpora}


def make_plan(spec: Experiment, datasets: dict[tuple[str, int], Dataset], *, weights: bool = True) -> Plan:
    """Without `weights`, no pretrained weights are downloaded, and the plan can only be priced."""
    spaces.check_modes(spec)
    if spec.train.steps == 0:
        raise BadSpec("train.steps", "an experiment needs a step or more. `raybench train` takes 0, to score a model.")
    if "tpe" in spec.strategies and spec.search.budget < 3 and spec.modes != ["default"]:
        log.warning("At a budget under 3, TPE has next to nothing to learn from.")

    from raybench.models.table import create

    states = {optimizer.name: check_optimizer(spec, optimizer) for optimizer in spec.optimizers}
    model_bytes: dict[str, int] = {}
    fingerprint = ""
    for data in spec.data:
        first = not model_bytes
        model = create(spec.model, datasets[str(data.name), spec.seeds[0]], weights=weights and first)
        model_bytes[str(data.name)] = 4 * sum(parameter.numel() for parameter in model.parameters())
        if weights and first:
            fingerprint = model.fingerprint()

    searches = [
        planned
        for (
            name,
            seed,
        ), dataset in datasets.items()  # seed by seed, so a run cut short has whole comparisons
        for planned in _searches(spec, name, dataset, seed, fingerprint, model_bytes[name], states)
    ]
    return Plan(spec, datasets, model_bytes, fingerprint, searches)


def _searches(
    spec: Experiment,
    name: str,
    dataset: Dataset,
    seed: int,
    weights: str,
    size: int,
    states: dict[str, float],
) -> Iterator[Planned]:
    baseline = recipe_for(spec, dataset, spec.optimizers[0], seed, weights).untrained()
    yield Planned(Cell.untrained(name, seed), baseline, Problem({}, seed, [0], 0), None, 0)
    for optimizer in spec.optimizers:
        recipe = recipe_for(spec, dataset, optimizer, seed, weights)
        checkpoint = int(size * (1 + states[optimizer.name])) + 100_000  # and the file's header
        for mode in spec.modes:
            budget = recipe.steps if mode == "default" else math.floor(spec.search.budget * recipe.steps + 1e-9)
            space = spaces.space_for(spec, optimizer, mode)
            problem = Problem(space, seed, recipe.grid, budget, spec.search.eta, spec.search.parallel)
            strategies = {name: STRATEGIES[name].strategy for name in spec.strategies}
            for label, strategy in ({"none": untuned} if mode == "default" else strategies).items():
                yield Planned(Cell(name, optimizer.name, mode, label, seed), recipe, problem, strategy, checkpoint)


def recipe_for(spec: Experiment, dataset: Dataset, optimizer: Optimizer, seed: int, weights: str) -> Recipe:
    train = spec.train
    steps = train.steps
    if steps is None:
        assert train.epochs is not None
        steps = max(1, round(train.epochs * math.ceil(len(dataset.splits["train"]) / train.batch_size)))
    if train.warmup_steps > steps > 0:
        raise BadSpec("train.warmup_steps", f"a training has only {steps} steps. Warm up for fewer.")
    return Recipe(
        data=dataset.fingerprint,
        weights=weights,
        model=spec.model,
        optimizer=optimizer.name,
        hyperparameters=spaces.untuned(optimizer),
        seed=seed,
        train=train,
        steps=steps,
        length=steps,
        generate=spec.generate,
        objective=spec.search.objective,
        metrics=spec.metrics or [],
    )


def check_optimizer(spec: Experiment, optimizer: Optimizer) -> float:
    """Lets the optimizer itself judge its values. Returns the size of its state, as a multiple of the weights'."""
    from raybench.optimizers.build import state_per_weight

    defaults = OPTIMIZERS[optimizer.name].defaults
    for where, change in spaces.extremes(spec, optimizer):
        [(key, value)] = change.items()
        try:
            if isinstance(defaults[key], float) and type(value) not in (int, float):
                raise ValueError("it must be a number")
            if isinstance(value, float) and not math.isfinite(value):
                raise ValueError("it must be finite")
            state_per_weight(optimizer.name, defaults | change)
        except (ValueError, TypeError) as error:
            raise BadSpec(where, f"{optimizer.name} can't have {key} = {value!r}: {error}.") from None
    return state_per_weight(optimizer.name, spaces.untuned(optimizer))
