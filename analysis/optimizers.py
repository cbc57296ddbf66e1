"""Which optimizer? Test scores, tuned values, ranks and verdicts, and the optimizer study's claims.

python analysis/optimizers.py results/quickstart
python analysis/optimizers.py http://localhost:5000 --experiment basic-mode --experiment full-mode
"""

from collections.abc import Iterator

from raybench.cli.analysing import analyse
from raybench.report import figures, ranks, study, tables
from raybench.report.canvas import Plot
from raybench.report.evidence import Evidence
from raybench.report.table import Table
from raybench.report.verdicts import scopes, verdicts


def parts(evidence: Evidence) -> Iterator[Table | Plot]:
    for dataset in evidence.datasets:
        yield tables.scores(evidence, dataset)
        yield tables.hyperparameters(evidence, dataset)
        yield study.published(evidence, dataset)
    comparisons = verdicts(evidence, ["optimizer"])
    for scope in scopes(evidence):
        yield tables.verdicts(evidence, scope, comparisons, "optimizer_verdicts")
        yield from figures.differences(evidence, scope, comparisons, "optimizer_differences")
    yield ranks.optimizers(evidence)
    yield study.claims(evidence)


if __name__ == "__main__":
    analyse(parts, __doc__)
