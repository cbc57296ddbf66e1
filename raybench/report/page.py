"""Renders index.html: the whole report in one file, with no script and nothing to fetch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

import jinja2

from raybench.report import inline_figures
from raybench.report.answer import paragraphs_for
from raybench.report.evidence import Evidence, distinct
from raybench.report.formats import Table, bold_of, entry_text, file_stems, sheet
from raybench.report.labels import baseline_name, metric_label
from raybench.report.standing import chosen_model, standing
from raybench.report.summary import in_blocks, opening_blocks
from raybench.report.text import modes_explained
from raybench.report.verdicts import Comparison, best_arms
from raybench.results.index import FolderIndex

if TYPE_CHECKING:
    from raybench.report.canvas import Plot

MAX_ROWS = 200  # of one table on the page. The table's own files have all its rows
# These start folded, and so do the curves of other metrics where there are several datasets.
_FOLDED_TABLES = ("hyperparameters", "strategies", "rounds", "sweep", "published", "searches", "cost", "splits")
_MAIN_FIGURES = ("model_cost", "differences", "validation_loss")


class Sample(NamedTuple):
    """One test example, with what several models made of it."""

    seed: int
    source: str
    references: list[str]
    outputs: dict[str, str]  # by the arm's name


class SavedModel(NamedTuple):
    """The link to one dataset's folder in `models/`."""

    dataset: str
    address: str  # relative to the page
    is_the_answers: bool


def page(
    evidence: Evidence,
    comparisons: list[Comparison],
    warning_texts: list[str],
    tables: Sequence[Table],
    plots: Sequence["Plot"],
    folder: Path | None = None,
) -> str:
    """Fills in the template page.html, with a section for each dataset and one for what covers them all.

    `folder` is where the page will lie. Its links to the saved models start from there.
    """
    has_several_datasets = len(evidence.datasets) > 1
    tables_with_stems = list(zip(tables, file_stems(tables), strict=True))
    plots_with_stems = list(zip(plots, file_stems(plots), strict=True))
    figures = {stem: inline_figures.inline(plot, f"f{index}") for index, (plot, stem) in enumerate(plots_with_stems)}

    def section(dataset: str | None) -> dict[str, Any]:
        answer = None
        if dataset and has_several_datasets:
            answer = in_blocks(evidence, dataset, paragraphs_for(evidence, dataset, comparisons))

        def belongs(item: "Table | Plot") -> bool:
            return item.dataset == dataset or not has_several_datasets

        return {
            "title": dataset or "All datasets",
            "answer": answer,
            "subset": evidence.subset(dataset) if dataset else "",
            "tables": [(table, stem) for table, stem in tables_with_stems if belongs(table)],
            "plots": [(plot, stem) for plot, stem in plots_with_stems if belongs(plot)],
            "samples": _samples(evidence, dataset) if dataset else [],
        }

    sections = [section(dataset) for dataset in [*([None] if has_several_datasets else []), *evidence.datasets]]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("raybench.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"entry_text": entry_text, "bold_of": bold_of, "sheet": sheet}
    return environment.get_template("page.html").render(
        evidence=evidence,
        has_several_datasets=has_several_datasets,
        modes_explained=modes_explained(evidence.modes),
        saved_models=_saved_models(evidence, folder) if folder else [],
        figures=figures,
        dark_colours=inline_figures.dark_colours(plots),
        seeds_and_grounds=_seeds_and_grounds(evidence),
        opening=opening_blocks(evidence, comparisons),
        warnings=warning_texts,
        findings=evidence.data_findings(),
        sections=[each for each in sections if each["tables"] or each["plots"]],
        driver_setups=distinct(_describe_setup(start.device, start.versions) for start in evidence.records.starts),
        worker_setups=distinct(_describe_setup(setup.device, setup.versions) for setup in evidence.records.setups),
        max_rows=MAX_ROWS,
        folded_tables=_FOLDED_TABLES,
        main_figures=_MAIN_FIGURES,
    )


def _seeds_and_grounds(evidence: Evidence) -> str:
    """Says for the page's header which seeds ran, and on which scores the answer and the verdicts rest."""
    search_seeds = ", ".join(map(str, evidence.tuning.seeds))
    label = metric_label(evidence)
    margin = f"with a margin of {label.amount(evidence.margin)}"
    if label.factor == 100:
        margin += f" out of 100, which is {evidence.margin:g} as report.margin"
    if not evidence.is_raced():
        return f"Seeds: {search_seeds}. Verdicts are on test {label.in_sentence}, {margin}."
    raced_datasets = filter(evidence.is_raced, evidence.datasets)
    race_seeds = [cell.seed for name in raced_datasets for arm in evidence.arms for cell in evidence.cells(name, arm)]
    return (
        f"Tuned on seed {search_seeds}, and raced on seeds {min(race_seeds)} to {max(race_seeds)}. The race is decided "
        f"on validation {label.in_sentence}, {margin}. The verdicts between two rivals are on test."
    )


def _saved_models(evidence: Evidence, folder: Path) -> list[SavedModel]:
    """Returns the models that the results folder holds. Merged or tracked experiments have no such folder."""
    records = evidence.records
    if not isinstance(records, FolderIndex):
        return []
    models = []
    for dataset in filter(records.saved_model, evidence.datasets):
        path = os.path.relpath(records.folder.models / Path(dataset).name, folder)
        chosen = chosen_model(evidence, dataset)
        is_the_answers = bool(chosen and chosen[1].key == records.saved_model(dataset))
        models.append(SavedModel(dataset, f"{quote(path)}/", is_the_answers))
    return models


def _describe_setup(device: str, versions: dict[str, str]) -> str:
    return ", ".join([device, *(f"{name} {version}" for name, version in versions.items())])


def _samples(evidence: Evidence, dataset: str) -> list[Sample]:
    """Returns the first test examples, with the outputs of the leader, of its rivals and of the untrained model.

    They are all from one seed, since seeds may have different test splits.
    """
    now = standing(evidence, dataset)
    if now is None:
        return []
    leader = now.choice
    seed = next(iter(evidence.finals(dataset, leader)))
    rivals = best_arms(evidence, dataset).values() or map(evidence.arm, evidence.optimizers_in(evidence.mode))
    untrained = f"{leader.model} {baseline_name(evidence.for_model[leader.model])}".lstrip()
    predictions_of = {}
    for arm in distinct([leader, *rivals, leader.baseline]):
        final = evidence.finals(dataset, arm).get(seed)
        predictions = evidence.records.samples(final.key) if final else []
        if predictions:
            predictions_of[untrained if arm == leader.baseline else str(arm)] = predictions
    samples = []
    for of_example in zip(*predictions_of.values(), strict=False):
        outputs = {name: prediction.output for name, prediction in zip(predictions_of, of_example, strict=True)}
        samples.append(Sample(seed, of_example[0].source, of_example[0].references, outputs))
    return samples
