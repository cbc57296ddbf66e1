"""What does a corpus the size of WMT's cost, in time and in each process's memory?

    python benchmarks/large_corpus.py train.en train.de [--pairs 4500000] [--set model.family=t5]

The two files' lines are repeated, each time with another number in front, up to a tenth of the size and up to all of
it. For each size a driver reads, checks, cuts and tokenizes the corpus into an empty cache, as `raybench run` does. A
second driver finds it cached. Then two workers open it at once, with the model, and fetch batches all over it.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil

from raybench.spec import loading, overrides

BATCHES = 5000


def usage(started: float) -> str:
    own = resource.getrusage(resource.RUSAGE_SELF)
    return (
        f"{time.monotonic() - started:.0f} s, {own.ru_utime + own.ru_stime:.0f} s of CPU, {own.ru_maxrss / 1e6:.2f} GB"
    )


def driver(document: dict[str, Any], changes: dict[str, Any]) -> tuple[str, Any]:
    started = time.monotonic()
    from raybench.engine import data_checks
    from raybench.engine.plan import prepare

    spec, datasets, _ = prepare(loading.load(document, changes))
    read = usage(started)
    data_checks.before_training(spec, datasets, tokenize=True)
    return f"read by {read}; tokenized by {usage(started)}", (spec.model, *datasets.values())


def worker(model: Any, dataset: Any, both_done: Any) -> str:
    started = time.monotonic()
    import torch

    from raybench.training.accelerators import Accelerator
    from raybench.training.batches import batch_at
    from raybench.training.model_and_data import ModelAndData

    model_and_data = ModelAndData(model, dataset, Accelerator(torch.device("cpu")))
    for step in range(BATCHES):
        batch_at(model_and_data.examples["train"], 64, 1, step)
    both_done.wait()
    tokens = [region for region in psutil.Process().memory_maps() if "/tokens/" in region.path]
    both_done.wait()
    mapped, shared = (sum(getattr(region, kind) for region in tokens) / 1e9 for kind in ("rss", "pss"))
    return f"{usage(started)}, of which {mapped:.2f} GB are mapped tokens, and {2 * (mapped - shared):.2f} GB shared"


def measure(files: list[Path], pairs: int, changes: dict[str, Any], folder: Path) -> None:
    os.environ["RAYBENCH_CACHE"] = str(folder / "cache")
    for file, side in zip(files, ("en", "de"), strict=True):
        lines = islice(cycle(file.read_bytes().rstrip(b"\n").split(b"\n")), pairs)
        with (folder / f"train.{side}").open("wb") as out:
            out.writelines(b"%d %s\n" % numbered for numbered in enumerate(lines))
    print(f"{pairs:,} pairs, {sum(file.stat().st_size for file in folder.iterdir()) / 1e9:.2f} GB", flush=True)
    document = {"data": {"path": folder / "train", "source": "en", "target": "de", "validation_sample": "by_seed"}}
    document["model"] = {"vocabulary": "words"}
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2, spawn, max_tasks_per_child=1) as pool, spawn.Manager() as manager:
        for label in ("first driver", "second driver"):
            report, (model, dataset) = pool.submit(driver, document, changes).result()
            print(f"  {label}: {report}", flush=True)
        barrier = manager.Barrier(2)
        for future in [pool.submit(worker, model, dataset, barrier) for _ in range(2)]:
            print(f"  worker: {future.result()}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs=2)
    parser.add_argument("--pairs", type=int, default=4_500_000)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    for size in (arguments.pairs // 10, arguments.pairs):
        with tempfile.TemporaryDirectory() as scratch:
            measure(arguments.files, size, overrides.parse(arguments.set), Path(scratch))
