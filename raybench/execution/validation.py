"""Makes those of a run's checks that need neither data, nor a model, nor the user's code."""

from raybench.execution import checks, machine, rehearsal, spaces
from raybench.execution.spaces import Contender
from raybench.records.folder import Folder
from raybench.runtime.shape import Machine
from raybench.spec.experiment import Experiment
from raybench.spec.recipe import Recipe
from raybench.tracking.writer import choose_uri


def check_spec(spec: Experiment) -> None:
    """Raises the `BadSpec` that running the spec would raise on any machine. Warnings are left to the run."""
    if spec.tracking.uri:
        choose_uri(spec.tracking.uri, Folder(spec.name))
    contenders = spaces.contenders(spec, load_classes=False)
    checks.check_names(spec)
    spec.train.check_warmup(spec.train.steps or 0)
    for contender in contenders:
        list(rehearsal.check_sections(contender, _recipe_without_data(spec, contender)))
    if spec.resources.device != "auto":
        machine.least_shape(spec.resources, Machine("any cluster", [], open_ended=True))
    spaces.check_modes(spec, contenders)
    checks.check_trains(spec)
    for contender in contenders:
        if contender.entry.constructor is None and _has_values_of_the_spec(contender):  # the check imports torch
            rehearsal.check_optimizer(contender, untuned="default" in spec.modes)


def _has_values_of_the_spec(contender: Contender) -> bool:
    return bool(contender.entry.fixed or contender.sweep or contender.whole_space != contender.method.space)


def _recipe_without_data(spec: Experiment, contender: Contender) -> Recipe:
    steps = spec.train.steps or 0  # a length in epochs isn't known yet, and no warm-up is too long for 0
    return Recipe(
        data="",
        weights={},
        model=spec.model,
        optimizer=contender.row,
        hyperparameters=contender.untuned,
        seed=spec.seeds[0],
        train=spec.train,
        steps=steps,
        length=steps,
        generate=spec.generate,
        objective=spec.search.objective,
        metrics=[],
    )
