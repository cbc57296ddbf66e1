"""The plan: every search of an experiment, in the order in which they start."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from raybench.corpora.dataset import Dataset
from raybench.errors import BadSpec
from raybench.execution import checks, inspection, rehearsal, spaces
from raybench.execution.spaces import Contender
from raybench.execution.survey import Survey, survey
from raybench.optimizers.table import OPTIMIZERS
from raybench.records.rows import Cell
from raybench.search.grid import then_sweep, untuned
from raybench.search.ledger import Strategy
from raybench.search.problem import Problem
from raybench.search.table import STRATEGIES
from raybench.spec.experiment import Experiment, Mode
from raybench.spec.recipe import Recipe

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    spec: Experiment  # with every default filled in
    datasets: dict[tuple[str, int], Dataset]  # by name and seed, seed by seed
    contenders: list[Contender]


@dataclass(frozen=True)
class Planned:
    """A search, or an untrained baseline, which has no strategy."""

    cell: Cell
    recipe: Recipe  # before any trial's values
    problem: Problem
    strategy: Strategy | None
    checkpoint_bytes: int = 0
    sweep_steps: int = 0

    @property
    def decodes_again(self) -> bool:
        """Whether its trials are likely to differ in decoding alone, which makes every checkpoint worth keeping."""
        decoding = {key for key in self.problem.space if key.startswith("generate.")} if self.recipe.decoding else set()
        continuous = any(math.isinf(values.size) for key, values in self.problem.space.items() if key not in decoding)
        return bool(decoding) and (self.cell.strategy == "grid" or not continuous)


@dataclass(frozen=True)
class Plan:
    spec: Experiment
    datasets: dict[tuple[str, int], Dataset]
    contenders: list[Contender]
    model_bytes: dict[str, int]  # by dataset
    fingerprints: dict[str, str]  # of all that lies outside the spec, by a description
    searches: list[Planned]


def prepare(spec: Experiment) -> Prepared:
    """The checks that need no model, so that most mistakes are found within a second or two."""
    contenders = spaces.contenders(spec)
    spec, corpora = checks.settle(spec)
    datasets = {(corpus.name, seed): corpus.draw(seed) for seed in spec.seeds for corpus in corpora}
    for contender in contenders:
        rehearsal.check_sections(contender, recipe_for(spec, next(iter(datasets.values())), contender, spec.seeds[0]))
    return Prepared(spec, datasets, contenders)


def make_plan(prepared: Prepared, *, weights: bool = True) -> Plan:
    """Without `weights`, no pretrained weights are downloaded, and the plan can only be priced."""
    spec, datasets, contenders = prepared
    spaces.check_modes(spec, contenders)
    if spec.train.steps == 0:
        raise BadSpec("train.steps", "an experiment needs a step or more. `raybench train` takes 0, to score a model.")
    states = {c.key: rehearsal.check_optimizer(c, untuned="default" in spec.modes) for c in contenders}
    models = survey(spec, datasets, contenders, weights=weights)

    inspection.before_training(spec, datasets, in_earnest=weights)

    searches = []
    for (name, seed), dataset in datasets.items():  # seed by seed, so that a run cut short has whole comparisons
        baseline = recipe_for(spec, dataset, contenders[0], seed, models).untrained()
        searches.append(Planned(Cell.untrained(name, seed), baseline, Problem({}, seed, [0], 0), None))
        for contender in contenders:
            recipe = recipe_for(spec, dataset, contender, seed, models)
            checkpoint = int(models.sizes[name] * (1 + states[contender.key])) + 100_000  # and the file's header
            for mode in spec.modes:
                searches += _searches(spec, name, contender, mode, recipe, checkpoint)
    for caveat in dict.fromkeys(_caveats(prepared, searches)):
        log.warning(caveat)

    fingerprints = {f"data {name}, seed {seed}": dataset.fingerprint for (name, seed), dataset in datasets.items()}
    fingerprints["pretrained weights"] = models.fingerprints.get(getattr(spec.model, "pretrained", ""), "")
    fingerprints |= {f"pretrained weights {name}": value for name, value in models.fingerprints.items()}
    fingerprints |= {f"code of optimizer {c.entry.name}": c.row for c in contenders if c.row not in OPTIMIZERS}
    return Plan(spec, datasets, contenders, models.sizes, fingerprints, searches)


def _searches(
    spec: Experiment, dataset: str, contender: Contender, mode: Mode, recipe: Recipe, checkpoint: int
) -> Iterator[Planned]:
    search, seed, sweep = spec.search, recipe.seed, contender.sweep
    cell = Cell(dataset, contender.entry.name, mode, "none", seed)
    if mode == "default":
        yield Planned(cell, recipe, Problem({}, seed, recipe.grid, recipe.steps), untuned, checkpoint)
        return
    budget = math.floor(search.budget * recipe.steps + 1e-9)
    problem = Problem(contender.space(mode), seed, recipe.grid, budget, search.eta, search.parallel, search.first_rung)
    for name in spec.strategies:
        strategy = then_sweep(STRATEGIES[name].strategy, sweep) if sweep else STRATEGIES[name].strategy
        sweep_steps = sweep.points * recipe.steps if sweep else 0
        yield Planned(cell._replace(strategy=name), recipe, problem, strategy, checkpoint, sweep_steps)


def _caveats(prepared: Prepared, searches: list[Planned]) -> Iterator[str]:
    spec = prepared.spec
    full_batch = {contender.entry.name for contender in prepared.contenders if contender.method.full_batch}
    for planned in searches:
        cell = planned.cell
        if cell.strategy in STRATEGIES and (caveat := STRATEGIES[cell.strategy].caveat(planned.problem)):
            yield caveat
        if cell.optimizer in full_batch and cell.seed == spec.seeds[0]:
            batches = len(prepared.datasets[cell.dataset, cell.seed].splits["train"]) / spec.train.batch_size
            yield (
                f"Each step of {cell.optimizer} reads all of {cell.dataset}'s training split, which is {batches:,.0f} "
                "batches. It is charged as one step, so its scores are not at equal compute."
            )


def recipe_for(
    spec: Experiment, dataset: Dataset, contender: Contender, seed: int, models: Survey | None = None
) -> Recipe:
    train = spec.train
    steps = train.steps
    if steps is None:
        assert train.epochs is not None
        steps = max(1, round(train.epochs * math.ceil(len(dataset.splits["train"]) / train.batch_size)))
    if (train.warmup_steps or 0) > steps > 0:
        raise BadSpec("train.warmup_steps", f"a training has only {steps} steps. Warm up for fewer.")
    return Recipe(
        data=dataset.fingerprint,
        weights=models.fingerprints if models else {},
        model=spec.model,
        optimizer=contender.row,
        hyperparameters=contender.untuned,
        seed=seed,
        train=train,
        steps=steps,
        length=steps,
        generate=spec.generate,
        objective=spec.search.objective,
        metrics=spec.metrics or [],
    )
