"""Runs one of the studies of docs/findings.md, or resumes it, and rewrites its tables here and its figure in docs/.

python findings/make.py lstm
python findings/make.py t5-samsum --set data.path=samsum/
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

import raybench

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"

TABLES = ("scores", "race", "verdicts", "claims", "hyperparameters")
COLOURS = ("#000000", "#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
MODES: dict[str, dict[str, Any]] = {
    "default": {"label": "untuned", "color": "#999999", "marker": "x"},
    "basic": {"label": "learning rate tuned", "color": "#0072B2", "marker": "o"},
    "full": {"label": "everything tuned", "color": "#D55E00", "marker": "+"},
}


def run(spec: Path, out: Path, changes: list[str]) -> raybench.Results:
    command = [sys.executable, "-m", "raybench", "run", str(spec), "--out", str(out)]
    subprocess.run([*command, *(f"--set={change}" for change in changes)], check=True)
    return raybench.load_results(out)


def keep_tables(results: raybench.Results, folder: Path) -> None:
    """Copies the answer, and those of `TABLES` that the report has. Only the LSTM's study compares seconds."""
    (folder / "answer.txt").write_text(f"{results.answer}\n", encoding="utf-8")
    names = (*TABLES, "time_to_target") if folder.name == "lstm" else TABLES
    for name in names:
        for table in (results.path / "report/tables").glob(f"{name}*.md"):
            shutil.copy(table, folder / f"{name}.md")


def raced(results: raybench.Results, table: str) -> pd.DataFrame:
    """Returns a table's rows for the trainings on fresh seeds."""
    rows = results.table(table)
    return rows[(rows.stage == "race") & (rows.optimizer != "untrained")]


def steps_and_seconds(results: raybench.Results) -> Figure:
    """Draws each optimizer's median validation loss, against steps and against the seconds of training."""
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    by_steps, by_seconds = figure.subplots(1, 2, sharey=True)
    optimizers = raced(results, "curves").groupby("optimizer", sort=False)
    for (optimizer, rows), colour in zip(optimizers, COLOURS, strict=False):
        medians = rows.groupby("step")[["validation_loss", "train_seconds"]].median()
        by_steps.plot(medians.index, medians.validation_loss, color=colour, label=optimizer)
        by_seconds.plot(medians.train_seconds.cumsum(), medians.validation_loss, color=colour)
    by_steps.set(xlabel="steps", ylabel="validation loss")
    by_seconds.set(xlabel="seconds of training on one core", xscale="log")
    by_seconds.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    figure.legend(loc="outside right center", frameon=False)
    return figure


def modes(results: raybench.Results) -> Figure:
    """Draws the test loss of every optimizer and mode, with a mark for each seed."""
    figure = Figure(figsize=(7.5, 2.9), layout="constrained")
    axes = figure.add_subplot(xlabel="test loss on each fresh seed (lower is better)")
    rows = raced(results, "results")
    optimizers = list(rows.optimizer.unique())
    for offset, (mode, style) in zip((-0.22, 0, 0.22), MODES.items(), strict=True):
        own = rows[rows["mode"] == mode]
        heights = own.optimizer.map(optimizers.index) + offset
        axes.plot(own.test_loss, heights, linestyle="", fillstyle="none", **style)
    axes.set_yticks(range(len(optimizers)), optimizers)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(MODES), frameon=False)
    return figure


FIGURES = {"lstm": steps_and_seconds, "t5-samsum": modes, "t5-multi30k": modes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=FIGURES)
    parser.add_argument("--out", type=Path, default=Path("results"), help="holds the results folders")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for `raybench run`")
    options = parser.parse_args()

    folder = HERE / options.study
    results = run(folder / "spec.yaml", options.out / options.study, options.set)
    keep_tables(results, folder)
    figure = FIGURES[options.study](results)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / f"{options.study}.png", dpi=130)


if __name__ == "__main__":
    main()
