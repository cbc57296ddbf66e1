"""Turns a spec into a plan: every search of the experiment, in the order in which they start.

`prepare` makes the quick checks and reads the corpora. `make_plan` then tries the optimizers and the model.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from raybench.corpora.dataset import Dataset
from raybench.engine import data_checks, fingerprints, listed_models, own_models, preflight, priors, spaces, spec_checks
from raybench.engine.model_info import MemoryCheck, ModelInfo, inspect_models
from raybench.engine.spaces import OptimizerEntry
from raybench.errors import BadSpec
from raybench.params import Params, Value
from raybench.results.rows import Cell, DataSummary, Prior, Start
from raybench.search.grid import then_sweep, untuned
from raybench.search.halving import possible_ends
from raybench.search.loading import load_strategies, try_sampler
from raybench.search.problem import ONLY_OPTIMIZER, Problem
from raybench.search.registry import StrategyInfo, described
from raybench.search.study import Strategy, Trial
from raybench.spec.base import Mode
from raybench.spec.experiment import ExperimentSpec, Sweep
from raybench.spec.model_list import UNNAMED, blamed_on_entry
from raybench.spec.recipe import Recipe
from raybench.spec.space import OPTIMIZER, Space, joined, plain
from raybench.spec.steps import StepScale, steps_in
from raybench.spec.train import STEADY_SCHEDULES
from raybench.training.footprint import Footprint

_CHECKPOINT_HEADER_BYTES = 100_000
_MOST_BUDGET_TO_KEEP_WEIGHTS = 50  # above it, one more training costs less than writing every trial's weights

log = logging.getLogger(__name__)


class CheckedSpec(NamedTuple):
    """What `prepare` returns: a spec that has passed the quick checks, with its data and optimizers."""

    spec: ExperimentSpec  # with every default filled in
    datasets: dict[tuple[str, int], Dataset]  # by name and seed, seed by seed
    optimizers: list[OptimizerEntry]  # with the ranges of the first model


@dataclass(frozen=True)
class SearchPlan:
    """A search, or an untrained baseline, which has no strategy."""

    cell: Cell
    recipe: Recipe  # before any trial's values
    problem: Problem
    strategy: Strategy | None
    checkpoint_bytes: int = 0  # an upper estimate for one checkpoint
    trained_bytes: int = 0  # of the weights that training changes, which are all that a trial keeps for its final
    sweep_steps: int = 0  # spent after the budget, on the sweep of the winner's learning rate
    choices: dict[str, Recipe] = field(default_factory=dict)  # in a joint search, each optimizer's recipe
    decodings_differ: bool = False  # some search of the experiment may decode one of its trainings in another way
    in_race: bool = False  # it trains an earlier search's winner on a fresh seed

    @property
    def is_one_training(self) -> bool:
        """Whether it has one trial, which must win, so that its final can answer that trial too."""
        return self.in_race or self.cell.mode == "default"

    @property
    def keeps_weights(self) -> bool:
        """Whether its trials keep their weights, so that the winner needs no second training."""
        is_search = self.strategy is not None and not self.is_one_training
        return is_search and self.problem.budget <= _MOST_BUDGET_TO_KEEP_WEIGHTS * self.problem.full

    def recipe_of(self, params: Params) -> Recipe:
        """Returns the recipe of a full-length trial with these values."""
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
    """All that an experiment will run. It is the same each time the same spec is run on the same inputs."""

    spec: ExperimentSpec
    datasets: dict[tuple[str, int], Dataset]
    optimizers: list[OptimizerEntry]
    model_bytes: dict[str, int]  # by dataset
    fingerprints: dict[str, str]  # see fingerprints.py
    searches: list[SearchPlan]
    data: dict[str, DataSummary]  # by dataset
    optimizer_states: dict[str, float]  # by name: the size of its state, as a multiple of the weights'
    race_templates: dict[Cell, SearchPlan]  # a whole search for each seed that a race may come to. None of them is run
    priors: dict[str, dict[str, Prior]]  # by dataset and optimizer
    footprints: list[Footprint]  # the memory that each of the largest models needs
    of_models: dict[str, "Plan"] = field(default_factory=dict)  # by name: each listed model's own plan


def prepare(spec: ExperimentSpec, *, download: bool = True) -> CheckedSpec:
    """Makes the checks that need no model, so that most mistakes are found within a second or two.

    Without `download`, nothing is fetched, and the result can only be priced.
    """
    spec = spaces.with_searched_adapter(own_models.with_classes_loaded(spec))
    optimizers = {name: spaces.optimizer_entries(spec.for_model(name)) for name in spec.models}
    spec, corpora = spec_checks.settle(spec, download=download)
    seeds = [*spec.search_seeds, *spec.race_seeds]
    datasets = {(corpus.name, seed): corpus.draw(seed) for seed in seeds for corpus in corpora}
    dataset = next(iter(datasets.values()))
    caveats: list[str] = []
    for name, entries in optimizers.items():
        own = spec.for_model(name)
        for optimizer in entries:
            caveats += preflight.check_sections(optimizer, recipe_for(own, dataset, optimizer, spec.search_seeds[0]))
        caveats += spaces.decoding_caveats(own, entries)
    for caveat in dict.fromkeys(caveats):
        log.warning(caveat)
    return CheckedSpec(spec, datasets, next(iter(optimizers.values())))


def make_plan(
    checked: CheckedSpec,
    *,
    weights: bool = True,
    last_start: Start | None = None,
    check_memory: MemoryCheck = lambda footprint: None,
) -> Plan:
    """Makes the remaining checks, and lists the searches.

    Without `weights`, no pretrained weights are downloaded, and the plan can only be priced. `last_start` is that of
    the results folder, whose priors a resumed experiment keeps.
    """
    spec = checked.spec
    plans = {}
    caveats: list[str] = []
    for index, name in enumerate(spec.models):
        own = spec.for_model(name)
        optimizers = spaces.optimizer_entries(own) if index else checked.optimizers
        own_checked = CheckedSpec(own, checked.datasets, optimizers)
        own_start = last_start.for_model(name) if last_start and name in (last_start.models or [UNNAMED]) else None
        with blamed_on_entry(index, name):
            plans[name] = _plan_for_one_model(own_checked, name, weights, own_start, check_memory)
        caveats += [*spaces.range_caveats(own, optimizers), *_caveats(own_checked, plans[name].searches)]
    for (name, seed), dataset in checked.datasets.items():
        if seed == spec.search_seeds[0]:
            data_checks.warn(name, data_checks.overlap(dataset))
    for caveat in dict.fromkeys([*caveats, *listed_models.caveats(spec, plans)]):
        log.warning(caveat)
    return listed_models.combined(spec, plans)


def _plan_for_one_model(
    checked: CheckedSpec, model_name: str, weights: bool, last_start: Start | None, check_memory: MemoryCheck
) -> Plan:
    spec, datasets, optimizers = checked
    spaces.check_modes(spec, optimizers)
    spec_checks.check_trains(spec)
    strategies = load_strategies(spec)
    first_recipes = {
        name: recipe_for(spec, dataset, optimizers[0], seed)
        for (name, seed), dataset in datasets.items()
        if seed == spec.search_seeds[0]
    }
    starts = priors.choose(spec, optimizers, first_recipes, last_start, model_name)
    state_sizes = [  # as multiples of the weights' size
        preflight.check_optimizer(optimizer, untuned="default" in spec.modes, hang_after=spec.resources.hang_after)
        for optimizer in optimizers
    ]
    states = {optimizer.entry.name: size for optimizer, size in zip(optimizers, state_sizes, strict=True)}
    models = inspect_models(spec, datasets, optimizers, states, check_memory, weights=weights)

    # A stand-in for a corpus that isn't downloaded has made-up text, so it is neither checked nor fingerprinted.
    real_datasets = {key: dataset for key, dataset in datasets.items() if not dataset.is_stand_in}
    summaries = data_checks.before_training(spec, real_datasets, model_name, tokenize=weights)

    searches = []
    for (name, seed), dataset in datasets.items():  # seed by seed, so that a run cut short has whole comparisons
        baseline = recipe_for(spec, dataset, optimizers[0], seed, models).untrained()
        searches.append(SearchPlan(Cell.untrained(name, seed), baseline, Problem({}, seed, [0], 0), None))
        candidates = []
        for optimizer, state_size in zip(optimizers, state_sizes, strict=True):
            recipe = recipe_for(spec, dataset, optimizer, seed, models)
            if "full" in spec.modes:
                _check_warmup_of_largest_batch(optimizer, recipe)
            trained_bytes = models.sizes[name].trainable_bytes
            checkpoint_bytes = int(trained_bytes * (1 + state_size)) + _CHECKPOINT_HEADER_BYTES
            prior = starts[name].get(optimizer.entry.name)
            candidates.append(_OptimizerRecipe(optimizer, recipe, checkpoint_bytes, trained_bytes, prior))
        for group, mode in _groups(spec, candidates):
            searches += _searches(spec, name, group, mode, strategies)
    race_templates = {search.cell: search for search in searches if search.cell.seed not in spec.search_seeds}
    searches = [search for search in searches if search.cell not in race_templates]
    _try_samplers(spec, searches, strategies)

    model_bytes = {name: size.total_bytes for name, size in models.sizes.items()}
    return Plan(
        spec,
        datasets,
        optimizers,
        model_bytes,
        fingerprints.of_inputs(spec, datasets, optimizers, models.fingerprints),
        searches,
        summaries,
        states,
        race_templates,
        starts,
        models.footprints,
    )


def _try_samplers(spec: ExperimentSpec, searches: list[SearchPlan], strategies: dict[str, StrategyInfo]) -> None:
    """Runs each of the user's samplers on each kind of space, so that it fails before any training."""
    for index, entry in enumerate(spec.strategies):
        own = [search.problem for search in searches if entry.sampler and search.cell.strategy == entry.name]
        for problem in {tuple(each.scale for each in problem.space.values()): problem for problem in own}.values():
            try_sampler(f"strategies.{index}", strategies[entry.name], problem)


class _OptimizerRecipe(NamedTuple):
    optimizer: OptimizerEntry
    recipe: Recipe
    checkpoint_bytes: int
    trained_bytes: int
    prior: Prior | None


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
            optimizer.range_key("train.warmup_steps") if searched else "train.warmup_steps",
            f"a training with train.batch_size = {batch_size} has only {steps} steps. "
            "Warm up for fewer, or use `train.schedule: warmup`, which takes a tenth of each training.",
        )


def _groups(spec: ExperimentSpec, candidates: list[_OptimizerRecipe]) -> list[tuple[list[_OptimizerRecipe], Mode]]:
    """Returns the optimizers that share a search, with its mode. Only `search.joint` puts several in one."""
    shared = [mode for mode in spec.modes if spec.search.joint and mode != "default"]
    alone = [([candidate], mode) for candidate in candidates for mode in spec.modes if mode not in shared]
    return alone + [(candidates, mode) for mode in shared]


def _searches(
    spec: ExperimentSpec, dataset: str, group: list[_OptimizerRecipe], mode: Mode, strategies: dict[str, StrategyInfo]
) -> Iterator[SearchPlan]:
    """Yields the searches of one group of optimizers in one mode: one for each strategy."""
    search = spec.search
    first = group[0].recipe
    optimizers = {candidate.optimizer.entry.name: candidate.optimizer for candidate in group}
    budget = first.steps if mode == "default" else math.floor(search.budget * first.steps + 1e-9)
    space = _space(optimizers, mode)
    members = dict(zip(optimizers, group, strict=True)) if len(group) > 1 else {ONLY_OPTIMIZER: group[0]}
    problem = Problem(
        space=space,
        seed=first.seed,
        grid=first.grid,
        budget=budget,
        eta=search.eta,
        parallel=search.parallel,
        first_rung=search.first_rung,
        can_exist=first.can_exist,
        priors={name: member.prior for name, member in members.items() if member.prior},
        defaults={name: member.recipe.values_of(map(plain, space)) for name, member in members.items()},
        margin=priors.margin(spec),
        decays=spec.train.schedule not in STEADY_SCHEDULES or "train.schedule" in map(plain, space),
    )
    # A training is shared, so it is tested wherever any trial could end, whichever search comes to it first.
    tested = {"tested": frozenset(possible_ends(problem) if search.test_trials else ())}
    recipes = {candidate.optimizer.entry.name: candidate.recipe.model_copy(update=tested) for candidate in group}
    ranges = [search.space, *(entry.space for entry in spec.optimizers)] if "full" in spec.modes else []
    planned = SearchPlan(
        Cell(dataset, "+".join(optimizers), mode, "none", first.seed),
        next(iter(recipes.values())),
        problem,
        untuned,
        max(candidate.checkpoint_bytes for candidate in group),
        group[0].trained_bytes,
        choices=recipes if len(group) > 1 else {},
        decodings_differ=any(key.startswith("generate.") for key in chain(*ranges)),
    )
    if mode == "default":
        yield planned
        return
    sweeps: dict[Value, Sweep] = {name: optimizer.sweep for name, optimizer in optimizers.items() if optimizer.sweep}
    sweep_steps = first.steps * max((sweep.points for sweep in sweeps.values()), default=0)
    for name, info in strategies.items():
        strategy = info.strategy
        if sweeps:
            strategy = then_sweep(strategy, sweeps if planned.choices else sweeps[planned.cell.optimizer])
        yield replace(planned, cell=planned.cell._replace(strategy=name), strategy=strategy, sweep_steps=sweep_steps)


def _space(optimizers: dict[str, OptimizerEntry], mode: Mode) -> Space:
    each = {name: optimizer.space(mode) for name, optimizer in optimizers.items()}
    return joined(each) if len(each) > 1 else next(iter(each.values()))


def _caveats(checked: CheckedSpec, searches: list[SearchPlan]) -> Iterator[str]:
    """Yields the warnings about strategies that don't suit their problem, and about full-batch optimizers."""
    spec = checked.spec
    full_batch = {optimizer.entry.name for optimizer in checked.optimizers if optimizer.info.full_batch}
    for planned in searches:
        cell = planned.cell
        caveat = described(cell.strategy).caveat(planned.problem)
        if caveat:
            yield caveat
        if cell.seed != spec.search_seeds[0]:
            continue
        for name in sorted(full_batch & {cell.optimizer, *planned.choices}):
            batches = len(checked.datasets[cell.dataset, cell.seed].splits["train"]) / spec.train.batch_size
            yield (
                f"Each step of {name} reads all of {cell.dataset}'s training split, which is {batches:,.0f} "
                "batches. It is charged as one step, so its scores are not at equal compute."
            )


def recipe_for(
    spec: ExperimentSpec, dataset: Dataset, optimizer: OptimizerEntry, seed: int, models: ModelInfo | None = None
) -> Recipe:
    """Returns the recipe of an untuned full training. Without `models`, it lacks the weights' fingerprints."""
    train = spec.train
    steps = train.steps
    pairs = len(dataset.splits["train"])
    if steps is None:
        assert train.epochs is not None
        steps = steps_in(train.epochs, pairs, train.batch_size)
    train.check_warmup(steps)
    return Recipe(
        data=dataset.fingerprint_for(system_messages=spec.model.reads_system_messages),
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
        pairs=None if optimizer.info.full_batch else pairs,  # no batch size changes what its steps cost
    )
