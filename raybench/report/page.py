"""index.html: the whole report in one file, with no script and nothing to fetch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from raybench.report.answer import answer, opening
from raybench.report.data import findings, subset_of
from raybench.report.evidence import BASELINE, Evidence, distinct
from raybench.report.table import Table, shown
from raybench.report.verdicts import Comparison

if TYPE_CHECKING:
    from raybench.report.canvas import Plot

MOST_ROWS = 200  # of one table. Its files have them all
_OPEN = ("scores", "claims", "optimizer_ranks", "differences", "validation_loss")  # the rest may start folded


class Sample(NamedTuple):
    source: str
    references: list[str]
    outputs: dict[str, str]  # by who wrote it


def page(
    evidence: Evidence,
    comparisons: list[Comparison],
    cautions: list[str],
    tables: Sequence[Table],
    plots: Sequence["Plot"],
) -> str:
    several = len(evidence.datasets) > 1

    def section(dataset: str | None) -> dict[str, Any]:
        return {
            "title": dataset or ("All datasets" if several else "Overall"),
            "answer": answer(evidence, dataset, comparisons) if dataset and several else [],
            "subset": subset_of(evidence.start, dataset) if dataset else "",
            "tables": [table for table in tables if table.dataset == dataset],
            "plots": [plot for plot in plots if plot.dataset == dataset],
            "samples": _samples(evidence, dataset) if dataset else [],
        }

    order = [None, *evidence.datasets] if several else [*evidence.datasets, None]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("raybench.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # matplotlib has escaped the text in its own drawing.
    environment.filters |= {"shown": shown, "inline": lambda svg: svg[svg.index("<svg") :]}
    return environment.get_template("page.html").render(
        evidence=evidence,
        opening=opening(evidence, comparisons),
        warnings=cautions,
        findings=findings(evidence.start),
        sections=[found for found in map(section, order) if found["tables"] or found["plots"]],
        setups=distinct(_setup(start.device, start.versions) for start in evidence.records.starts),
        workers=distinct(_setup(setup.device, setup.versions) for setup in evidence.records.setups),
        most_rows=MOST_ROWS,
        open=_OPEN,
    )


def _setup(device: str, versions: dict[str, str]) -> str:
    return ", ".join([device, *(f"{name} {version}" for name, version in versions.items())])


def _samples(evidence: Evidence, dataset: str) -> list[Sample]:
    """From one seed, whose models all saw the same test split: the untrained one, the leader and each optimizer's."""
    leader = evidence.leader({arm: [(dataset, arm)] for arm in evidence.arms_of(dataset)})
    if leader is None:
        return []
    seed = next(iter(evidence.finals(dataset, leader)), evidence.seeds[0])
    arms = distinct([leader, *map(evidence.arm, evidence.rivals()), BASELINE])
    finals = {str(arm): final for arm in arms if (final := evidence.finals(dataset, arm).get(seed))}
    outputs = {name: found for name, final in finals.items() if (found := evidence.records.samples(final.key))}
    return [
        Sample(each[0].source, each[0].references, {name: one.output for name, one in zip(outputs, each, strict=True)})
        for each in zip(*outputs.values(), strict=False)
    ]
