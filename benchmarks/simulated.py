"""A results folder in which the strategies are real, and a formula stands in for training.

It is for timing and testing the report, on experiments too large to train and on ones whose truth is known.
"""

import math
import random
import uuid
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from raybench.digests import digest
from raybench.engine.spaces import OptimizerEntry, optimizer_entries
from raybench.metrics.registry import METRICS
from raybench.params import Params
from raybench.results import rows
from raybench.results.folder import ResultsFolder, write_atomically
from raybench.results.rows import Cell, Evaluation, Final, Measure, Prediction, Row, Start
from raybench.search.grid import then_sweep, untuned
from raybench.search.problem import Problem
from raybench.search.registry import STRATEGIES
from raybench.search.samplers import random_start
from raybench.search.search import EarlyEnd, Search
from raybench.search.study import Strategy, Trial
from raybench.spec import loading
from raybench.spec.experiment import ExperimentSpec

UNTRAINED_LOSS = 5.0
_BEST_RATES = {"sgd": 0.3, "sgdm": 0.03}

# The loss of a configuration after a share of its training. Infinity is a divergence.
Law = Callable[[Cell, Params, float], float]


def usual_law(cell: Cell, params: Params, share: float) -> float:
    """A bowl around each optimizer's best learning rate, with some luck of the seed and some of the configuration."""
    decades = math.log10(float(params["lr"] or 0) / _BEST_RATES.get(cell.optimizer, 0.003))
    luck = random.Random(str((cell.dataset, cell.seed))).gauss(0, 0.03)
    luck += random.Random(str((cell.dataset, cell.optimizer, cell.seed, params))).gauss(0, 0.004)
    floor = (
        1.2
        + 0.3 * (cell.optimizer in _BEST_RATES)
        + 0.4 * decades**2
        + 0.2 * abs(float(params.get("beta1") or 0.9) - 0.9)
    )
    floor = min(floor, UNTRAINED_LOSS) + luck
    return math.inf if decades > 1.6 else floor + (UNTRAINED_LOSS - floor) * math.exp(-6 * share)


def simulate(folder: Path, spec: Mapping[str, Any], law: Law = usual_law, *, rows_kept: float = 1) -> Path:
    """`spec` needs `train.steps`, `metrics` and named data. Under 1, `rows_kept` cuts the run short."""
    made = list(simulated_rows(spec, law))
    write_atomically(
        ResultsFolder(folder).journal, "".join(f"{r.model_dump_json()}\n" for r in made[: round(len(made) * rows_kept)])
    )
    for final in made:
        if isinstance(final, Final):
            line = Prediction(
                source="A source.", references=["Its reference."], output="An output.", capped=False, scores={}
            )
            write_atomically(ResultsFolder(folder).outputs / f"{final.key}.jsonl", f"{line.model_dump_json()}\n" * 2)
    return folder


def simulated_rows(document: Mapping[str, Any], law: Law = usual_law) -> Iterator[Row]:
    spec = loading.load(document)
    assert spec.train.steps and spec.metrics
    grid = [spec.train.steps * index // spec.train.evals for index in range(1, spec.train.evals + 1)]
    entries, names, cells = (
        {c.entry.name: c for c in optimizer_entries(spec)},
        [str(data.name) for data in spec.data],
        [],
    )
    for seed, name in product(spec.search_seeds, names):
        cells.append(Cell.untrained(name, seed))
        for optimizer, mode in product(entries, spec.modes):
            cells += [
                Cell(name, optimizer, mode, s, seed) for s in (["none"] if mode == "default" else spec.strategy_names)
            ]
    budget = math.floor(spec.search.budget * grid[-1])
    known = {metric.name: METRICS.get(metric.name) for metric in spec.metrics}
    start = Start(
        time=0,
        name=spec.name,
        spec=loading.to_document(spec),
        cells=cells,
        objective=spec.search.objective,
        measures={
            n: Measure(maximize=not row or row.maximize, scale=row.scale if row else None) for n, row in known.items()
        },
        spaces={name: {key: r.model_dump() for key, r in c.whole_space.items()} for name, c in entries.items()},
        sweeps={name: c.sweep.lr.model_dump() for name, c in entries.items() if c.sweep},
        grids=dict.fromkeys(names, grid),
        random_start=random_start(Problem({}, 0, grid, budget)),
        fingerprints={},
        versions={"python": "none: a simulation"},
        device="cpu",
        slots=1,
        workers=1,
        threads=1,
    )
    yield from (rows.Header(id=uuid.uuid4().hex), start)
    for cell in cells:
        simulation = _Simulation(spec, start, cell, law)
        yield from simulation.search(entries[cell.optimizer]) if cell.optimizer in entries else simulation.baseline()


class _Simulation:
    def __init__(self, spec: ExperimentSpec, start: Start, cell: Cell, law: Law) -> None:
        self.spec, self.start, self.cell, self.law, self.grid = spec, start, cell, law, start.grids[cell.dataset]
        self.sign = -1 if start.maximize else 1

    def key(self, params: Params) -> str:
        return digest(self.cell[:2], self.cell.seed, params)

    def scores(self, loss: float, metrics: list[str]) -> dict[str, float]:
        def score(measure: Measure) -> float:
            share = math.exp(-loss)
            return (measure.scale or 1) * (share if measure.maximize else 1 - share)

        return {name: loss if name == "loss" else score(self.start.measures[name]) for name in metrics}

    def evaluate(self, params: Params, step: int, metrics: list[str]) -> Evaluation:
        loss = self.law(self.cell, params, step / self.grid[-1]) if step else UNTRAINED_LOSS
        row = Evaluation(training=self.key(params), decoding="", step=step, on_grid=step in self.grid, train_seconds=1)
        if math.isinf(loss):
            return row.model_copy(update={"diverged": True})
        scores = self.scores(loss, metrics)
        tested = self.scores(loss + 0.1, metrics) if self.spec.search.test_trials else {}
        return row.model_copy(update={"train_loss": 0.9 * loss, "scores": scores, "test": tested})

    def final(self, params: Params, steps: list[int]) -> Final:
        metrics = self.start.metrics
        curve = [self.evaluate(params, step, metrics) for step in steps]
        return Final(
            key=f"f{self.key(params)}",
            curve=curve,
            best_step=steps[-1],
            validation=curve[-1].scores,
            test=self.scores(curve[-1].scores["loss"] + 0.1, metrics),
            signatures={name: f"simulated|metric:{name}" for name in metrics},
        )

    def baseline(self) -> Iterator[Row]:
        final = self.final({}, [0])
        yield from (final, rows.SearchRecord(cell=self.cell, final=final.key))

    def search(self, optimizer: OptimizerEntry) -> Iterator[Row]:
        cell, settings, objective = self.cell, self.spec.search, self.start.objective
        strategy: Strategy = untuned
        budget = self.grid[-1]
        if cell.mode != "default":
            strategy, budget = STRATEGIES[cell.strategy].strategy, math.floor(settings.budget * budget)
            strategy = then_sweep(strategy, optimizer.sweep) if optimizer.sweep else strategy
        space = optimizer.space(next(mode for mode in self.spec.modes if mode == cell.mode))
        search = Search(strategy, Problem(space, cell.seed, self.grid, budget, settings.eta, 1, settings.first_rung))
        evaluations: list[Evaluation] = []

        def train(trial: Trial) -> float | EarlyEnd:
            for step in [*(step for step in self.grid if trial.step < step < trial.stops[0]), trial.stops[0]]:
                evaluations.append(self.evaluate(optimizer.untuned | trial.params, step, [objective]))
                if evaluations[-1].diverged:
                    return EarlyEnd("diverged", step)
            return self.sign * evaluations[-1].scores[objective]

        search.advance(train)
        yield from evaluations

        study, winner = search.study, search.winner
        for trial in study.trials:
            assert trial.status
            yield rows.TrialRecord(
                cell=cell,
                number=trial.number,
                training=self.key(optimizer.untuned | trial.params),
                decoding="",
                params=optimizer.untuned | trial.params,
                length=trial.length,
                stage="sweep" if trial.in_sweep else "search",
                status=trial.status,
                steps=trial.step,
                objective=None if trial.broken else self.sign * trial.loss,
                seconds=trial.step / self.grid[0],
            )
        row = rows.SearchRecord(cell=cell, budget=budget, charged=study.charged, swept=study.swept)
        if winner:
            params = optimizer.untuned | winner.params
            final = self.final(params, self.grid)
            yield final
            won = {"winner": winner.number, "objective": self.sign * winner.loss, "params": params, "final": final.key}
            row = row.model_copy(update=won)
        yield row
