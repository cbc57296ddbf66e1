"""The training loss and each validation metric against steps, and the score against the learning rate.

python analysis/curves.py results/quickstart --set report.strategy=asha
"""

from collections.abc import Iterator

from raybench.cli.analysing import analyse
from raybench.report import figures
from raybench.report.canvas import Plot
from raybench.report.evidence import Evidence


def parts(evidence: Evidence) -> Iterator[Plot]:
    for dataset in evidence.datasets:
        yield from figures.curves(evidence, dataset)
        yield from figures.rates(evidence, dataset)


if __name__ == "__main__":
    analyse(parts, __doc__)
