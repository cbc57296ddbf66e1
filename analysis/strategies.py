"""Which search strategy? Scores at equal budget, costs, ranks and verdicts, and the NMT study's rounds.

python analysis/strategies.py results/quickstart
"""

from collections.abc import Iterator

from raybench.cli.analysing import analyse
from raybench.report import figures, ranks, rounds, tables
from raybench.report.canvas import Plot
from raybench.report.evidence import Evidence
from raybench.report.table import Table
from raybench.report.verdicts import scopes, verdicts


def parts(evidence: Evidence) -> Iterator[Table | Plot]:
    for dataset in evidence.datasets:
        for build in (tables.strategies, tables.searches, tables.cost, rounds.rounds, rounds.sweep):
            yield build(evidence, dataset)
        yield from figures.best_so_far(evidence, dataset)
    comparisons = verdicts(evidence, ["strategy"])
    for scope in scopes(evidence):
        yield tables.verdicts(evidence, scope, comparisons, "strategy_verdicts")
        yield from figures.differences(evidence, scope, comparisons, "strategy_differences")
    yield ranks.strategies(evidence)


if __name__ == "__main__":
    analyse(parts, __doc__)
