"""Finds which fast paths a model takes on this node, and times its work with and without each."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from raybench.engine.plan import prepare, recipe_for
from raybench.optimizers.registry import optimizer_info
from raybench.spec import loading
from raybench.spec.recipe import Recipe
from raybench.spec.resources import Device, Resources

if TYPE_CHECKING:
    from raybench.training.model_and_data import ModelAndData

ENOUGH_SECONDS = 0.5  # for all runs of one measurement

_MANY_WEIGHTS = 20_000_000  # with more, a CPU trains and decodes only a few pairs
_FEW_PAIRS = 8
_SOURCES = 64  # that are decoded
_STEPS_ON_ACCELERATOR = 8  # in one run, so that the host gets ahead as it does in a training
_NEW_TOKENS = 16

# The model that stands in when there is no spec. It needs no download.
STAND_IN = {
    "data": {"name": "synthetic-en-de", "limit": {"train": 256, "validation": 64, "test": 1}},
    "model": {"family": "lstm", "units": 256, "vocabulary": "words"},
    "optimizers": ["adam"],
    "train": {"steps": 100, "batch_size": 64},
    "metrics": [],
}


class PathGain(NamedTuple):
    """One fast path's state."""

    name: str
    why_off: str | None
    gains: dict[str, float]  # by activity: its seconds without this path, over its seconds with it


class Gains(NamedTuple):
    """The fast paths of one model on one device."""

    model: str
    device: str
    batch_size: int
    paths: list[PathGain]


def of_stand_in(kind: Device, resources: Resources, threads: int) -> Gains:
    """Measures the gains of a small LSTM."""
    import torch

    from raybench.training.accelerators import open_accelerator
    from raybench.training.model_and_data import ModelAndData

    torch.set_num_threads(threads)
    spec, datasets, optimizers = prepare(loading.load(STAND_IN))
    [dataset] = datasets.values()
    loaded = ModelAndData(spec.model, dataset, open_accelerator(kind, resources))
    return measure(loaded, recipe_for(spec, dataset, optimizers[0], spec.search_seeds[0]))


def measure(loaded: "ModelAndData", recipe: Recipe) -> Gains:
    """Trains and decodes to see which paths that takes, and then does so again with each one turned off."""
    from raybench import fast_paths

    on_cpu = loaded.accelerator.device.type == "cpu"
    is_slow = on_cpu and sum(weight.numel() for weight in loaded.model.parameters()) > _MANY_WEIGHTS
    batch_size = min(recipe.train.batch_size, _FEW_PAIRS) if is_slow else recipe.train.batch_size
    activities = {
        "training": _training(loaded, recipe, batch_size, steps=1 if on_cpu else _STEPS_ON_ACCELERATOR),
        "decoding": _decoding(loaded, recipe, _FEW_PAIRS if is_slow else _SOURCES),
    }
    gains: dict[str, dict[str, float]] = {}  # by path
    for activity, work in activities.items():
        work()  # this has the self-checks, which may ask for paths that the work itself doesn't
        with fast_paths.watching() as names:
            work()
        for name, on, _ in fast_paths.record():
            if name in names:
                gains.setdefault(name, {})
            if name in names and on:
                gains[name][activity] = _gain(name, work, least_runs=1 if on_cpu else 2)
    met = [status for status in fast_paths.record() if status.name in gains]
    paths = {name: PathGain(name, None if on else reason, gains[name]) for name, on, reason in met}
    for name, reason in _why_unsuited(loaded).items():
        if reason or name not in paths:
            paths[name] = PathGain(name, reason or "no batch could check it", {})
    return Gains(loaded.spec.description, loaded.accelerator.describe(), batch_size, list(paths.values()))


def _why_unsuited(loaded: "ModelAndData") -> dict[str, str | None]:
    """Returns, for each of an accelerator's three paths, what rules it out before any check, or None."""
    from raybench.training.accelerators.device_decoder import DECODING
    from raybench.training.accelerators.replaying import Replaying
    from raybench.training.graphs import REPLAY, why_not_replayed
    from raybench.training.packing import PACKING

    model, accelerator = loaded.model, loaded.accelerator
    replays = isinstance(accelerator, Replaying)
    may_pack = replays or accelerator.fixed_shapes
    return {
        PACKING: model.why_not_packed(sum(model.most_tokens)) if may_pack else "it is for a GPU or a TPU",
        REPLAY: why_not_replayed(model) if replays else "it is for a GPU",
        DECODING: "it is for a GPU or a TPU" if accelerator.device.type == "cpu" else None,
    }


def _training(loaded: "ModelAndData", recipe: Recipe, batch_size: int, steps: int) -> Callable[[], None]:
    """Returns a function that trains on the same batches at each call."""
    from raybench.training.trainer import Trainer

    changes = {"train": recipe.train.model_copy(update={"batch_size": batch_size, "schedule": "constant"})}
    by_batches = {"optimizer": "sgd", "hyperparameters": {"lr": 1e-3}}
    is_full_batch = optimizer_info(recipe.optimizer).full_batch
    trainer = Trainer(loaded, recipe.model_copy(update=changes | (by_batches if is_full_batch else {})))

    def train() -> None:
        trainer.step = 0
        trainer.train(steps)
        loaded.accelerator.synchronize()

    return train


def _decoding(loaded: "ModelAndData", recipe: Recipe, count: int) -> Callable[[], None]:
    from raybench.training.model_and_data import generate

    sources = [example.source for example in loaded.examples["validation"][:count]]
    # A barely trained model might stop at once, which would leave nothing to time.
    settings = recipe.generate.model_copy(update={"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS - 1})

    def decode() -> None:
        generate(loaded.model, sources, settings, loaded.accelerator)

    return decode


def _gain(name: str, work: Callable[[], None], least_runs: int) -> float:
    """Runs the work with and without a path in turn, and compares the shortest runs, which were disturbed least.

    An accelerator needs two runs, since its first captures or compiles.
    """
    from raybench import fast_paths

    fast: list[float] = []
    plain: list[float] = []
    while len(fast) < least_runs or sum(fast + plain) < ENOUGH_SECONDS:
        fast.append(_seconds(work))
        with fast_paths.turned_off(name):
            plain.append(_seconds(work))
    return min(plain) / min(fast)


def _seconds(work: Callable[[], None]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
