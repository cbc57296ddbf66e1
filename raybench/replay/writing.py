"""Writes a replay's results as Markdown, CSV files and a figure."""

import math
import statistics
from collections.abc import Iterator
from pathlib import Path

from raybench.replay import matching
from raybench.replay.figure import draw
from raybench.replay.simulation import Outcome, speedup
from raybench.replay.study import BASELINE, ReplayResult
from raybench.report.text import table
from raybench.results.csv_files import write_csv
from raybench.results.folder import write_atomically
from raybench.results.report_files import writing
from raybench.search import safety
from raybench.search.curves import CurveSet
from raybench.search.safety import ENOUGH_CURVES
from raybench.spec.experiment import SearchConfig

FILES = ("replay.md", "strategies.csv", "best_so_far.csv", "safety.csv", "best_so_far.svg", "best_so_far.png")


def describe(results: list[ReplayResult], settings: SearchConfig) -> str:
    """Returns the whole replay as Markdown, which is printed and is the text of replay.md."""
    repeats = len(results[0].outcomes[BASELINE].hits)
    blocks = [
        "# Replay (a simulation)",
        f"Nothing was trained. Each strategy ran {repeats} times on recorded curves, with a budget of "
        f"{settings.budget:g} full trainings and eta {settings.eta}.\n{matching.EXPLANATION}",
        "`cost` is the full trainings that it takes to finish a top-5% model, if a search that misses is run again.\n"
        "`vs random` is how many times cheaper that is, with a 95% interval. `misses` is the share of searches that "
        "never did.\n`best` is the median best-so-far, with its quartiles, after half and after all of the budget.\n"
        "`spent` is what a search really used. It strays from the budget where the trainings differ in length.",
    ]
    for result in results:
        blocks += _task_section(result, settings)
    if len(results) > 1:
        blocks += ["## All tasks", _overview(results)]
    return "\n\n".join(blocks)


def _task_section(result: ReplayResult, settings: SearchConfig) -> list[str]:
    task = result.task
    rows = []
    for name, outcome in result.outcomes.items():
        ratio = None if name == BASELINE else speedup(outcome, result.outcomes[BASELINE])
        half_budget = len(outcome.compute) // 2 - 1
        rows.append(
            [
                name,
                f"{outcome.cost_to_top:.1f}" if outcome.hits.any() else "never",
                f"{ratio.value:.1f} ({ratio.low:.1f} to {ratio.high:.1f})" if ratio else "–",
                f"{1 - outcome.hits.mean():.0%}",
                f"{outcome.spent.mean():.1f}",
                _best_so_far(task, outcome, half_budget),
                _best_so_far(task, outcome, -1),
            ]
        )
    header = ["strategy", "cost", "vs random", "misses", "spent"]
    header += [f"best at {settings.budget / 2:g}", f"best at {settings.budget:g}"]
    intro = f"{len(task.curves)} curves. A top-5% model has {task.metric} {task.shown(task.target):.4g} or better."
    if len(task.curves) < ENOUGH_CURVES:
        intro += " With so few curves, these figures rest on one or two models."
    if task.caveat:
        intro += f" {task.caveat}"
    return [f"## {task.name}", intro, table(header, rows, left=1), *_early_stopping_section(result)]


def _best_so_far(task: CurveSet, outcome: Outcome, index: int) -> str:
    """Formats the median best score at this index of `outcome.compute`, with its quartiles in brackets."""
    median, *quartiles = (task.shown(loss) for loss in outcome.band(0.5, 0.25, 0.75)[:, index])
    if math.isinf(median):
        return "–"
    low, high = ("none" if math.isinf(score) else f"{score:.4g}" for score in sorted(quartiles))
    return f"{median:.4g} ({low} to {high})"


def _early_stopping_section(result: ReplayResult) -> list[str]:
    if result.task.survivors:
        return [
            "Whether early stopping is safe can't be told from its survivors. Add the strategy random, and run again."
        ]
    if not result.rungs:
        return ["These curves have no evaluation before their last, so nothing can be stopped early."]
    rows = []
    for rung in result.rungs:
        correlation = "–" if math.isnan(rung.correlation) else f"{rung.correlation:.2f}"
        rows.append([str(rung.evaluation), f"{rung.step:,}", correlation, f"{rung.stopped:.0%}", f"{rung.lost:.0%}"])
    header = ["rung at evaluation", "step", "rank correlation with the end", "top 5% stopped here", "lost from here on"]
    advice = _early_stopping_advice(result.rungs)
    curves = len(result.task.curves)
    if curves < ENOUGH_CURVES:
        advice += f" That is only a hint: a verdict takes {ENOUGH_CURVES} curves, and here are {curves}."
    return [table(header, rows, left=0), advice]


def _early_stopping_advice(rungs: list[safety.Rung]) -> str:
    first = safety.first_safe(rungs)
    if first is None:
        return "Early stopping is NOT safe here, at any rung. Use a strategy that trains to the end, such as tpe."
    if first is rungs[0]:
        return f"Early stopping is safe here, from the first rung (evaluation {first.evaluation})."
    return f"Early stopping is NOT safe at the first rung. Start later, with search.first_rung: {first.evaluation}."


def _overview(results: list[ReplayResult]) -> str:
    """Returns a table of how many times cheaper than random search each strategy is, on each task."""
    names = list(dict.fromkeys(name for result in results for name in result.outcomes if name != BASELINE))
    speedups = [_speedups(result) for result in results]
    rows = []
    for result, by_strategy in zip(results, speedups, strict=True):
        cells = [f"{by_strategy[name]:.1f}" if name in by_strategy else "–" for name in names]
        rows.append([result.task.name, _first_safe_rung(result), *cells])
    medians = []
    for name in names:
        values = [by_strategy[name] for by_strategy in speedups if name in by_strategy]
        medians.append(f"{statistics.median(values):.1f}" if values else "–")
    rows.append(["median", "", *medians])
    return "Times cheaper than random search:\n\n" + table(["task", "first safe rung", *names], rows, left=1)


def _speedups(result: ReplayResult) -> dict[str, float]:
    """Returns each strategy's speedup over random search. There is none if that never found a top-5% model."""
    baseline = result.outcomes[BASELINE]
    ratios = {name: speedup(outcome, baseline) for name, outcome in result.outcomes.items() if name != BASELINE}
    return {name: ratio.value for name, ratio in ratios.items() if ratio}


def _first_safe_rung(result: ReplayResult) -> str:
    if not result.rungs:
        return "–"
    first = safety.first_safe(result.rungs)
    return str(first.evaluation) if first else "none"


def write_files(results: list[ReplayResult], settings: SearchConfig, folder: Path) -> None:
    """Writes `FILES` into the folder. docs/formats.md lists their columns."""
    with writing(FILES, folder, "replay"):
        write_atomically(folder / "replay.md", describe(results, settings) + "\n")
        write_csv(
            folder / "strategies.csv",
            ["task", "strategy", "cost_to_top", "miss_share", "vs_random", "vs_random_low", "vs_random_high"],
            _strategy_rows(results),
        )
        write_csv(
            folder / "best_so_far.csv",
            ["task", "strategy", "compute", "median", "better_quartile", "worse_quartile"],
            _best_so_far_rows(results),
        )
        write_csv(
            folder / "safety.csv",
            ["task", "evaluation", "step", "correlation", "stopped", "lost"],
            ([result.task.name, *rung] for result in results for rung in result.rungs),
        )
        draw(results, folder / "best_so_far")


def _strategy_rows(results: list[ReplayResult]) -> Iterator[list[object]]:
    for result in results:
        for name, outcome in result.outcomes.items():
            ratio = speedup(outcome, result.outcomes[BASELINE]) or (None, None, None)
            yield [result.task.name, name, outcome.cost_to_top, 1 - outcome.hits.mean(), *ratio]


def _best_so_far_rows(results: list[ReplayResult]) -> Iterator[list[object]]:
    for result in results:
        for name, outcome in result.outcomes.items():
            for compute, losses in zip(outcome.compute, outcome.band(0.5, 0.25, 0.75).T, strict=True):
                scores = [result.task.shown(loss) if math.isfinite(loss) else None for loss in losses]
                yield [result.task.name, name, round(compute, 6), *scores]
