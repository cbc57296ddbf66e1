"""Compares `auto` with `random` and `tpe` at tuning the learning rate, on corpora that gave no prior.

    python benchmarks/tuning.py CORPORA [--family lstm] [--figure docs/auto.png]

Every strategy's rate is rounded to one grid, so that all meet the same trainings. Each of those is trained when it is
first needed, and kept in benchmarks/curves/tuning.jsonl. Delete that file to train them again.
"""

import argparse
import math
import statistics
from dataclasses import replace
from pathlib import Path

import joblib
from matplotlib.figure import Figure
from recording import Training, recorder

from raybench.optimizers.registry import OPTIMIZERS
from raybench.report.text import table
from raybench.search.priors import measured_prior
from raybench.search.problem import ONLY_OPTIMIZER, Problem
from raybench.search.registry import STRATEGIES
from raybench.search.search import EarlyEnd, Search
from raybench.search.study import Trial
from raybench.spec.report import LOSS_MARGIN
from raybench.spec.steps import evaluation_steps

CURVES = Path(__file__).parent / "curves/tuning.jsonl"
TRAININGS = [Training("lstm", "iwslt", 135, 16, units=64, evals=9), Training("t5", "samsum", 9, 4, evals=3)]
OPTIMIZER_NAMES = ("sgdm", "adamw", "lion", "adafactor")
RATES_A_DECADE = 5
PEERS, PEER_BUDGET, PEER_SEEDS = ("random", "tpe"), 12, 31
AUTO_RUNS = {"auto, 4": (1, 4), "×100, 8": (100, 8), "÷100, 8": (0.01, 8)}  # the factor on the prior, and the budget


def on_grid(rate: object) -> float:
    position = round(math.log10(float(str(rate))) * RATES_A_DECADE) / RATES_A_DECADE
    return float(f"{10**position:.2g}")


class Task:
    """One optimizer's learning rate, on one training."""

    def __init__(self, training: Training, optimizer: str, corpora: Path) -> None:
        self.training, self.optimizer = training, optimizer
        self.recorder = recorder(training, corpora, CURVES)

    def search(self, strategy: str, budget: int, seed: int = 1, prior_factor: float = 1) -> Search:
        training = self.training
        settings = {"steps": training.steps, "batch_size": training.batch_size, "units": training.units or 1}
        prior = measured_prior(self.optimizer, "finetune" if training.family == "t5" else "scratch", settings)
        assert prior
        space = {"lr": OPTIMIZERS[self.optimizer].space["lr"]}
        problem = Problem(space, seed, evaluation_steps(training.steps, training.evals), budget * training.steps)
        moved = prior.model_copy(update={"lr": prior.lr * prior_factor})
        search = Search(STRATEGIES[strategy].strategy, replace(problem, priors={ONLY_OPTIMIZER: moved}))
        search.advance(self._result_of)
        return search

    def _result_of(self, trial: Trial) -> float | EarlyEnd:
        curve = self.recorder.curve(self.optimizer, on_grid(trial.params["lr"]))
        losses = dict(zip(curve.steps, curve.losses, strict=True))
        stop = trial.stops[0]
        return losses[stop] if math.isfinite(losses.get(stop, math.inf)) else EarlyEnd("diverged", curve.steps[-1])


def best_loss(search: Search) -> float:
    return search.winner.loss if search.winner else math.inf


def row_of(training: Training, optimizer: str, corpora: Path) -> list[str]:
    """Gives each peer's median loss, and then `auto`'s loss less the better peer's. A miss is marked."""
    task = Task(training, optimizer, corpora)
    peers = [
        statistics.median(best_loss(task.search(peer, PEER_BUDGET, seed)) for seed in range(PEER_SEEDS))
        for peer in PEERS
    ]
    cells = []
    for prior_factor, budget in AUTO_RUNS.values():
        gap = best_loss(task.search("auto", budget, prior_factor=prior_factor)) - min(peers)
        cells.append(f"{gap:+.3f}{' missed' if gap > LOSS_MARGIN else ''}")
    return [f"{training.family}, {training.corpus}", optimizer, *(f"{loss:.3f}" for loss in peers), *cells]


def draw(task: Task, path: Path) -> None:
    """Draws the trials of `auto` in order, over the loss at every rate of the grid."""
    low, high = (round(math.log10(end) * RATES_A_DECADE) for end in OPTIMIZERS[task.optimizer].space["lr"].bounds)
    rates = [on_grid(10 ** (index / RATES_A_DECADE)) for index in range(low, high + 1)]
    losses = [task.recorder.curve(task.optimizer, rate).final for rate in rates]
    ceiling = losses[0] + 0.15 * (losses[0] - min(losses))
    figure = Figure(figsize=(7.2, 2.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    titles = {"From the measured prior": (1, 4), "From a prior 100 times too low": (0.01, 8)}
    for axes, (title, (prior_factor, budget)) in zip(panels, titles.items(), strict=True):
        axes.plot(rates, [min(loss, ceiling) for loss in losses], color="0.65")
        search = task.search("auto", budget, prior_factor=prior_factor)
        for trial in reversed(search.study.trials):  # of two that meet on the grid, the first is on top
            rate = on_grid(trial.params["lr"])
            point = rate, min(task.recorder.curve(task.optimizer, rate).final, ceiling)
            disc = {"boxstyle": "circle,pad=0.2", "color": "#D55E00" if trial is search.winner else "#0072B2"}
            axes.text(*point, str(trial.number + 1), ha="center", va="center", color="white", fontsize=8, bbox=disc)
        axes.set(xscale="log", xlim=(rates[0], rates[-1] * 10), xlabel="learning rate", title=title)
        axes.text(rates[-1], ceiling, "diverged\n", ha="right", va="bottom", color="0.4", fontsize=8)
        axes.margins(y=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("validation loss")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", type=Path, help="the folder of corpora that docs/development.md lists")
    parser.add_argument("--family", choices=[training.family for training in TRAININGS], help="by default, both")
    parser.add_argument("--figure", type=Path, help="draws AdamW's search on the LSTM to this file")
    options = parser.parse_args()
    corpora = options.corpora.absolute()
    trainings = [training for training in TRAININGS if options.family in (None, training.family)]
    jobs = [joblib.delayed(row_of)(training, name, corpora) for training in trainings for name in OPTIMIZER_NAMES]
    header = ["training", "optimizer", *(f"{peer}, {PEER_BUDGET}" for peer in PEERS), *AUTO_RUNS]
    print(table(header, joblib.Parallel(n_jobs=-1)(jobs), left=2))
    if options.figure:
        draw(Task(TRAININGS[0], "adamw", corpora), options.figure)


if __name__ == "__main__":
    main()
