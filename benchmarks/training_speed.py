"""Target tokens a second in training, and the seconds that an evaluation takes, for a spec's first recipe.

    python benchmarks/training_speed.py SPEC [KEY=VALUE ...] [--seconds 5] [--trials 1]

With several trials, each is a process of its own, and all train at once on one device.
"""

import argparse
import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier

import torch

from raybench.engine.plan import prepare, recipe_for
from raybench.spec import loading, overrides
from raybench.training import accelerators
from raybench.training.model_and_data import ModelAndData
from raybench.training.trainer import Trainer

WARM_UP_STEPS = 10
WARM_UP_STEPS_AT_FIXED_SHAPES = 100  # in which most shapes are captured or compiled


def trial(source: str, settings: list[str], seconds: float, together: Barrier) -> tuple[str, float, float, float]:
    spec, datasets, optimizers = prepare(loading.load(source, overrides.parse(settings)))
    torch.set_num_threads(spec.resources.threads or 1)
    kind = spec.resources.device
    accelerator = accelerators.open_accelerator(
        ("cuda" if accelerators.count("cuda") else "cpu") if kind == "auto" else kind, spec.resources
    )
    dataset = next(iter(datasets.values()))
    recipe = recipe_for(spec, dataset, optimizers[0], spec.search_seeds[0])
    training = Trainer(ModelAndData(recipe.model, dataset, accelerator), recipe)
    training.train(WARM_UP_STEPS_AT_FIXED_SHAPES if accelerator.fixed_shapes else WARM_UP_STEPS)
    accelerator.synchronize()
    together.wait()

    started, tokens = time.perf_counter(), training.tokens
    for step in itertools.count(training.step + 1):
        training.train(step)
        if time.perf_counter() - started > seconds:
            break
    accelerator.synchronize()
    speed = (training.tokens - tokens) / (time.perf_counter() - started)
    peak = torch.cuda.max_memory_allocated() / 1e9 if accelerator.device.type == "cuda" else float("nan")
    together.wait()
    return accelerator.describe(), speed, peak, training.evaluate(recipe.metrics[:1]).eval_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--trials", type=int, default=1)
    arguments = parser.parse_args()
    settings = [*arguments.settings, f"resources.slots_per_gpu={arguments.trials}"]
    context = multiprocessing.get_context("fork")  # nothing has touched the device yet
    with context.Manager() as manager, ProcessPoolExecutor(arguments.trials, context) as pool:
        work = trial, arguments.spec, settings, arguments.seconds, manager.Barrier(arguments.trials, timeout=600)
        running = [pool.submit(*work) for _ in range(arguments.trials)]
        names, speeds, peaks, evaluations = zip(*(future.result() for future in running), strict=True)
    print(
        f"{names[0]}, {arguments.trials} at once: {sum(speeds):,.0f} target tokens a second in all, "
        f"{max(peaks):.1f} GB each on the card, {max(evaluations):.2f} s for the validation loss"
    )


if __name__ == "__main__":
    main()
