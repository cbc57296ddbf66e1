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

RunSpec = Callable[[str], Path]  # runs the study's spec of that name, and returns its results folder


def raybench(*arguments: str | Path) -> None:
    """Runs the `raybench` command, and exits if it fails."""
    status = subprocess.run([sys.executable, "-m", "raybench", *arguments]).returncode
    if status:
        sys.exit(status)


def copy_files(source: Path, destination: Path, patterns: dict[str, str]) -> None:
    """Copies files. `patterns` maps each new name to a glob that matches exactly one file in `source`."""
    for name, pattern in patterns.items():
        [file] = source.glob(pattern)
        shutil.copy(file, destination / name)


def optimizers(run: RunSpec, folder: Path) -> None:
    tables = {f"{name}.md": f"report/tables/{name}*.md" for name in ("scores", "claims", "hyperparameters")}
    others = {"validation_loss.svg": "report/figures/validation_loss*.svg", "verdicts.csv": "report/verdicts.csv"}
    copy_files(run("spec"), folder, tables | others)


def strategies(run: RunSpec, folder: Path) -> None:
    curves = run("curves")
    raybench("replay", curves, "--set", "search.budget=10")
    copy_files(curves / "report/replay", folder, {"replay.md": "replay.md", "replay.png": "best_so_far.png"})
    copy_files(run("live"), folder, {"live.md": "report/tables/strategies*.md"})


# The specs of the T5 study, each with its line style in the figure.
T5_SPECS: dict[str, dict[str, Any]] = {
    "masked": {"marker": "o"},
    "padded": {"marker": "x", "linestyle": "--"},
    "padded-longer": {"marker": "s", "linestyle": "", "fillstyle": "none", "markersize": 11},
}
T5_COLOURS = {"sgd": "#E69F00", "sgdm": "#D55E00", "adam": "#0072B2"}


def t5_samsum(run: RunSpec, folder: Path) -> None:
    rows_by_spec = {}
    for name in T5_SPECS:
        with (run(name) / "results.csv").open(encoding="utf-8") as file:
            rows_by_spec[name] = list(csv.DictReader(file))
    # Each results.csv begins with the untrained model, which is shown once.
    untrained = rows_by_spec["masked"][0]
    trained = [(name, row) for name, rows in rows_by_spec.items() for row in rows[1:]]

    lines = [
        "| run | optimizer | rate | steps | ROUGE-1 | ROUGE-2 | empty outputs |",
        "| --- | --- | ---: | ---: | ---: | ---: | ---: |",
        t5_table_line("", untrained),
        *(t5_table_line(name, row) for name, row in trained),
    ]
    (folder / "scores.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    t5_figure(untrained, trained).savefig(folder / "rouge.png", dpi=110)


def t5_table_line(spec_name: str, row: dict[str, str]) -> str:
    """Formats a row of results.csv. The study names each optimizer with its learning rate, as in `adam 0.001`."""
    optimizer, _, learning_rate = row["optimizer"].partition(" ")
    scores = ["diverged", "", ""]
    if row["status"] == "completed":
        rouge1, rouge2, empty = (float(row[key]) for key in ("test_rouge1", "test_rouge2", "empty_share"))
        scores = [f"{rouge1:.3f}", f"{rouge2:.3f}", f"{empty:.0%}"]
    cells = [spec_name, optimizer, learning_rate, row["steps_charged"], *scores]
    return f"| {' | '.join(cells)} |"


def t5_figure(untrained: dict[str, str], trained: list[tuple[str, dict[str, str]]]) -> Figure:
    """Draws test ROUGE-1 against the learning rate, with a line for each optimizer and spec."""
    lines: dict[tuple[str, str], dict[float, float]] = {}
    for spec_name, row in trained:
        if row["status"] == "completed":
            optimizer, _, learning_rate = row["optimizer"].partition(" ")
            points = lines.setdefault((optimizer, spec_name), {})
            points[float(learning_rate)] = float(row["test_rouge1"])

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="test ROUGE-1")
    axes.axhline(float(untrained["test_rouge1"]), color="grey", linestyle=":", label="untrained")
    for (optimizer, spec_name), points in lines.items():
        label = f"{optimizer}, {spec_name}"
        axes.plot(list(points), list(points.values()), color=T5_COLOURS[optimizer], label=label, **T5_SPECS[spec_name])
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    return figure


STUDIES = {"optimizers": optimizers, "strategies": strategies, "t5-samsum": t5_samsum}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--out", type=Path, default=Path("results"), help="holds the results folders")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for `raybench run`")
    options = parser.parse_args()

    def run(name: str) -> Path:
        out: Path = options.out / f"{options.study}-{name}"
        overrides = [f"--set={change}" for change in options.set]
        raybench("run", HERE / options.study / f"{name}.yaml", "--out", out, *overrides)
        return out

    STUDIES[options.study](run, HERE / options.study)


if __name__ == "__main__":
    main()
