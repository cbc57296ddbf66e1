"""The plan: every search of an experiment, in the order in which they start."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from raybench.corpora.dataset import Dataset
from raybench.engine import data_checks, metric_checks, preflight, spaces, spec_checks
from raybench.engine.model_info import ModelInfo, inspect_models
from raybench.engine.spaces import OptimizerEntry
from raybench.errors import BadSpec
from raybench.optimizers.registry import OPTIMIZERS
from raybench.results.rows import Cell, DataSummary
from raybench.search.grid import then_sweep, untuned
from raybench.search.halving import possible_ends
from raybench.search.problem import Problem
from raybench.search.registry import STRATEGIES
from raybench.search.study import Strategy, Trial
from raybench.spec.base import Mode, Params, Value
from raybench.spec.experiment import ExperimentSpec, Sweep
from raybench.spec.model import T5
from raybench.spec.recipe import Recipe
from raybench.spec.space import OPTIMIZER, Space, joined, plain
from raybench.spec.steps import StepScale, steps_in
from raybench.storage.inputs import settings_fingerprints

log = logging.getLogger(__name__)


class CheckedSpec(NamedTuple):
    spec: ExperimentSpec  # with every default filled in
    datasets: dict[tuple[str, int], Dataset]  # by name and seed, seed by seed
    optimizers: list[OptimizerEntry]


@dataclass(frozen=True)
class SearchPlan:
    """A search, or an untrained baseline, which has no strategy."""

    cell: Cell
    recipe: Recipe  # before any trial's values
    problem: Problem
    strategy: Strategy | None
    checkpoint_bytes: int = 0
    sweep_steps: int = 0
    choices: dict[str, Recipe] = field(default_factory=dict)  # in a joint search, each optimizer's recipe
    decodings_differ: bool = False  # some search of the experiment may decode one of its trainings in another way

    def recipe_of(self, params: Params) -> Recipe:
        return (self.choices[str(params[OPTIMIZER])] if self.choices else self.recipe).with_params(params)

    def recipe_and_scale_of(self, trial: Trial) -> tuple[Recipe, StepScale]:
        """Returns a trial's recipe at its length, and the scale from this search's nominal steps to that recipe's."""
        recipe = self.recipe_of(trial.params)
        scale = StepScale(self.recipe.steps, recipe.steps, self.recipe.train.evals)
        return recipe.with_length(scale.own_step(trial.length)), scale

    @property
    def decodes_again(self) -> bool:
        """Whether its trials are likely to differ in decoding alone, which makes every checkpoint worth keeping."""
        decoding = {key for key in self.problem.space if plain(key).startswith("generate.") and self.recipe.decoding}
        continuous = any(math.isinf(values.size) for key, values in self.problem.space.items() if key not in decoding)
        return bool(decoding) and (self.cell.strategy == "grid" or not continuous)


@dataclass(frozen=True, eq=False)
class Plan:
    spec: ExperimentSpec
    datasets: dict[tuple[str, int], Dataset]
    optimizers: list[OptimizerEntry]
    model_bytes: dict[str, int]  # by dataset
    fingerprints: dict[str, str]  # of all that lies outside the spec, by a description
    searches: list[SearchPlan]
    data: dict[str, DataSummary]  # by dataset


def prepare(spec: ExperimentSpec, *, download: bool = True) -> CheckedSpec:
    """The checks that need no model, so that most mistakes are found within a second or two."""
    optimizers = spaces.optimizer_entries(spec)
    spec, corpora = spec_checks.settle(spec, download=download)
    datasets = {(corpus.name, seed): corpus.draw(seed) for seed in spec.seeds for corpus in corpora}
    dataset = next(iter(datasets.values()))
    caveats = [preflight.check_sections(c, recipe_for(spec, dataset, c, spec.seeds[0])) for c in optimizers]
    for caveat in dict.fromkeys(chain(*caveats)):
        log.warning(caveat)
    spaces.check_decoding(spec, optimizers)
    return CheckedSpec(spec, datasets, optimizers)


def make_plan(prepared: CheckedSpec, *, weights: bool = True) -> Plan:
    """Without `weights`, no pretrained weights are downloaded, and the plan can only be priced."""
    spec, datasets, optimizers = prepared
    spaces.check_modes(spec, optimizers)
    spec_checks.check_trains(spec)
    spaces.warn_of_ranges(spec, optimizers)
    states = {
        c.key: preflight.check_optimizer(c, untuned="default" in spec.modes, hang_after=spec.resources.hang_after)
        for c in optimizers
    }
    models = inspect_models(spec, datasets, optimizers, weights=weights)

    # A stand-in's text says nothing of the corpus, and its fingerprint is never a journal's.
    seen = {key: dataset for key, dataset in datasets.items() if not dataset.is_stand_in}
    summaries = data_checks.before_training(spec, seen, in_earnest=weights)

    searches = []
    for (name, seed), dataset in datasets.items():  # seed by seed, so that a run cut short has whole comparisons
        baseline = recipe_for(spec, dataset, optimizers[0], seed, models).untrained()
        searches.append(SearchPlan(Cell.untrained(name, seed), baseline, Problem({}, seed, [0], 0), None))
        entrants = []
        for optimizer in optimizers:
            checkpoint = int(models.sizes[name] * (1 + states[optimizer.key])) + 100_000  # and the file's header
            entrants.append(_OptimizerRecipe(optimizer, recipe_for(spec, dataset, optimizer, seed, models), checkpoint))
        for entrant in entrants if "full" in spec.modes else []:
            _check_warmup_of_largest_batch(entrant.optimizer, entrant.recipe)
        for team, mode in _teams(spec, entrants):
            searches += _searches(spec, name, team, mode)
    for caveat in dict.fromkeys(_caveats(prepared, searches)):
        log.warning(caveat)

    fingerprints = {f"data {name}, seed {seed}": dataset.fingerprint for (name, seed), dataset in seen.items()}
    fingerprints |= {
        f"text of data {name}": dataset.whole_corpus for (name, seed), dataset in seen.items() if seed == spec.seeds[0]
    }
    targets = {direction.target for dataset in datasets.values() for direction in dataset.directions}
    fingerprints |= metric_checks.fingerprints(spec.metrics or [], targets)
    fingerprints["pretrained weights"] = models.fingerprints.get(getattr(spec.model, "pretrained", ""), "")
    fingerprints |= {f"pretrained weights {name}": value for name, value in models.fingerprints.items()}
    if isinstance(spec.model, T5):
        fingerprints |= settings_fingerprints(spec.model.pretrained)
    fingerprints |= {f"code of optimizer {c.entry.name}": c.row for c in optimizers if c.row not in OPTIMIZERS}
    return Plan(spec, datasets, optimizers, models.sizes, fingerprints, searches, summaries)


class _OptimizerRecipe(NamedTuple):
    optimizer: OptimizerEntry
    recipe: Recipe
    checkpoint_bytes: int


def _check_warmup_of_largest_batch(optimizer: OptimizerEntry, recipe: Recipe) -> None:
    """Warm-up counts a trial's own steps, and the largest batch gets through its epochs in the fewest."""

    def highest(key: str, otherwise: int) -> int:
        values = optimizer.whole_space[key].values if key in optimizer.whole_space else [otherwise]
        return max(int(value or 0) for value in values)

    batch_size = highest("train.batch_size", recipe.train.batch_size)
    steps = recipe.with_params({"train.batch_size": batch_size}).steps
    if highest("train.warmup_steps", recipe.train.warmup_steps or 0) > steps:
        searched = "train.warmup_steps" in optimizer.whole_space
        raise BadSpec(
            optimizer.where("train.warmup_steps") if searched else "train.warmup_steps",
            f"a training with train.batch_size = {batch_size} has only {steps} steps. "
            "Warm up for fewer, or use `train.schedule: warmup`, which takes a tenth of each training.",
        )


def _teams(spec: ExperimentSpec, entrants: list[_OptimizerRecipe]) -> list[tuple[list[_OptimizerRecipe], Mode]]:
    """The optimizers that share a search, in each mode. Without `search.joint`, or untuned, each is alone."""
    shared = [mode for mode in spec.modes if spec.search.joint and mode != "default"]
    alone = [([entrant], mode) for entrant in entrants for mode in spec.modes if mode not in shared]
    return alone + [(entrants, mode) for mode in shared]


def _searches(spec: ExperimentSpec, dataset: str, team: list[_OptimizerRecipe], mode: Mode) -> Iterator[SearchPlan]:
    search, first = spec.search, team[0].recipe
    optimizers = {entrant.optimizer.entry.name: entrant.optimizer for entrant in team}
    budget = first.steps if mode == "default" else math.floor(search.budget * first.steps + 1e-9)
    space = _space(optimizers, mode)
    problem = Problem(
        space, first.seed, first.grid, budget, search.eta, search.parallel, search.first_rung, first.can_exist
    )
    # A training is shared, so it is tested wherever any trial could end, whichever search comes to it first.
    tested = {"tested": frozenset(possible_ends(problem) if search.test_trials else ())}
    recipes = {entrant.optimizer.entry.name: entrant.recipe.model_copy(update=tested) for entrant in team}
    ranges = [search.space, *(entry.space for entry in spec.optimizers)] if "full" in spec.modes else []
    planned = SearchPlan(
        Cell(dataset, "+".join(optimizers), mode, "none", first.seed),
        next(iter(recipes.values())),
        problem,
        untuned,
        max(entrant.checkpoint_bytes for entrant in team),
        choices=recipes if len(team) > 1 else {},
        decodings_differ=any(key.startswith("generate.") for key in chain(*ranges)),
    )
    if mode == "default":
        yield planned
        return
    sweeps: dict[Value, Sweep] = {name: optimizer.sweep for name, optimizer in optimizers.items() if optimizer.sweep}
    sweep_steps = first.steps * max((sweep.points for sweep in sweeps.values()), default=0)
    for name in spec.strategies:
        strategy = STRATEGIES[name].strategy
        if sweeps:
            strategy = then_sweep(strategy, sweeps if planned.choices else sweeps[planned.cell.optimizer])
        yield replace(planned, cell=planned.cell._replace(strategy=name), strategy=strategy, sweep_steps=sweep_steps)


def _space(optimizers: dict[str, OptimizerEntry], mode: Mode) -> Space:
    each = {name: optimizer.space(mode) for name, optimizer in optimizers.items()}
    return joined(each) if len(each) > 1 else next(iter(each.values()))


def _caveats(prepared: CheckedSpec, searches: list[SearchPlan]) -> Iterator[str]:
    spec = prepared.spec
    full_batch = {optimizer.entry.name for optimizer in prepared.optimizers if optimizer.method.full_batch}
    for planned in searches:
        cell = planned.cell
        if cell.strategy in STRATEGIES and (caveat := STRATEGIES[cell.strategy].caveat(planned.problem)):
            yield caveat
        for name in sorted(full_batch & {cell.optimizer, *planned.choices}) if cell.seed == spec.seeds[0] else []:
            batches = len(prepared.datasets[cell.dataset, cell.seed].splits["train"]) / spec.train.batch_size
            yield (
                f"Each step of {name} reads all of {cell.dataset}'s training split, which is {batches:,.0f} "
                "batches. It is charged as one step, so its scores are not at equal compute."
            )


def recipe_for(
    spec: ExperimentSpec, dataset: Dataset, optimizer: OptimizerEntry, seed: int, models: ModelInfo | None = None
) -> Recipe:
    train = spec.train
    steps = train.steps
    pairs = len(dataset.splits["train"])
    if steps is None:
        assert train.epochs is not None
        steps = steps_in(train.epochs, pairs, train.batch_size)
    train.check_warmup(steps)
    return Recipe(
        data=dataset.fingerprint,
        weights=models.fingerprints if models else {},
        model=spec.model,
        optimizer=optimizer.row,
        hyperparameters=optimizer.untuned,
        seed=seed,
        train=train,
        steps=steps,
        length=steps,
        generate=spec.generate,
        objective=spec.search.objective,
        metrics=spec.metrics or [],
        pairs=None if optimizer.method.full_batch else pairs,  # no batch size changes what its steps cost
    )
