"""Measures the best learning rate of every optimizer, and rewrites raybench/search/priors.json.

    python benchmarks/priors.py CORPORA [--kind scratch]

The curves are kept in benchmarks/curves/priors.jsonl. Delete that file to train them again.

Every optimizer gets the same trainings. On the first corpus, its rate is bracketed from the middle of its range, and
on each other corpus from the first one's optimum. Its prior is the geometric mean of these optima.

Two optimizers, an adaptive one and a plain one, are also tuned with four times the steps, the batch size or the width.
Where both optima move the same way, by a factor of 1.2 or more, their mean exponent moves every optimizer's prior.
"""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import Any

import joblib
from recording import Training, recorder

from raybench.optimizers.registry import OPTIMIZERS
from raybench.search.learning_rate import Bracket, RateSpace

CURVES = Path(__file__).parent / "curves/priors.jsonl"
PRIORS = Path(__file__).parents[1] / "raybench/search/priors.json"

KINDS = {
    "scratch": [Training("lstm", corpus, 162, 16, units=48, evals=9) for corpus in ("multi30k", "wmt", "scitldr")],
    "finetune": [Training("t5", corpus, 8, 4) for corpus in ("multi30k", "xsum")],
}
FIRST_TRAININGS, LATER_TRAININGS = 5, 3
PROBES = ("adamw", "sgdm")
PROBED_FACTOR = 4
LEAST_SHIFT = 1.2
WIDTHS = (2.0, 4.0)


def optimum(training: Training, corpora: Path, optimizer: str, start: float | None) -> float:
    """Returns the best rate that a fixed number of trainings finds."""
    low, high = OPTIMIZERS[optimizer].space["lr"].bounds
    space = RateSpace(start, 2.5, low, high) if start else RateSpace(math.sqrt(low * high), 4, low, high)
    losses: dict[float, float] = {}
    for _ in range(LATER_TRAININGS if start else FIRST_TRAININGS):
        rate = Bracket(space, losses, margin=0.002).next_rate()
        if rate:
            losses[rate] = recorder(training, corpora, CURVES).curve(optimizer, rate).final
    tried = "  ".join(f"{rate:g}: {loss:.3f}" for rate, loss in sorted(losses.items()))
    print(f"{training} {optimizer}  {tried}", flush=True)
    return float(f"{Bracket(space, losses, margin=0.002).optimum:.2g}")


def prior_of(trainings: list[Training], corpora: Path, optimizer: str) -> dict[str, Any]:
    first, *others = trainings
    best = {first.corpus: optimum(first, corpora, optimizer, None)}
    best |= {training.corpus: optimum(training, corpora, optimizer, best[first.corpus]) for training in others}
    spread = statistics.stdev(map(math.log, best.values()))
    width = min(max(math.exp(2 * spread), WIDTHS[0]), WIDTHS[1])
    return {"lr": float(f"{statistics.geometric_mean(best.values()):.2g}"), "width": round(width, 1), "optima": best}


def shift_of(training: Training, corpora: Path, optimizer: str, key: str, usual: float) -> float:
    """Returns the factor by which the best rate moves when a setting is multiplied."""
    changed = training._replace(**{key: getattr(training, key) * PROBED_FACTOR})
    return round(optimum(changed, corpora, optimizer, usual) / usual, 2)


def exponent_of(shifts: list[float]) -> float:
    if min(shifts) >= LEAST_SHIFT or max(shifts) <= 1 / LEAST_SHIFT:
        return round(math.log(statistics.geometric_mean(shifts), PROBED_FACTOR), 2)
    return 0.0


def measure(trainings: list[Training], corpora: Path) -> dict[str, Any]:
    pool = joblib.Parallel(n_jobs=-1)
    names = [name for name, info in OPTIMIZERS.items() if not info.full_batch]
    priors = dict(zip(names, pool(joblib.delayed(prior_of)(trainings, corpora, name) for name in names), strict=True))

    first = trainings[0]
    settings = {}
    for key in ("steps", "batch_size", "units") if first.units else ("steps", "batch_size"):
        shifts = pool(
            joblib.delayed(shift_of)(first, corpora, name, key, priors[name]["optima"][first.corpus]) for name in PROBES
        )
        measured = dict(zip(PROBES, shifts, strict=True))
        settings[key] = {"at": getattr(first, key), "exponent": exponent_of(shifts), "shifts": measured}
    return {"settings": settings, "optimizers": priors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", type=Path, help="the folder of corpora that docs/development.md lists")
    parser.add_argument("--kind", choices=KINDS, help="by default, both")
    options = parser.parse_args()
    CURVES.parent.mkdir(exist_ok=True)
    for kind in [options.kind] if options.kind else KINDS:
        measured = measure(KINDS[kind], options.corpora.absolute())
        stored = json.loads(PRIORS.read_text()) if PRIORS.exists() else {}
        PRIORS.write_text(json.dumps(stored | {kind: measured}, indent=1) + "\n")


if __name__ == "__main__":
    main()
