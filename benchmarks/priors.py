"""Measures the best learning rate of every optimizer, and rewrites raybench/search/priors.json.

    python benchmarks/priors.py CORPORA [--kind scratch]

The curves are kept in benchmarks/curves/priors.jsonl. Delete that file to train them again.

Every optimizer gets the same trainings. On the first corpus, its rate is bracketed from the middle of its range, and
on each other corpus from the first one's optimum. Its prior is the geometric mean of these optima.

AdamW and SGDM are also tuned with four times the steps, the batch size, the width, and LoRA's rank or alpha. Where an
optimum moves by a factor of 1.3 or more, its exponent moves the priors of that optimizer's kind.

With LoRA, only some optimizers are trained. Each other one gets its prior for fine-tuning, times the ratio of the two
priors of AdamW or SGDM, whichever it moves like. The exponents of the batch size, and SGDM's of the steps, are
those of fine-tuning too.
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
    "finetune": [Training("t5", corpus, 8, 4) for corpus in ("xsum", "wmt")],
    "lora": [Training("t5", corpus, 8, 4, rank=16, alpha=32) for corpus in ("xsum", "wmt")],
}
# These start from their default rates in fine-tuning. RAdam and Prodigy warm themselves up for longer than those
# trainings last, which inflates their best rates. Muon's and SOAP's steps on T5 take too long on two cores.
UNMEASURED = ("radam", "prodigy", "muon", "soap")
MEASURED = {
    "scratch": [name for name, info in OPTIMIZERS.items() if not info.full_batch],
    "finetune": [name for name, info in OPTIMIZERS.items() if not (info.full_batch or name in UNMEASURED)],
    "lora": ["sgdm", "adadelta", "adamw", "adafactor", "muon", "schedule_free_adamw"],
}
FIRST_TRAININGS, LATER_TRAININGS, PROBE_TRAININGS = 5, 3, 4
PROBES = ("adamw", "sgdm")
PROBED_KEYS = ("steps", "batch_size", "units", "rank", "alpha")
PROBED_FACTOR = 4
LONG_FACTOR = 16  # for the steps of AdamW with LoRA, which is as far as a prior is ever moved
# Whose shifts an optimizer follows, if not AdamW's. Those that scale their own steps follow none.
MOVES_LIKE = dict.fromkeys(("sgd", "sgdm", "nesterov"), "sgdm") | dict.fromkeys(("adadelta", "adafactor", "prodigy"))
LEAST_SHIFT = 1.3
WIDTHS = (2.0, 4.0)
CARRIED_WIDTH = 3.0
CARRIED_PROBES = {("adamw", "batch_size"), ("sgdm", "batch_size"), ("sgdm", "steps")}  # not measured with LoRA


def optimum(training: Training, corpora: Path, optimizer: str, start: float | None, trainings: int) -> float:
    """Returns the best rate that a fixed number of trainings finds."""
    low, high = OPTIMIZERS[optimizer].space["lr"].bounds
    space = RateSpace(start, 2.5, low, high) if start else RateSpace(math.sqrt(low * high), 4, low, high)
    losses: dict[float, float] = {}
    for _ in range(trainings):
        rate = Bracket(space, losses, margin=0.002).next_rate()
        if rate:
            losses[rate] = recorder(training, corpora, CURVES).curve(optimizer, rate).final
    tried = "  ".join(f"{rate:g}: {loss:.3f}" for rate, loss in sorted(losses.items()))
    print(f"{training} {optimizer}  {tried}", flush=True)
    # Adafactor caps its own rate, so all rates from the top of its range up are equal.
    return min(float(f"{Bracket(space, losses, margin=0.002).optimum:.2g}"), high)


def prior_of(trainings: list[Training], corpora: Path, optimizer: str) -> dict[str, Any]:
    first, *others = trainings
    best = {first.corpus: optimum(first, corpora, optimizer, None, FIRST_TRAININGS)}
    for training in others:
        best[training.corpus] = optimum(training, corpora, optimizer, best[first.corpus], LATER_TRAININGS)
    spread = statistics.stdev(map(math.log, best.values()))
    width = min(max(math.exp(2 * spread), WIDTHS[0]), WIDTHS[1])
    mean = float(f"{statistics.geometric_mean(best.values()):.2g}")
    return {"lr": mean, "width": round(width, 1), "moves_like": MOVES_LIKE.get(optimizer, "adamw"), "optima": best}


def probed_factor(training: Training, optimizer: str, key: str) -> int:
    return LONG_FACTOR if training.rank and (optimizer, key) == ("adamw", "steps") else PROBED_FACTOR


def shift_of(training: Training, corpora: Path, optimizer: str, key: str, usual: float) -> float:
    """Returns the factor by which the best rate moves when a setting is multiplied."""
    changed = training._replace(**{key: getattr(training, key) * probed_factor(training, optimizer, key)})
    return round(optimum(changed, corpora, optimizer, usual, PROBE_TRAININGS) / usual, 2)


def exponent_of(shift: float, factor: int) -> float:
    return round(math.log(shift, factor), 2) if max(shift, 1 / shift) >= LEAST_SHIFT else 0.0


def carried_over(with_lora: dict[str, Any]) -> dict[str, Any]:
    """Returns LoRA's priors for the optimizers that were measured only without it."""
    without = json.loads(PRIORS.read_text())["finetune"]["optimizers"]
    priors = {}
    for name in without.keys() - with_lora.keys():
        like = without[name]["moves_like"]
        rate = without[name]["lr"] * with_lora[like]["lr"] / without[like]["lr"]
        width = max(without[name]["width"], CARRIED_WIDTH)
        priors[name] = {"lr": float(f"{rate:.2g}"), "width": width, "moves_like": like}
    return priors


def measure(kind: str, corpora: Path) -> dict[str, Any]:
    trainings = KINDS[kind]
    pool = joblib.Parallel(n_jobs=-1, batch_size=1)
    names = MEASURED[kind][::-1]  # the slowest start first
    priors = dict(zip(names, pool(joblib.delayed(prior_of)(trainings, corpora, name) for name in names), strict=True))

    first = trainings[0]
    settings = {}
    for key in [key for key in PROBED_KEYS if getattr(first, key)]:
        probes = [name for name in PROBES if not (kind == "lora" and (name, key) in CARRIED_PROBES)]
        shifts = pool(
            joblib.delayed(shift_of)(first, corpora, name, key, priors[name]["optima"][first.corpus]) for name in probes
        )
        measured = dict(zip(probes, shifts, strict=True))
        exponents = {name: exponent_of(shift, probed_factor(first, name, key)) for name, shift in measured.items()}
        if len(probes) < len(PROBES):
            exponents = json.loads(PRIORS.read_text())["finetune"]["settings"][key]["exponents"] | exponents
        settings[key] = {"at": getattr(first, key), "shifts": measured, "exponents": exponents}
    if kind == "lora":
        priors |= carried_over(priors)
    return {"settings": settings, "optimizers": dict(sorted(priors.items()))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", type=Path, help="the folder of corpora that docs/development.md lists")
    parser.add_argument("--kind", choices=KINDS, help="by default, all")
    options = parser.parse_args()
    CURVES.parent.mkdir(exist_ok=True)
    for kind in [options.kind] if options.kind else KINDS:
        measured = measure(kind, options.corpora.absolute())
        stored = json.loads(PRIORS.read_text()) if PRIORS.exists() else {}
        PRIORS.write_text(json.dumps(stored | {kind: measured}, indent=1) + "\n")


if __name__ == "__main__":
    main()
