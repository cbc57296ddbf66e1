"""Runs one training in this process, with no search, for `raybench train`."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from raybench.corpora.dataset import Pairs
from raybench.digests import digest
from raybench.engine import data_checks, metric_checks, own_models, spaces, spec_checks
from raybench.engine import machine as machines
from raybench.engine.model_folder import ModelFolder
from raybench.engine.model_info import size_of
from raybench.engine.plan import CheckedSpec, prepare, recipe_for
from raybench.engine.preflight import check_optimizer
from raybench.errors import AllHeldOut, BadInput, BadSpec, RaybenchError, TimeUp, unknown
from raybench.report.text import hyperparameter
from raybench.results import rows
from raybench.results.folder import JOURNAL
from raybench.results.index import FolderIndex
from raybench.spec import loading, stored
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.recipe import Recipe
from raybench.spec.resources import as_time
from raybench.storage.inputs import settings_fingerprints
from raybench.training.footprint import Footprint
from raybench.training.schedules import PLATEAU

if TYPE_CHECKING:
    from raybench.training.model_and_data import ModelAndData

StepCallback = Callable[[int, int], None]  # is given the current step and the last step
EvaluationCallback = Callable[[rows.Evaluation], None]

log = logging.getLogger(__name__)


class _Training(NamedTuple):
    """A training that is ready to start."""

    spec: ExperimentSpec  # with one corpus and seed, and every default filled in
    recipe: Recipe
    loaded: "ModelAndData"
    until: int  # its last step. A repeated trial may have stopped before the recipe's end


def train(
    source: loading.SpecSource,
    overrides: Mapping[str, Any],
    on_step: StepCallback,
    on_evaluation: EvaluationCallback,
    *,
    out: str | Path | None = None,
    trial_id: str | None = None,
    all_data: bool = False,
) -> rows.Final:
    """Trains the spec's first optimizer, untuned, on its first corpus and seed, or a trial of the folder `source`.

    With `out`, the model is kept in that folder, and a training that was interrupted there goes on.
    """
    started = time.monotonic()
    folder = None if out is None else ModelFolder(out)
    trial = None
    if trial_id:
        if all_data:
            raise BadInput("--trial repeats a trial on its own data. With --all-data, give the folder's best.yaml.")
        source, overrides, trial = _recorded_trial(Path(str(source)), trial_id, overrides)
    elif isinstance(source, str | Path) and (Path(source) / JOURNAL).exists():
        best = Path(source) / "best.yaml"
        raise BadInput(f"{source} is a results folder. Give {best}, or add --trial, with an id from its trials.csv.")
    training = _ready(source, overrides, trial, all_data)

    from raybench.training.finals import run_final

    if folder:
        with folder.claimed(_key_of(training), _spec_to_repeat(training)):
            final = folder.finished()
            if final:
                log.info("%s already holds this model, so nothing is trained.", folder.root)
                _check_not_diverged(final)
                return final
            _announce(training)
            deadline = started + (training.spec.resources.time_limit or math.inf)
            notes = {"trial": trial_id, "all_data": all_data}
            return _train_into(folder, training, notes, deadline, on_step, on_evaluation)
    if training.until:
        log.warning("The model will not be kept, and the training can't be resumed. For both, add --out DIR.")
    _announce(training)
    until = training.until
    final, _ = run_final(
        training.loaded,
        training.recipe,
        until=until,
        on_step=lambda step: on_step(step, until),
        on_evaluation=on_evaluation,
    )
    _check_not_diverged(final)
    return final


def _announce(training: _Training) -> None:
    """Says what is trained, since of a whole study's spec that is only the first optimizer, untuned."""
    spec, recipe, loaded, until = training
    if not until:
        return
    settings = [f"seed {recipe.seed}"]
    if "lr" in recipe.hyperparameters:
        settings.insert(0, f"lr {hyperparameter(recipe.hyperparameters['lr'])}")
    epochs = until / math.ceil(len(loaded.dataset.splits["train"]) / recipe.train.batch_size)
    what = f"{spec.optimizers[0].name} ({', '.join(settings)})"
    log.info("Training with %s for %s steps, which is %.3g epochs.", what, f"{until:,}", epochs)


def _check_not_diverged(final: rows.Final) -> None:
    if final.curve[-1].diverged:
        kept = "" if final.best_step is None else f" Its best model until then, of step {final.best_step}, is kept."
        raise RaybenchError(f"the training diverged by step {final.curve[-1].step}.{kept} Try a lower lr.")


def _train_into(
    folder: ModelFolder,
    training: _Training,
    notes: dict[str, Any],
    deadline: float,
    on_step: StepCallback,
    on_evaluation: EvaluationCallback,
) -> rows.Final:
    """Trains from the folder's checkpoint, if it has one, and keeps the model there."""
    from raybench.models import registry as models
    from raybench.training.finals import FinalTrainer

    spec, recipe, loaded, until = training
    trainer = FinalTrainer(loaded, recipe)
    folder.resume(trainer)
    if trainer.trainer.step:
        log.info("Resuming at step %s of %s.", trainer.trainer.step, until)

    def after_step(step: int) -> None:
        is_time_up = time.monotonic() > deadline
        folder.save_if_older(trainer, 0 if is_time_up else spec.resources.checkpoint_every)
        if is_time_up:
            raise TimeUp(f"the time limit of {as_time(spec.resources.time_limit or 0)} is reached, and all is saved.")
        on_step(step, until)

    def after_evaluation(evaluation: rows.Evaluation) -> None:
        if evaluation.diverged:  # it would diverge again, and the folder is free for other settings
            folder.discard_checkpoint()
        else:
            folder.save_if_cheap(trainer)
        on_evaluation(evaluation)

    final, _ = trainer.run(until, after_step, after_evaluation)
    if final.curve[-1].diverged:
        final = trainer.test_best_before_divergence() or final
    if final.best_step is not None:
        settings = loaded.with_output_limit(recipe.generate)
        directions = loaded.dataset.directions
        folder.keep(lambda path: models.save(loaded.model, recipe.model, settings, directions, path), final, notes)
    _check_not_diverged(final)
    return final


def _key_of(training: _Training) -> str:
    """Returns a digest of all that determines which weights are kept, and their scores."""
    recipe = training.recipe
    languages = {direction.target for direction in training.loaded.dataset.directions}
    metric_code = [metric_checks.fingerprints(metric, languages) for metric in recipe.metrics]
    parts: list[Any] = [recipe.final, recipe.objective, recipe.evaluations(training.until), metric_code]
    if recipe.model.weights_name:
        parts.append(settings_fingerprints(recipe.model.weights_name))
    return digest(*parts)


def _spec_to_repeat(training: _Training) -> ExperimentSpec:
    """Returns a spec of this training alone, with a trial's values in it."""
    recipe = training.recipe
    document = loading.to_document(training.spec)
    optimizer = document["optimizers"][0] | {"space": {}, "sweep": None, "start_lr": None}
    document |= recipe.model_dump(mode="json", include={"model", "train", "generate"})
    if recipe.length != recipe.steps:
        document["train"] |= {"steps": recipe.length, "epochs": None}
    document |= {
        "optimizers": [optimizer | {"fixed": recipe.hyperparameters}],
        "modes": ["default"],
        "search": {"objective": recipe.objective},
    }
    document["resources"] |= {"storage": None, "time_limit": None}
    del document["resources"]["hang_after"]  # only this process does without it
    return loading.load(
        {key: value for key, value in document.items() if key not in ("strategies", "tracking", "report")}
    )


def _recorded_trial(
    folder: Path, trial_id: str, overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any], rows.TrialRecord]:
    """Returns the folder's spec, the overrides with the number of threads that the trial had, and the trial."""
    results = FolderIndex.read(folder)
    trials = {trial.id: trial for trial in [*results.trials, *results.earlier_trials]}
    if trial_id not in trials:
        hint = unknown("trial", trial_id, trials).partition(" Choose from")[0]
        raise BadInput(f"{folder}: {hint} The ids are in the trial column of trials.csv.")
    trial = trials[trial_id]
    # A trial from before the folder's model became a list has the last spec with one model.
    spec = next(start.spec for start in reversed(results.starts) if bool(start.models) == bool(trial.cell.model))
    stored.refuse_code(spec, trial.optimizer, overrides, folder)
    as_then = {"resources.threads": results.start.threads, "resources.workers": 1, "resources.time_limit": None}
    return spec, {**as_then, **overrides}, trial


def _ready(
    source: loading.SpecSource, overrides: Mapping[str, Any], trial: rows.TrialRecord | None, all_data: bool
) -> _Training:
    """Checks the spec, and loads the data and the model."""
    with loading.opened(source, overrides) as spec:
        spec = _narrowed(_without_hang_limit(spec), trial)
        keeps_epochs = not {"train", "train.steps"} & overrides.keys()
        spec, datasets, (optimizer, *_) = _with_all_data(spec, keeps_epochs) if all_data else _prepared(spec)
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
        if trial is None:  # a trial's run has made these checks
            state = check_optimizer(optimizer, untuned=True)
            footprint = Footprint(size_of(spec.model, dataset), optimizer.entry.name, state)
            machines.check_memory(resources, machine, footprint)
            own_models.check(spec.model, dataset, math.inf)

        import torch

        from raybench.training.accelerators import open_accelerator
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

    recipe = recipe.model_copy(update={"weights": {recipe.model.weights_name: model_and_data.model.fingerprint()}})
    until = recipe.length
    if trial:
        if recipe.training != trial.training:
            differing = "The settings, the data, the pretrained model or the optimizer's code"
            log.warning("%s are not those of %s, so the scores may differ.", differing, trial.id)
        # A failed one must go past its last step to meet its failure again.
        until = min(trial.length if trial.status == "failed" else trial.steps, recipe.steps)
    return _Training(spec, recipe, model_and_data, until)


def _with_all_data(spec: ExperimentSpec, keeps_epochs: bool) -> CheckedSpec:
    """Trains on every pair but those of the corpus's own test split. Nothing is left to validate on.

    With `keeps_epochs`, a length in steps grows with the data.
    """
    if spec.train.schedule == PLATEAU:
        raise BadSpec(
            "train.schedule", f"{PLATEAU} reads the validation loss, and --all-data leaves none. Choose another."
        )
    spec = own_models.with_classes_loaded(spec)
    optimizers = spaces.optimizer_entries(spec)
    spec, [corpus] = spec_checks.settle(spec)
    [seed] = spec.search_seeds
    if "train" not in corpus.splits:
        corpus.draw(seed)  # says which files there are
    if keeps_epochs and spec.train.steps:
        batches = math.ceil(len(corpus.as_it_is(seed, cut=True).splits["train"]) / spec.train.batch_size)
        in_epochs = spec.train.model_copy(update={"steps": None, "epochs": spec.train.steps / max(1, batches)})
        spec = spec.model_copy(update={"train": in_epochs})

    splits = dict(corpus.splits)
    splits["train"] = Pairs([*splits["train"].views, *splits.pop("validation", Pairs()).views])
    data = corpus.data.model_copy(update={"limit": corpus.data.limit.model_copy(update={"train": None})})
    dataset = replace(corpus, data=data, splits=splits).as_it_is(seed, cut=False)
    if not dataset.splits["train"]:
        corpus.draw(seed)  # says why
    return CheckedSpec(spec, {(corpus.name, seed): dataset}, optimizers)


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
