"""A replay's findings as text and CSV files."""

import math
import statistics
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
from raybench.search.safety import ENOUGH_CURVES
from raybench.spec.experiment import SearchConfig

FILES = ("replay.md", "strategies.csv", "best_so_far.csv", "safety.csv", "best_so_far.svg", "best_so_far.png")


def describe(findings: list[ReplayResult], settings: SearchConfig) -> str:
    repeats = len(findings[0].outcomes[BASELINE].hits)
    parts = [
        "# Replay (a simulation)",
        f"Nothing was trained. Each strategy ran {repeats} times on recorded curves, with a budget of "
        f"{settings.budget:g} full trainings and eta {settings.eta}.\n{matching.EXPLANATION}",
        "`cost` is the full trainings that it takes to finish a top-5% model, if a search that misses is run again.\n"
        "`vs random` is how many times cheaper that is, with a 95% interval. `misses` is the share of searches that "
        "never did.\n`best` is the median best-so-far, with its quartiles, after half and after all of the budget.\n"
        "`spent` is what a search really used. It strays from the budget where the trainings differ in length.",
    ]
    for finding in findings:
        parts += _task(finding, settings)
    if len(findings) > 1:
        parts += ["## All tasks", _overview(findings)]
    return "\n\n".join(parts)


def _task(finding: ReplayResult, settings: SearchConfig) -> list[str]:
    task, baseline = finding.task, finding.outcomes[BASELINE]

    def best(outcome: Outcome, index: int) -> str:
        median, *quartiles = (task.shown(loss) for loss in outcome.band(0.5, 0.25, 0.75)[:, index])
        return "–" if math.isinf(median) else f"{median:.4g} ({' to '.join(map(_short, sorted(quartiles)))})"

    rows = []
    for name, outcome in finding.outcomes.items():
        ratio = speedup(outcome, baseline)
        versus = (
            "–" if ratio is None or name == BASELINE else f"{ratio.value:.1f} ({ratio.low:.1f} to {ratio.high:.1f})"
        )
        cost = f"{outcome.cost_to_top:.1f}" if outcome.hits.any() else "never"
        half = len(outcome.compute) // 2 - 1
        rows.append(
            [
                name,
                cost,
                versus,
                f"{1 - outcome.hits.mean():.0%}",
                f"{outcome.spent.mean():.1f}",
                best(outcome, half),
                best(outcome, -1),
            ]
        )
    header = [
        "strategy",
        "cost",
        "vs random",
        "misses",
        "spent",
        f"best at {settings.budget / 2:g}",
        f"best at {settings.budget:g}",
    ]
    about = f"{len(task.curves)} curves. A top-5% model has {task.metric} {task.shown(task.target):.4g} or better."
    if len(task.curves) < ENOUGH_CURVES:
        about += " With so few curves, these figures rest on one or two models."
    return [f"## {task.name}", f"{about} {task.caveat}".strip(), table(header, rows, left=1), *_safety(finding)]


def _short(value: float) -> str:
    return "none" if math.isinf(value) else f"{value:.4g}"


def _safety(finding: ReplayResult) -> list[str]:
    rungs, curves = finding.rungs, len(finding.task.curves)
    if finding.task.survivors:
        return [
            "Whether early stopping is safe can't be told from its survivors. Add the strategy random, and run again."
        ]
    if not rungs:
        return ["These curves have no evaluation before their last, so nothing can be stopped early."]
    rows = [
        [str(rung.evaluation), f"{rung.step:,}", "–" if math.isnan(rung.correlation) else f"{rung.correlation:.2f}"]
        + [f"{share:.0%}" for share in (rung.stopped, rung.lost)]
        for rung in rungs
    ]
    header = ["rung at evaluation", "step", "rank correlation with the end", "top 5% stopped here", "lost from here on"]
    doubt = f" That is only a hint: a verdict takes {ENOUGH_CURVES} curves, and here are {curves}."
    return [table(header, rows, left=0), _advice(rungs) + doubt * (curves < ENOUGH_CURVES)]


def _advice(rungs: list[safety.Rung]) -> str:
    first = safety.first_safe(rungs)
    if first is None:
        return "Early stopping is NOT safe here, at any rung. Use a strategy that trains to the end, such as tpe."
    if first is rungs[0]:
        return f"Early stopping is safe here, from the first rung (evaluation {first.evaluation})."
    return f"Early stopping is NOT safe at the first rung. Start later, with search.first_rung: {first.evaluation}."


def _overview(findings: list[ReplayResult]) -> str:
    """How many times cheaper than random search each strategy is."""
    names = [name for name in dict.fromkeys(name for f in findings for name in f.outcomes) if name != BASELINE]
    rows, columns = [], {name: list[float]() for name in names}
    for finding in findings:
        cells = []
        for name in names:
            ratio = speedup(finding.outcomes[name], finding.outcomes[BASELINE]) if name in finding.outcomes else None
            cells.append(f"{ratio.value:.1f}" if ratio else "–")
            columns[name] += [ratio.value] if ratio else []
        first = safety.first_safe(finding.rungs)
        rows.append([finding.task.name, str(first.evaluation) if first else "none" if finding.rungs else "–", *cells])
    rows.append(["median", "", *(f"{statistics.median(values):.1f}" if values else "–" for values in columns.values())])
    return "Times cheaper than random search:\n\n" + table(["task", "first safe rung", *names], rows, left=1)


def write_files(findings: list[ReplayResult], settings: SearchConfig, folder: Path) -> None:
    with writing(FILES, folder, "replay"):
        _write(findings, settings, folder)


def _write(findings: list[ReplayResult], settings: SearchConfig, folder: Path) -> None:
    write_atomically(folder / "replay.md", describe(findings, settings) + "\n")
    each = [(f, name, outcome) for f in findings for name, outcome in f.outcomes.items()]
    write_csv(
        folder / "strategies.csv",
        ["task", "strategy", "cost_to_top", "miss_share", "vs_random", "vs_random_low", "vs_random_high"],
        (
            [f.task.name, name, o.cost_to_top, 1 - o.hits.mean(), *(speedup(o, f.outcomes[BASELINE]) or [None] * 3)]
            for f, name, o in each
        ),
    )
    write_csv(
        folder / "best_so_far.csv",
        ["task", "strategy", "compute", "median", "better_quartile", "worse_quartile"],
        (
            [f.task.name, name, round(compute, 6), *(f.task.shown(x) if math.isfinite(x) else None for x in losses)]
            for f, name, o in each
            for compute, losses in zip(o.compute, o.band(0.5, 0.25, 0.75).T, strict=True)
        ),
    )
    write_csv(
        folder / "safety.csv",
        ["task", "evaluation", "step", "correlation", "stopped", "lost"],
        ([finding.task.name, *rung] for finding in findings for rung in finding.rungs),
    )
    draw(findings, folder / "best_so_far")
