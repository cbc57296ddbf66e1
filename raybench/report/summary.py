"""Summarises the report, for a terminal and for summary.md: the answer, the warnings and the main tables."""

from typing import NamedTuple

from raybench.report import formats, model_tables, score_tables, tables
from raybench.report.answer import answer_for, opening
from raybench.report.evidence import Evidence
from raybench.report.formats import Table, escape_markdown, one_line
from raybench.report.verdicts import Comparison, scopes, verdicts
from raybench.report.warnings import warnings
from raybench.results.index import JournalIndex

# A terminal gets about this much, so that the answer stays in sight.
MAX_ROWS = 20
MAX_WARNINGS = 8


class Blocks(NamedTuple):
    """Paragraphs, in three groups that are shown apart."""

    notices: list[str]  # such as that the experiment is not finished
    answer: list[str]  # its three lines, or why there are none
    details: list[str]


def in_blocks(evidence: Evidence, scope: str, paragraphs: list[str]) -> Blocks:
    """Splits the paragraphs around the three lines of the scope's answer."""
    answer = answer_for(evidence, scope)
    if answer is None:
        return Blocks([], paragraphs, [])
    first = paragraphs.index(answer.lines[0])
    end = first + len(answer.lines)
    return Blocks(paragraphs[:first], paragraphs[first:end], paragraphs[end:])


def opening_blocks(evidence: Evidence, comparisons: list[Comparison]) -> Blocks:
    """Returns the paragraphs that open the report, split around the answer on all that it covers."""
    *_, widest_scope = scopes(evidence)
    return in_blocks(evidence, widest_scope, opening(evidence, comparisons))


def summary(records: JournalIndex) -> str:
    """Returns the summary of a journal for a terminal, without writing the report."""
    evidence = Evidence(records)
    return for_terminal(evidence, verdicts(evidence), warnings(evidence))


def answer_and_warnings(records: JournalIndex) -> str:
    """Returns the summary without its tables, for a run that has stopped at its time limit."""
    evidence = Evidence(records)
    return "\n\n".join(_opening_and_warnings(evidence, verdicts(evidence), warnings(evidence)))


def for_terminal(evidence: Evidence, comparisons: list[Comparison], warning_texts: list[str]) -> str:
    """Returns the answer, the first few warnings and the scores, as plain text."""
    blocks = _opening_and_warnings(evidence, comparisons, warning_texts)
    blocks.append(formats.plain(_table_for_terminal(evidence)))
    blocks.append(f"In all: {tables.steps_spent(evidence)}")
    return "\n\n".join(blocks)


def _opening_and_warnings(evidence: Evidence, comparisons: list[Comparison], warning_texts: list[str]) -> list[str]:
    blocks = ["\n".join(map(one_line, block)) for block in opening_blocks(evidence, comparisons) if block]
    if len(warning_texts) > MAX_WARNINGS:
        shown = warning_texts[: MAX_WARNINGS - 1]
        warning_texts = [*shown, f"{len(warning_texts) - len(shown)} more are in the report."]
    if warning_texts:
        blocks.append("Warnings:\n" + "\n".join(f"- {one_line(warning)}" for warning in warning_texts))
    return blocks


def _table_for_terminal(evidence: Evidence) -> Table:
    """Returns the most detailed scores that fit. Each of these tables has the recommended row."""
    if evidence.models:
        first, *others = evidence.datasets
        return model_tables.by_dataset(evidence) if others else model_tables.models(evidence, first)
    if len(evidence.datasets) > 1:
        return score_tables.by_dataset(evidence)
    build = score_tables.searches if len(evidence.arms) <= MAX_ROWS else score_tables.scores
    return build(evidence, evidence.datasets[0])


def markdown(
    evidence: Evidence, comparisons: list[Comparison], warning_texts: list[str], all_tables: list[Table]
) -> str:
    """Returns the text of summary.md."""
    blocks = [f"# {escape_markdown(evidence.start.name)}"]
    blocks += map(escape_markdown, opening(evidence, comparisons))
    for heading, items in {"Warnings": warning_texts, "Found in the data": evidence.data_findings()}.items():
        if items:
            blocks += [f"## {heading}", "\n".join(f"- {escape_markdown(item)}" for item in items)]
    main_tables = {"by_dataset", "models", "claims", "scores", "race", "time_to_target", "strategies"}
    if len(evidence.datasets) > 1:
        main_tables.add("optimizer_ranks")
    blocks.append("## Tables")
    blocks += [formats.markdown(table).rstrip() for table in all_tables if table.name in main_tables]
    blocks.append("The other tables are in `tables/`, and `index.html` shows everything.")
    return "\n\n".join(blocks) + "\n"
