"""Trains once, in this process, with no Ray: the way to put a breakpoint in the loop."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from raybench.errors import BadInput, unknown
from raybench.execution import machine as machines
from raybench.execution.plan import prepare, recipe_for
from raybench.execution.rehearsal import check_optimizer
from raybench.records import rows
from raybench.records.results import load_results
from raybench.spec import loading, stored

OnStep = Callable[[int, int], None]  # the step, and the last step
OnEvaluation = Callable[[rows.Evaluation], None]


def train_spec(
    source: loading.Source, overrides: Mapping[str, Any], on_step: OnStep, on_evaluation: OnEvaluation
) -> rows.Final:
    """The first corpus, optimizer and seed, untuned."""
    return _train(source, overrides, None, on_step, on_evaluation)


def train_trial(
    folder: Path, trial_id: str, overrides: Mapping[str, Any], on_step: OnStep, on_evaluation: OnEvaluation
) -> rows.Final:
    """A recorded trial, as far as it went, on the threads that it had."""
    results = load_results(folder)
    trials = {trial.id: trial for trial in results.trials}
    if trial_id not in trials:
        hint = unknown("trial", trial_id, trials).partition(" Choose from")[0]
        raise BadInput(f"{folder}: {hint} The ids are in the trial column of trials.csv.")
    stored.refuse_code(results.start.spec, overrides, folder)
    overrides = {"resources.threads": results.start.threads, "resources.workers": 1, **overrides}
    return _train(results.start.spec, overrides, trials[trial_id], on_step, on_evaluation)


def _train(
    source: loading.Source,
    overrides: Mapping[str, Any],
    trial: rows.Trial | None,
    on_step: OnStep,
    on_evaluation: OnEvaluation,
) -> rows.Final:
    with loading.opened(source, overrides) as spec:
        data, seed = spec.data[0], spec.seeds[0]
        if trial:
            data, seed = next(data for data in spec.data if data.name == trial.cell.dataset), trial.cell.seed
        spec, datasets, contenders = prepare(spec.model_copy(update={"data": [data], "seeds": [seed]}))
        [dataset] = datasets.values()
        name = trial and trial.params.get("optimizer", trial.cell.optimizer)
        contender = next(c for c in contenders if name in (None, c.entry.name))
        machine = machines.this_machine(spec.resources)
        device = machines.device_for(spec.resources, machine)
        workers = spec.resources.workers if device == "tpu" else 1  # one process drives all of a trial's chips
        resources = spec.resources.model_copy(update={"slots": 1, "workers": workers, "slots_per_gpu": 1})
        machines.most_slots(resources, machine)
        check_optimizer(contender, untuned=trial is None)

        import torch

        from raybench.training.bench import Bench
        from raybench.training.devices import open_place
        from raybench.training.finals import run_final

        torch.set_num_threads(resources.threads or machine.cpus)
        recipe = recipe_for(spec, dataset, contender, seed)
        if trial:
            recipe = recipe.with_params(trial.params).with_length(trial.length)
        place = open_place(device, resources)
        bench = Bench(recipe.model, dataset, place)

    if trial:
        recipe = recipe.model_copy(
            update={"weights": {getattr(recipe.model, "pretrained", ""): bench.model.fingerprint()}}
        )
        if recipe.training != trial.training and all(map(stored.changes_no_result, overrides)):
            raise BadInput(
                f"the data, the pretrained model or the optimizer's code has changed since {trial.id} ran. Restore it."
            )
    until = min(trial.steps, recipe.steps) if trial else recipe.length
    return run_final(
        bench, recipe, until=until, on_step=lambda step: on_step(step, until), on_evaluation=on_evaluation
    )[0]
