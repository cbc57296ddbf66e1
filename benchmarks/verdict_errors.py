"""How often the report's intervals and verdicts are right, on simulated test scores whose truth is known.

python benchmarks/verdict_errors.py
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from simulated import simulated_rows

from raybench.report.evidence import Evidence
from raybench.report.text import table
from raybench.report.verdicts import Comparison, verdicts
from raybench.results.index import JournalIndex

REPEATS = 5000
OPTIMIZERS = ["sgd", "sgdm", "adam", "adamw", "nadam"]

Noise = Callable[[np.random.Generator, int], list[Any]]  # for each optimizer, its seeds' distances from a common mean


def experiments(noise: Noise, seeds: int, repeats: int) -> Iterator[list[Comparison]]:
    """The comparisons of the optimizers in each of many experiments, which differ in their test losses alone."""
    random = np.random.default_rng(seeds)
    names = OPTIMIZERS[: len(noise(random, seeds))]
    spec = {"optimizers": names, "modes": "default", "seeds": range(seeds), "train": {"steps": 9}, "metrics": "loss"}
    evidence = Evidence(JournalIndex(simulated_rows(spec)))
    for _ in range(repeats):
        luck = random.normal(50, 3, seeds)  # of a seed, which all optimizers share
        for name, distances in zip(names, noise(random, seeds), strict=True):
            for seed, final in evidence.finals(evidence.datasets[0], evidence.arm(name)).items():
                final.test["loss"] = float(luck[seed] + distances[seed])
        yield verdicts(evidence, ["optimizer"])


def covered(noise: Noise, seeds: int, repeats: int = REPEATS) -> float:
    intervals = [found[0].interval for found in experiments(noise, seeds, repeats)]
    return sum(one.low <= 0 <= one.high for one in intervals if one) / repeats


def false_winners(seeds: int, repeats: int = REPEATS) -> float:
    found = experiments(lambda random, n: list(random.normal(size=(5, n))), seeds, repeats)
    return sum(any(c.verdict in ("better", "worse") for c in each) for each in found) / repeats


def gap_found(seeds: int, repeats: int = REPEATS) -> float:
    """The first of five is better by five standard deviations, and must be found better than all four others."""
    found = experiments(lambda random, n: list(random.normal([[-5], [0], [0], [0], [0]], size=(5, n))), seeds, repeats)
    return sum(all(c.verdict == "better" for c in each[:4]) for each in found) / repeats


NOISES: dict[str, Noise] = {
    "normal": lambda r, n: [r.normal(size=n), r.normal(size=n)],
    "normal, one deviation 10 times the other": lambda r, n: [r.normal(size=n), r.normal(0, 10, n)],
    "both sides exponential": lambda r, n: [r.exponential(size=n), r.exponential(size=n)],
    "exponential differences (skewness 2)": lambda r, n: [r.exponential(size=n) - 1, np.zeros(n)],
    "log-normal differences (skewness 6)": lambda r, n: [r.lognormal(size=n) - np.exp(0.5), np.zeros(n)],
}

if __name__ == "__main__":
    counts = (3, 4, 8)
    shares = {f"Coverage: {name}": [covered(noise, seeds) for seeds in counts] for name, noise in NOISES.items()}
    shares["Any of five identical optimizers is found better"] = [false_winners(seeds) for seeds in counts]
    shares["One that is 5 deviations ahead beats all four others"] = [gap_found(seeds) for seeds in counts]
    rows = [[name, *(f"{share:.1%}" for share in found)] for name, found in shares.items()]
    print(table(["", *(f"{seeds} seeds" for seeds in counts)], rows, left=1))
