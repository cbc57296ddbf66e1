"""Runs one training in this process, with no search, for `raybench train`."""

import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from raybench.engine import data_checks
from raybench.engine import machine as machines
from raybench.engine.plan import CheckedSpec, prepare, recipe_for
from raybench.engine.preflight import check_optimizer
from raybench.errors import AllHeldOut, BadInput, unknown
from raybench.results import rows
from raybench.results.index import FolderIndex
from raybench.spec import loading, stored
from raybench.spec.experiment import ExperimentSpec

StepCallback = Callable[[int, int], None]  # is given the current step and the last step
EvaluationCallback = Callable[[rows.Evaluation], None]

log = logging.getLogger(__name__)


def train_spec(
    source: loading.SpecSource, overrides: Mapping[str, Any], on_step: StepCallback, on_evaluation: EvaluationCallback
) -> rows.Final:
    """Trains the spec's first optimizer, untuned, on its first corpus and seed."""
    return _train(source, overrides, None, on_step, on_evaluation)


def train_trial(
    folder: Path, trial_id: str, overrides: Mapping[str, Any], on_step: StepCallback, on_evaluation: EvaluationCallback
) -> rows.Final:
    """Repeats a recorded trial as far as it went, with the number of threads that it had."""
    results = FolderIndex.read(folder)
    trials = {trial.id: trial for trial in [*results.trials, *results.earlier_trials]}
    if trial_id not in trials:
        hint = unknown("trial", trial_id, trials).partition(" Choose from")[0]
        raise BadInput(f"{folder}: {hint} The ids are in the trial column of trials.csv.")
    stored.refuse_code(results.start.spec, trials[trial_id].optimizer, overrides, folder)
    overrides = {"resources.threads": results.start.threads, "resources.workers": 1, **overrides}
    return _train(results.start.spec, overrides, trials[trial_id], on_step, on_evaluation)


def _train(
    source: loading.SpecSource,
    overrides: Mapping[str, Any],
    trial: rows.TrialRecord | None,
    on_step: StepCallback,
    on_evaluation: EvaluationCallback,
) -> rows.Final:
    with loading.opened(source, overrides) as spec:
        spec = _without_hang_limit(spec)
        spec, datasets, (optimizer, *_) = _prepared(_narrowed(spec, trial))
        [dataset] = datasets.values()
        [seed] = spec.search_seeds
        name = str(spec.data[0].name)
        log.info("%s: %s", name, data_checks.sizes(dataset))
        data_checks.warn(name, data_checks.overlap(dataset))
        machine = machines.this_machine(spec.resources)
        device = machines.device_for(spec.resources, machine)
        workers = spec.resources.workers if device == "tpu" else 1  # one process drives all of a trial's chips
        resources = spec.resources.model_copy(update={"slots": 1, "workers": workers, "slots_per_gpu": 1})
        machines.smallest_layout(resources, machine)
        if trial is None:  # a trial's run has made this check
            check_optimizer(optimizer, untuned=True)

        import torch

        from raybench.training.accelerators import open_accelerator
        from raybench.training.finals import run_final
        from raybench.training.model_and_data import ModelAndData

        torch.set_num_threads(resources.threads or machine.cpus)
        recipe = recipe_for(spec, dataset, optimizer, seed)
        if trial:
            changed = {key.partition(".fixed.")[2] or key for key in overrides}
            params = {key: value for key, value in trial.params.items() if key not in changed}
            if trial.nominal is None:  # format 1 trained every batch size for the same steps
                recipe = recipe.model_copy(update={"pairs": None})
            recipe = recipe.with_params(params).with_length(trial.length)
        accelerator = open_accelerator(device, resources)
        model_and_data = ModelAndData(recipe.model, dataset, accelerator)
        data_checks.warn(name, data_checks.misfits(model_and_data.model, dataset))

    if trial:
        recipe = recipe.model_copy(update={"weights": {recipe.model.weights_name: model_and_data.model.fingerprint()}})
        if recipe.training != trial.training:
            differing = "The settings, the data, the pretrained model or the optimizer's code"
            log.warning("%s are not those of %s, so the scores may differ.", differing, trial.id)
    until = recipe.length
    if trial:  # a failed one must go past its last step to meet its failure again
        until = min(trial.length if trial.status == "failed" else trial.steps, recipe.steps)
    final, _ = run_final(
        model_and_data, recipe, until=until, on_step=lambda step: on_step(step, until), on_evaluation=on_evaluation
    )
    return final


def _prepared(spec: ExperimentSpec) -> CheckedSpec:
    """Lets a corpus be its own test set, as when one checks that a model can learn a few pairs by heart."""
    try:
        return prepare(spec)
    except AllHeldOut:
        [data] = spec.data
        if data.overlap:
            raise
        return prepare(spec.model_copy(update={"data": [data.model_copy(update={"overlap": "keep"})]}))


def _without_hang_limit(spec: ExperimentSpec) -> ExperimentSpec:
    """Turns the hang limit off, since the user may be waiting at a breakpoint."""
    return spec.model_copy(update={"resources": spec.resources.model_copy(update={"hang_after": math.inf})})


def _narrowed(spec: ExperimentSpec, trial: rows.TrialRecord | None) -> ExperimentSpec:
    """Keeps one model, corpus and seed. For a trial it keeps one optimizer too, so that no other's code is loaded."""
    model = trial.cell.model if trial and trial.cell.model else next(iter(spec.models))
    if model not in spec.models:
        raise BadInput(f"--set has left out the model {model}. Change only its keys.")
    spec = spec.for_model(model)
    if trial is None:
        return spec.model_copy(update={"data": spec.data[:1], "seeds": spec.search_seeds[:1]})
    of_sections = {key: values for key, values in spec.search.space.items() if "." in key}
    narrowed = {
        "data": [data for data in spec.data if data.name == trial.cell.dataset],
        "seeds": [trial.cell.seed],
        "optimizers": [entry for entry in spec.optimizers if entry.name == trial.optimizer],
        "search": spec.search.model_copy(update={"space": of_sections, "joint": False}),
    }
    if not (narrowed["data"] and narrowed["optimizers"]):
        raise BadInput(f"--set has left out the corpus or the optimizer of {trial.id}. Change only their keys.")
    return spec.model_copy(update=narrowed)
