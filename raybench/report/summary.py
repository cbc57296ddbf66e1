"""The report in short: the answer, the warnings and the scores."""

from raybench.report import formats, ranks, tables
from raybench.report.answer import opening
from raybench.report.data import findings
from raybench.report.evidence import Evidence
from raybench.report.table import Table
from raybench.report.verdicts import Comparison, verdicts
from raybench.report.warnings import warnings
from raybench.results.index import JournalIndex

# A terminal gets about this much, so that the answer stays in sight.
MOST_ROWS = 20
MOST_WARNINGS = 8


def summary(records: JournalIndex) -> str:
    """For a terminal."""
    evidence = Evidence(records)
    return plain(evidence, verdicts(evidence), warnings(evidence))


def plain(evidence: Evidence, comparisons: list[Comparison], cautions: list[str]) -> str:
    parts = ["\n".join(map(formats.one_line, opening(evidence, comparisons)))]
    if len(cautions) > MOST_WARNINGS:
        cautions = [*cautions[: MOST_WARNINGS - 1], f"{len(cautions) - MOST_WARNINGS + 1} more are in the report."]
    if cautions:
        parts.append("Warnings:\n" + "\n".join(f"- {formats.one_line(caution)}" for caution in cautions))
    shown = _scores(evidence)
    parts += [f"{table.caption}:\n{formats.grid(table)}" for table in shown]
    return "\n\n".join([*parts, f"{shown[0].about}\nIn all: {tables.steps_spent(evidence)}"])


def _scores(evidence: Evidence) -> list[Table]:
    if len(evidence.datasets) > 1 and (ranked := ranks.optimizers(evidence)).rows:
        return [ranked]
    build = tables.searches if len(evidence.datasets) * len(evidence.arms) <= MOST_ROWS else tables.scores
    return [build(evidence, dataset) for dataset in evidence.datasets]


def markdown(evidence: Evidence, comparisons: list[Comparison], cautions: list[str], built: list[Table]) -> str:
    escape = formats.escape_markdown
    parts = [f"# {escape(evidence.start.name)}", *map(escape, opening(evidence, comparisons))]
    if cautions:
        parts += ["## Warnings", "\n".join(f"- {escape(caution)}" for caution in cautions)]
    if found := findings(evidence.start):
        parts += ["## Found in the data", "\n".join(f"- {escape(finding)}" for finding in found)]
    main = [table for table in built if table.kind in ("optimizer_ranks", "claims", "scores", "strategies")]
    if len(evidence.datasets) == 1:
        main = [table for table in main if table.kind != "optimizer_ranks"]
    parts += ["## Tables", *(formats.markdown(table).rstrip() for table in main)]
    return "\n\n".join([*parts, "The other tables are in `tables/`, and `index.html` shows everything."]) + "\n"
