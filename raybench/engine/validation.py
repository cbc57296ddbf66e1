"""Makes those of a run's checks that need neither data, nor a model, nor the user's code."""

from raybench.engine import machine, preflight, spaces, spec_checks
from raybench.engine.spaces import OptimizerEntry
from raybench.executors.layout import Machine
from raybench.results.folder import ResultsFolder
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.recipe import Recipe
from raybench.tracking.writer import choose_uri


def check_spec(spec: ExperimentSpec) -> None:
    """Raises the `BadSpec` that running the spec would raise on any machine. Warnings are left to the run."""
    if spec.tracking.uri:
        choose_uri(spec.tracking.uri, ResultsFolder(spec.name))
    optimizers = spaces.optimizer_entries(spec, load_classes=False)
    spec_checks.check_names(spec)
    spec.train.check_warmup(spec.train.steps or 0)
    for optimizer in optimizers:
        list(preflight.check_sections(optimizer, _recipe_without_data(spec, optimizer)))
    if spec.resources.device != "auto":
        machine.smallest_layout(spec.resources, Machine("any cluster", [], open_ended=True))
    spaces.check_modes(spec, optimizers)
    spec_checks.check_trains(spec)
    for optimizer in optimizers:
        if optimizer.entry.constructor is None and _has_values_of_the_spec(optimizer):  # the check imports torch
            preflight.check_optimizer(optimizer, untuned="default" in spec.modes)


def _has_values_of_the_spec(optimizer: OptimizerEntry) -> bool:
    return bool(optimizer.entry.fixed or optimizer.sweep or optimizer.whole_space != optimizer.method.space)


def _recipe_without_data(spec: ExperimentSpec, optimizer: OptimizerEntry) -> Recipe:
    steps = spec.train.steps or 0  # a length in epochs isn't known yet, and no warm-up is too long for 0
    return Recipe(
        data="",
        weights={},
        model=spec.model,
        optimizer=optimizer.row,
        hyperparameters=optimizer.untuned,
        seed=spec.seeds[0],
        train=spec.train,
        steps=steps,
        length=steps,
        generate=spec.generate,
        objective=spec.search.objective,
        metrics=[],
    )
