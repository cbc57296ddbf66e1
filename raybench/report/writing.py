"""Writes the whole report, or chosen tables and figures, into a folder."""

import gc
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from raybench.report import formats, ranks, rounds, study, summary, tables
from raybench.report.evidence import Evidence
from raybench.report.page import page
from raybench.report.table import Table
from raybench.report.verdicts import Comparison, scopes, verdicts
from raybench.report.warnings import warnings
from raybench.results.csv_files import csv_text
from raybench.results.report_files import write_files

if TYPE_CHECKING:
    from raybench.report.canvas import Plot

Files = dict[str, str | bytes]  # by their path within the folder


def write_report(evidence: Evidence, folder: Path, *, figures: bool = True) -> str:
    """Returns its summary for a terminal."""
    comparisons, cautions = verdicts(evidence), warnings(evidence)
    built = [table for table in _tables(evidence, comparisons) if table.rows]
    plots = _plots(evidence, comparisons) if figures else []
    files = files_of([*built, *plots])
    files["tables/all.tex"] = formats.latex_document(Path(name).name for name in files if name.endswith(".tex"))
    files["verdicts.csv"] = _verdicts_csv(evidence, comparisons)
    files["summary.md"] = summary.markdown(evidence, comparisons, cautions, built)
    files["index.html"] = page(evidence, comparisons, cautions, built, plots)
    write_files(files, folder, "report", replacing=True)
    return summary.plain(evidence, comparisons, cautions)


def _tables(evidence: Evidence, comparisons: list[Comparison]) -> Iterator[Table]:
    yield from (ranks.optimizers(evidence), ranks.strategies(evidence), study.claims(evidence))
    for scope in scopes(evidence):
        if scope in evidence.datasets:
            yield tables.scores(evidence, scope)
        yield tables.verdicts(evidence, scope, comparisons)
    builders = tables.hyperparameters, tables.strategies, rounds.rounds, rounds.sweep, study.published
    yield from (
        build(evidence, d)
        for d in evidence.datasets
        for build in (*builders, tables.searches, tables.cost, tables.splits)
    )


def _plots(evidence: Evidence, comparisons: list[Comparison]) -> list["Plot"]:
    from raybench.report import figures  # matplotlib is slow to import

    drawings = figures.curves, figures.best_so_far, figures.rates, figures.expected_best, figures.importance
    gc.freeze()  # figures make much garbage, and each collection would otherwise walk through all the records
    try:
        plots = [plot for scope in scopes(evidence) for plot in figures.differences(evidence, scope, comparisons)]
        return plots + [plot for d in evidence.datasets for draw in drawings for plot in draw(evidence, d)]
    finally:
        gc.unfreeze()


def _verdicts_csv(evidence: Evidence, comparisons: list[Comparison]) -> str:
    header = ["question", "dataset", "metric", "a", "b", "difference", "low", "high", "verdict"]
    rows = (
        [
            *(c.question, c.dataset, evidence.metric, c.contrast.a, c.contrast.b, *c.interval, c.verdict),
            *(c.contrast.at, c.seeds, c.more_seeds, evidence.margin, c.note),
        ]
        for c in comparisons
        if c.interval
    )
    return csv_text([*header, "at", "seeds", "more_seeds", "margin", "note"], rows)


def files_of(parts: Iterable["Table | Plot"]) -> Files:
    files: Files = {}
    taken: set[tuple[bool, str]] = set()
    for part in parts:
        # Only what every file system, and LaTeX's \input, takes as it is.
        stem = re.sub(r"[^A-Za-z0-9_+-]+", "_", f"{part.kind}-{part.dataset}" if part.dataset else part.kind)[:120]
        while (isinstance(part, Table), stem.lower()) in taken:
            stem += "_"
        taken.add((isinstance(part, Table), stem.lower()))
        if not isinstance(part, Table):
            files |= {f"figures/{stem}.pdf": part.pdf, f"figures/{stem}.svg": part.svg}
        elif part.rows:
            writers = {"md": formats.markdown, "csv": formats.csv, "tex": formats.latex}
            files |= {f"tables/{stem}.{suffix}": write(part) for suffix, write in writers.items()}
    return files
