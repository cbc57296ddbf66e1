"""Runs one of the studies of docs/findings.md, or resumes it, and rewrites its tables and figures here.

python findings/make.py strategies
python findings/make.py t5-samsum --set data.path=samsum/
"""

import argparse
import csv
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

HERE = Path(__file__).parent

Run = Callable[[str], Path]  # from a spec's name to its results folder


def raybench(*arguments: str | Path) -> None:
    if status := subprocess.run([sys.executable, "-m", "raybench", *arguments]).returncode:
        sys.exit(status)


def keep(results: Path, folder: Path, patterns: dict[str, str]) -> None:
    for name, pattern in patterns.items():
        [file] = results.glob(pattern)
        shutil.copy(file, folder / name)


def optimizers(run: Run, folder: Path) -> None:
    tables = {f"{name}.md": f"report/tables/{name}*.md" for name in ("scores", "claims", "hyperparameters")}
    figures = {f"{name}.svg": f"report/figures/{name}*.svg" for name in ("differences", "learning_rate")}
    keep(run("spec"), folder, tables | figures | {"verdicts.csv": "report/verdicts.csv"})


def strategies(run: Run, folder: Path) -> None:
    raybench("replay", curves := run("curves"), "--set", "search.budget=10")
    keep(curves / "report/replay", folder, {"replay.md": "replay.md", "replay.png": "best_so_far.png"})
    keep(run("live"), folder, {"live.md": "report/tables/strategies*.md"})


def t5_samsum(run: Run, folder: Path) -> None:
    styles: dict[str, dict[str, Any]] = {
        "masked": {"marker": "o"},
        "padded": {"marker": "x", "linestyle": "--"},
        "padded-longer": {"marker": "s", "linestyle": "", "fillstyle": "none", "markersize": 11},
    }
    lines = ["| run | optimizer | rate | steps | ROUGE-1 | ROUGE-2 | empty outputs |", "| --- | --- |" + " ---: |" * 5]
    scores: dict[tuple[str, str], dict[float, float]] = {}
    for name in styles:
        with (run(name) / "results.csv").open(encoding="utf-8") as file:
            baseline, *trained = csv.DictReader(file)
        for row in [baseline, *trained] if name == "masked" else trained:
            optimizer, _, rate = row["optimizer"].partition(" ")
            cells = ["diverged", "", ""]
            if row["status"] == "completed":
                rouge1, rouge2, empty = (float(row[key]) for key in ("test_rouge1", "test_rouge2", "empty_share"))
                cells = [f"{rouge1:.3f}", f"{rouge2:.3f}", f"{empty:.0%}"]
                scores.setdefault((optimizer, name), {})[float(rate or 0)] = rouge1
            lines.append(f"| {' | '.join([name if rate else '', optimizer, rate, row['steps_charged'], *cells])} |")
    (folder / "scores.md").write_text("\n".join(lines) + "\n", encoding="utf-8")

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="test ROUGE-1")
    axes.axhline(scores.pop(("untrained", "masked"))[0], color="grey", linestyle=":", label="untrained")
    for (optimizer, name), points in scores.items():
        colour = {"sgd": "#E69F00", "sgdm": "#D55E00", "adam": "#0072B2"}[optimizer]
        axes.plot(*zip(*points.items(), strict=True), color=colour, label=f"{optimizer}, {name}", **styles[name])
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(folder / "rouge.png", dpi=110)


STUDIES = {"optimizers": optimizers, "strategies": strategies, "t5-samsum": t5_samsum}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--out", type=Path, default=Path("results"), help="holds the results folders")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for `raybench run`")
    options = parser.parse_args()

    def run(name: str) -> Path:
        out: Path = options.out / f"{options.study}-{name}"
        raybench("run", HERE / options.study / f"{name}.yaml", "--out", out, *(f"--set={s}" for s in options.set))
        return out

    STUDIES[options.study](run, HERE / options.study)


if __name__ == "__main__":
    main()
