"""Renders index.html: the whole report in one file, with no script and nothing to fetch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from raybench.report.answer import paragraphs_for
from raybench.report.evidence import BASELINE, Evidence, distinct
from raybench.report.formats import Table, entry_text
from raybench.report.standing import standing
from raybench.report.summary import in_blocks, opening_blocks
from raybench.report.verdicts import Comparison

if TYPE_CHECKING:
    from raybench.report.canvas import Plot

MAX_ROWS = 200  # of one table on the page. The table's own files have all its rows
# The other tables and figures may start folded.
_UNFOLDED = ("scores", "race", "time_to_target", "claims", "optimizer_ranks", "differences", "validation_loss")


class Sample(NamedTuple):
    """One test example, with what several models made of it."""

    seed: int
    source: str
    references: list[str]
    outputs: dict[str, str]  # by the arm's name


def page(
    evidence: Evidence,
    comparisons: list[Comparison],
    warning_texts: list[str],
    tables: Sequence[Table],
    plots: Sequence["Plot"],
) -> str:
    """Fills in the template page.html, with a section for each dataset and one for what covers them all."""
    has_several_datasets = len(evidence.datasets) > 1
    overall_title = "All datasets" if has_several_datasets else "Overall"

    def section(dataset: str | None) -> dict[str, Any]:
        answer = None
        if dataset and has_several_datasets:
            answer = in_blocks(evidence, dataset, paragraphs_for(evidence, dataset, comparisons))
        return {
            "title": dataset or overall_title,
            "answer": answer,
            "subset": evidence.subset(dataset) if dataset else "",
            "tables": [table for table in tables if table.dataset == dataset],
            "plots": [plot for plot in plots if plot.dataset == dataset],
            "samples": _samples(evidence, dataset) if dataset else [],
        }

    order = [None, *evidence.datasets] if has_several_datasets else [*evidence.datasets, None]
    sections = [section(dataset) for dataset in order]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("raybench.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"entry_text": entry_text, "svg_element": _svg_element}
    return environment.get_template("page.html").render(
        evidence=evidence,
        seeds_and_grounds=_seeds_and_grounds(evidence),
        opening=opening_blocks(evidence, comparisons),
        warnings=warning_texts,
        findings=evidence.data_findings(),
        sections=[each for each in sections if each["tables"] or each["plots"]],
        driver_setups=distinct(_describe_setup(start.device, start.versions) for start in evidence.records.starts),
        worker_setups=distinct(_describe_setup(setup.device, setup.versions) for setup in evidence.records.setups),
        max_rows=MAX_ROWS,
        unfolded=_UNFOLDED,
    )


def _seeds_and_grounds(evidence: Evidence) -> str:
    """Says for the page's header which seeds ran, and on which scores the answer and the verdicts rest."""
    search_seeds = ", ".join(map(str, evidence.tuning.seeds))
    margin = f"with a margin of {evidence.margin:g}"
    if not evidence.is_raced():
        return f"Seeds: {search_seeds}. Verdicts are on test {evidence.metric}, {margin}."
    raced_datasets = filter(evidence.is_raced, evidence.datasets)
    race_seeds = [cell.seed for dataset in raced_datasets for cell in evidence.cells(dataset, BASELINE)]
    return (
        f"Tuned on seed {search_seeds}, and raced on seeds {min(race_seeds)} to {max(race_seeds)}. The race is decided "
        f"on validation {evidence.metric}, {margin}. The verdicts between two rivals are on test."
    )


def _svg_element(svg_file: str) -> str:
    """Drops an SVG file's XML prologue. The rest is safe in a page, since matplotlib has escaped its text."""
    return svg_file[svg_file.index("<svg") :]


def _describe_setup(device: str, versions: dict[str, str]) -> str:
    return ", ".join([device, *(f"{name} {version}" for name, version in versions.items())])


def _samples(evidence: Evidence, dataset: str) -> list[Sample]:
    """Returns the first test examples, with the outputs of the leader, of each optimizer and of the untrained model.

    They are all from one seed, since seeds may have different test splits.
    """
    now = standing(evidence, dataset)
    if now is None:
        return []
    leader = now.choice
    seed = next(iter(evidence.finals(dataset, leader)))
    optimizers_arms = [evidence.arm(optimizer) for optimizer in evidence.optimizers_in(evidence.mode)]
    predictions_of = {}
    for arm in distinct([leader, *optimizers_arms, BASELINE]):
        final = evidence.finals(dataset, arm).get(seed)
        predictions = evidence.records.samples(final.key) if final else []
        if predictions:
            predictions_of[str(arm)] = predictions
    samples = []
    for of_example in zip(*predictions_of.values(), strict=False):
        outputs = {name: prediction.output for name, prediction in zip(predictions_of, of_example, strict=True)}
        samples.append(Sample(seed, of_example[0].source, of_example[0].references, outputs))
    return samples
