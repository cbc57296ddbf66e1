"""The summary: for each dataset, the test scores of every optimizer, mode and strategy, over the seeds."""

import statistics
from collections import defaultdict

from raybench.optimizers.table import OPTIMIZERS
from raybench.records.folder import write_whole
from raybench.records.results import Results
from raybench.records.rows import UNTRAINED, Cell, Final, Search
from raybench.report import text


def write_report(results: Results) -> None:
    signatures = {name: signature for final in results.finals.values() for name, signature in final.signatures.items()}
    listed = "".join(f"- {name}: `{signature}`\n" for name, signature in signatures.items())
    page = f"# {results.start.name}\n\n{summary(results)}\n\n## Metric signatures\n\n{listed}"
    write_whole(results.folder.report / "summary.md", page)


def summary(results: Results) -> str:
    datasets = dict.fromkeys(cell.dataset for cell in results.start.cells)
    parts = [part for dataset in datasets for part in _dataset(results, dataset)]
    if unfinished := sum(results.search(cell) is None for cell in results.start.cells if cell.optimizer != UNTRAINED):
        parts.insert(0, f"This experiment is not finished: {unfinished} of its searches have no result yet.")
    if len({cell.seed for cell in results.start.cells}) > 1:
        parts.append("Scores are on the test split: the mean ± the sample standard deviation over seeds.")
    else:
        parts.append("Scores are on the test split. With one seed, nothing says which differences are chance.")
    return "\n\n".join([*parts, _steps(results)])


def _steps(results: Results) -> str:
    """Searches are charged for what they share, so fewer steps are trained than charged."""
    searches, work = results.searches, results.work
    counts = {
        "charged to searches": sum(search.charged for search in searches),
        "to sweeps": sum(search.swept for search in searches) or None,
        "trained": sum(job.trained for job in work),
        "rebuilt": sum(job.rebuilt for job in work),
        "spent on finals": sum(job.final for job in work),
    }
    return f"Steps: {', '.join(f'{count:,} {what}' for what, count in counts.items() if count is not None)}."


def _dataset(results: Results, dataset: str) -> list[str]:
    groups: dict[tuple[str, ...], list[Cell]] = defaultdict(list)
    for cell in results.start.cells:
        if cell.dataset == dataset:
            groups[cell.optimizer, cell.mode, cell.strategy].append(cell)

    metrics, rows, notes = results.start.metrics, [], []
    for names, cells in groups.items():
        searches = [search for cell in cells if (search := results.search(cell))]
        finals = [final for search in searches if (final := results.final_of(search)) and final.test]
        steps = f"{statistics.fmean(search.charged for search in searches):,.0f}" if searches else "–"
        if any(search.swept for search in searches):
            steps += f" + {statistics.fmean(search.swept for search in searches):,.0f}"
        seeds = str(len(cells)) if len(finals) == len(cells) else f"{len(finals)} of {len(cells)}"
        scores = [text.mean_and_spread([f.test[m] for f in finals if m in f.test], m) for m in metrics]
        label = [UNTRAINED, "", ""] if names[0] == UNTRAINED else list(names)
        rows.append([*label, seeds, steps, *scores])
        notes += [f"{' '.join(label).strip()}: {note}" for note in _notes(searches, finals)]

    parts = [
        f"## {dataset}",
        text.table(["optimizer", "mode", "strategy", "seeds", "steps", *metrics], rows, left=3),
    ]
    if notes:
        parts.append("\n".join(f"- {note}" for note in notes))
    if best := results.best(dataset):
        parts.append(_best(results, *best))
    return parts


def _notes(searches: list[Search], finals: list[Final]) -> list[str]:
    notes = []
    if searches and (method := OPTIMIZERS.get(searches[0].cell.optimizer)) and method.full_batch:
        notes.append("each step read the whole training split, so this row had far more compute than the others.")
    if lost := [str(s.cell.seed) for s in searches if s.winner is None and s.cell.optimizer != UNTRAINED]:
        notes.append(f"no winner for seed {', '.join(lost)}, since no trial reached full length unbroken.")
    if swept := sum(search.before_sweep not in (None, search.objective) for search in searches):
        notes.append(f"the sweep, not the strategy, found the winner for {swept} of {len(searches)} seeds.")
    if finals and (empty := statistics.fmean(final.empty_share or 0 for final in finals)) >= 0.05:
        notes.append(f"{empty:.0%} of the outputs are empty.")
    return notes


def _best(results: Results, search: Search, final: Final) -> str:
    cell, objective = search.cell, results.start.objective
    params = ", ".join(f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in search.params.items())
    test = ", ".join(f"{name} {text.number(value, name)}" for name, value in final.test.items())
    return (
        f"Best on validation, with {objective} {text.number(final.validation[objective], objective)} at step "
        f"{final.best_step}: {cell.optimizer} ({params}), seed {cell.seed}.\nOn test it has {test}."
    )
