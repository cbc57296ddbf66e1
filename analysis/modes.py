"""How much tuning? Verdicts on the modes, what more trials would bring, and which hyperparameters matter.

python analysis/modes.py results/quickstart
"""

from collections.abc import Iterator

from raybench.cli.analysing import analyse
from raybench.report import figures, tables
from raybench.report.canvas import Plot
from raybench.report.evidence import Evidence
from raybench.report.table import Table
from raybench.report.verdicts import scopes, verdicts


def parts(evidence: Evidence) -> Iterator[Table | Plot]:
    for dataset in evidence.datasets:
        yield tables.scores(evidence, dataset)
        yield from figures.expected_best(evidence, dataset)
        yield from figures.importance(evidence, dataset)
    comparisons = verdicts(evidence, ["mode"])
    for scope in scopes(evidence):
        yield tables.verdicts(evidence, scope, comparisons, "mode_verdicts")
        yield from figures.differences(evidence, scope, comparisons, "mode_differences")


if __name__ == "__main__":
    analyse(parts, __doc__)
