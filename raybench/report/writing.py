"""Puts the report together, and writes its files into a folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from raybench.report import formats, latex, summary, tables
from raybench.report.evidence import Evidence
from raybench.report.formats import Table, file_stems
from raybench.report.page import page
from raybench.report.verdicts import Comparison, verdicts
from raybench.report.warnings import warnings
from raybench.results.csv_files import HeaderAndRows, csv_text
from raybench.results.report_files import write_files

if TYPE_CHECKING:
    from raybench.report.canvas import Plot

# The report's tables and figures, in order. Each group of tables is built for every dataset before the next group.
_TABLE_GROUPS = [
    ["by_dataset"],
    ["models", "scores", "race", "verdicts", "time_to_target"],
    ["optimizer_ranks", "strategy_ranks", "claims"],
    ["hyperparameters", "strategies", "rounds", "sweep", "published", "searches", "cost", "splits"],
]
_FIGURES = ["model_cost", "differences", "curves", "best_so_far", "learning_rate", "expected_best", "importance"]


def write_report(evidence: Evidence, folder: Path, *, figures: bool = True) -> str:
    """Writes the whole report into `folder`, in place of an earlier one, and returns its summary for a terminal."""
    comparisons = verdicts(evidence)
    warning_texts = warnings(evidence)
    all_tables = [table for names in _TABLE_GROUPS for table in tables.build(evidence, comparisons, names)]
    plots = _plots(evidence, comparisons) if figures else []

    files = files_of(all_tables, plots)
    files["tables/all.tex"] = latex.document(Path(name).name for name in files if name.endswith(".tex"))
    files["verdicts.csv"] = csv_text(*verdict_rows(evidence, comparisons))
    files["summary.md"] = summary.markdown(evidence, comparisons, warning_texts, all_tables)
    files["index.html"] = page(evidence, comparisons, warning_texts, all_tables, plots, folder)
    write_files(files, folder, "report", replacing=True)
    return summary.for_terminal(evidence, comparisons, warning_texts)


def _plots(evidence: Evidence, comparisons: list[Comparison]) -> list["Plot"]:
    from raybench.report import figures  # matplotlib is slow to import

    return figures.draw(evidence, comparisons, _FIGURES)


def verdict_rows(evidence: Evidence, comparisons: list[Comparison]) -> HeaderAndRows:
    """Returns what verdicts.csv holds, which is for programs: one row for each comparison that has an interval."""
    header = ["question", "dataset", "metric", "a", "b", "difference", "low", "high", "verdict"]
    header += ["at", "seeds", "more_seeds", "margin", "note"]
    if evidence.models:
        header.append("model")
    rows = []
    for each in comparisons:
        if each.interval:
            row = [each.question, each.scope, evidence.metric, *each.sides, *each.interval, each.verdict]
            row += [each.contrast.at, each.seeds, each.more_seeds, evidence.margin, each.note]
            rows.append([*row, each.model] if evidence.models else row)
    return header, rows


def files_of(built_tables: Sequence[Table], plots: Sequence["Plot"]) -> dict[str, str | bytes]:
    """Renders each table and figure in all its formats. Returns the contents by their paths within the folder."""
    files: dict[str, str | bytes] = {}
    for table, stem in zip(built_tables, file_stems(built_tables), strict=True):
        files[f"tables/{stem}.md"] = formats.markdown(table)
        files[f"tables/{stem}.csv"] = formats.csv(table)
        files[f"tables/{stem}.tex"] = latex.latex(table, f"tab:{stem}")
    for plot, stem in zip(plots, file_stems(plots), strict=True):
        files[f"figures/{stem}.pdf"] = plot.pdf
        files[f"figures/{stem}.svg"] = plot.svg
    return files
