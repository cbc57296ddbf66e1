"""`raybench.Experiment`: a spec that is checked against the built-in optimizers, strategies, metrics and corpora."""

from typing import Any

from raybench.engine import machine, preflight, spaces, spec_checks
from raybench.engine.spaces import OptimizerEntry
from raybench.executors.layout import Machine
from raybench.results.folder import ResultsFolder
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.recipe import Recipe
from raybench.tracking.writer import choose_uri


class Experiment(ExperimentSpec):
    """Datasets × models × optimizers × modes × strategies × seeds."""

    def __init__(self, /, **keys: Any) -> None:
        """Takes the keys as a file has them, and raises `BadInput` for any mistake that the spec alone shows.

        It reads no corpus, loads no model, and imports none of the code that the spec names.
        """
        super().__init__(**keys)
        spec_checks.check_names(self)
        for name in self.models:
            _check(self.for_model(name))


def _check(spec: ExperimentSpec) -> None:
    """Raises the `BadSpec` that running the spec would raise on any machine. Warnings are left to the run."""
    if spec.tracking.uri:
        choose_uri(spec.tracking.uri, ResultsFolder(spec.name))
    optimizers = spaces.optimizer_entries(spec, load_classes=False)
    spec.train.check_warmup(spec.train.steps or 0)
    for optimizer in optimizers:
        list(preflight.check_sections(optimizer, _recipe_without_data(spec, optimizer)))
    if spec.resources.device != "auto":
        machine.smallest_layout(spec.resources, Machine("any cluster", [], open_ended=True))
    spaces.check_modes(spec, optimizers)
    spec_checks.check_trains(spec)
    for optimizer in optimizers:
        # This check imports torch, so it is skipped for an optimizer that has only the registry's values.
        if optimizer.entry.constructor is None and _is_customized(optimizer):
            preflight.check_optimizer(optimizer, untuned="default" in spec.modes)


def _is_customized(optimizer: OptimizerEntry) -> bool:
    return bool(optimizer.entry.fixed or optimizer.sweep or optimizer.given_keys)


def _recipe_without_data(spec: ExperimentSpec, optimizer: OptimizerEntry) -> Recipe:
    steps = spec.train.steps or 0  # a length in epochs isn't known yet, and no warm-up is too long for 0
    return Recipe(
        data="",
        weights={},
        model=spec.model,
        optimizer=optimizer.row,
        hyperparameters=optimizer.untuned,
        seed=spec.search_seeds[0],
        train=spec.train,
        steps=steps,
        length=steps,
        generate=spec.generate,
        objective=spec.search.objective,
        metrics=[],
    )
