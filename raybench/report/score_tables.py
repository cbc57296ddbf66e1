"""The tables with a row for each arm and its scores. Each marks the recommended row, and has the best in bold."""

from collections.abc import Collection, Sequence
from statistics import fmean

from raybench.report.answer import answer_for
from raybench.report.bold import bold_rows
from raybench.report.evidence import BASELINE, Arm, Evidence, distinct
from raybench.report.formats import MEAN_AND_DEVIATION, Column, Entry, Header, Label, Table, mean
from raybench.report.labels import baseline_name, metric_label
from raybench.report.standing import Standing, standing
from raybench.report.verdicts import scopes
from raybench.results.rows import UNTRAINED, SearchRecord

_RECOMMENDED = "the recommended one"


def scores(evidence: Evidence, dataset: str) -> Table:
    """Builds the table of test scores for each optimizer and mode under the report's strategy, and for the choice."""
    choice = _choice(evidence, dataset)
    arms = _compared_and_chosen(evidence, [choice])
    arms = [arm for arm in arms if arm == BASELINE or evidence.tuning.cells(dataset, arm)]
    rows: list[list[Entry]] = []
    for arm, entries in zip(arms, _test_scores(evidence, dataset, arms), strict=True):
        rows.append([*_optimizer_and_mode(evidence, arm, choice), seeds_entry(evidence, dataset, arm), *entries])
    note = (
        f"Scores are on the test split: {MEAN_AND_DEVIATION}.{_searched_by(evidence, arms)} "
        "The seeds column counts the seeds that gave a model, out of those planned."
        f"{_raced(evidence, dataset)}"
    )
    header: Header = ["optimizer", "mode", Column("seeds", "Seeds"), *_metric_columns(evidence)]
    title = "Test scores by optimizer and mode"
    return evidence.table("scores", dataset, title, header, rows, note, evidence.start.metrics)


def searches(evidence: Evidence, dataset: str) -> Table:
    """Builds the table of test scores and steps for every optimizer, mode and strategy."""
    choice = _choice(evidence, dataset)
    arms = [BASELINE, *evidence.tuning.arms_of(dataset)]
    rows: list[list[Entry]] = []
    for arm, entries in zip(arms, _test_scores(evidence, dataset, arms), strict=True):
        steps = _steps_entry(evidence.tuning.searches(dataset, arm).values())
        rows.append([*_names(evidence, arm, choice), seeds_entry(evidence, dataset, arm), steps, *entries])
    charged_to = "a search, and to its sweep" if evidence.has_sweeps else "a search"
    note = f"Scores are on the test split: {MEAN_AND_DEVIATION}. Steps are those charged to {charged_to}."
    note += _raced(evidence, dataset)
    header: Header = ["optimizer", "mode", "strategy", Column("seeds", "Seeds"), Column("steps", "Steps")]
    header += _metric_columns(evidence)
    return evidence.table("searches", dataset, "Every search", header, rows, note, evidence.start.metrics)


def by_dataset(evidence: Evidence) -> Table:
    """Builds the table of the primary metric with a column for each dataset. It has no rows unless there are two."""
    label = metric_label(evidence)
    rows: list[list[Entry]] = []
    arms = []
    if len(evidence.datasets) > 1:
        *own_choices, choice = (_choice(evidence, scope) for scope in scopes(evidence))
        arms = _compared_and_chosen(evidence, [*own_choices, choice])
        rows = [_optimizer_and_mode(evidence, arm, choice) for arm in arms]
        for dataset in evidence.datasets:
            marks = bold_rows(evidence, dataset, [[arm] for arm in arms])
            for row, arm, bold in zip(rows, arms, marks, strict=True):
                row.append(label.spread(evidence.scores(dataset, arm).values(), bold))
    note = f"Scores are on the test split: {MEAN_AND_DEVIATION}.{_searched_by(evidence, arms)}"
    header: Header = ["optimizer", "mode"]
    header += [Column(dataset, dataset, "value", label.column().notes) for dataset in evidence.datasets]
    title = f"Test {label.with_arrow} on each dataset"
    return evidence.table("by_dataset", None, title, header, rows, note, [evidence.metric])


def race(evidence: Evidence, dataset: str) -> Table:
    """Builds the table of where each arm stands in the race, by the validation scores that decide it."""
    now = standing(evidence, dataset) if evidence.is_raced(dataset) else None
    label = metric_label(evidence)
    rows: list[list[Entry]] = []
    if now:
        own = evidence.scores(dataset, now.choice, split="validation")
        not_retired = [now.choice, *now.left, *now.equivalent]
        for arm in distinct([*not_retired, *evidence.arms_of(dataset)]):
            theirs = evidence.scores(dataset, arm, split="validation")
            gaps = [score - own[seed] for seed, score in theirs.items() if seed in own and arm != now.choice]
            score = label.spread(theirs.values(), "those that are not retired." if arm in not_retired else "")
            gap = label.number(fmean(gaps) if gaps else None, signed=True)
            seeds = seeds_entry(evidence, dataset, arm)
            names = [arm.model, *arm.method] if evidence.models else arm.method
            rows.append([*names, seeds, score, gap, _place_in_race(now, arm)])
    note = (
        f"Scores are on the validation split, which decides the race: {MEAN_AND_DEVIATION}. The gap is a row's score "
        "less the choice's, on the seeds that both have. A rival is retired once the choice is shown to beat it, or to "
        f"be within {label.amount(evidence.margin)} of it. It is equivalent if the reverse is shown too."
    )
    header: Header = ["optimizer", "mode", "strategy", Column("seeds", "Seeds")]
    header += [label.column("validation"), "gap", "standing"]
    if evidence.models:
        header.insert(0, "model")
    return evidence.table("race", dataset, "The race", header, rows, note, [evidence.metric])


def _place_in_race(now: Standing, arm: Arm) -> str:
    if arm == now.choice:
        return "the choice"
    if arm in now.left:
        return "may be better"
    return "equivalent" if arm in now.equivalent else "retired"


def _choice(evidence: Evidence, scope: str) -> Arm | None:
    """Returns the arm that the answer recommends on one dataset, or over all."""
    if scope in evidence.datasets:
        now = standing(evidence, scope)
        return now.choice if now else None
    answer = answer_for(evidence, scope)
    chosen = (answer.choice, answer.mode, answer.strategy) if answer else None
    return next((arm for arm in evidence.arms if (arm.optimizer, arm.mode, arm.strategy) == chosen), None)


def _is_compared(evidence: Evidence, arm: Arm) -> bool:
    return arm == BASELINE or arm == evidence.arm(arm.optimizer, arm.mode)


def _compared_and_chosen(evidence: Evidence, choices: Collection[Arm | None]) -> list[Arm]:
    """Returns the baseline, the arms with the report's strategy, and the choices, which may have another."""
    return [BASELINE, *(arm for arm in evidence.arms if _is_compared(evidence, arm) or arm in choices)]


def _names(evidence: Evidence, arm: Arm, choice: Arm | None) -> list[Entry]:
    """Returns the entries for the columns `optimizer`, `mode` and `strategy`."""
    if arm == BASELINE:
        return [Label(UNTRAINED, baseline_name(evidence)), "", ""]
    optimizer: Entry = arm.optimizer
    if arm == choice:
        optimizer = recommended(arm.optimizer, f"the best for {evidence.model}" if evidence.model else _RECOMMENDED)
    return [optimizer, arm.mode, arm.strategy]


def recommended(name: str, meaning: str = _RECOMMENDED) -> Label:
    return Label(name, f"{name} †", f"† is {meaning}, as chosen on validation.")


def _optimizer_and_mode(evidence: Evidence, arm: Arm, choice: Arm | None) -> list[Entry]:
    optimizer, mode, _ = _names(evidence, arm, choice)
    return [optimizer, mode if _is_compared(evidence, arm) else f"{arm.mode} ({arm.strategy})"]


def _searched_by(evidence: Evidence, arms: Sequence[Arm]) -> str:
    if not evidence.strategies:
        return ""
    exception = "" if all(_is_compared(evidence, arm) for arm in arms) else ", unless a row names another strategy"
    return f" Tuned modes were searched by {evidence.strategy}{exception}."


def seeds_entry(evidence: Evidence, dataset: str, arm: Arm) -> Entry:
    """Returns the number of seeds with a model, or a phrase such as `3 of 4: no winner in 1` if some have none."""
    if not evidence.cells(dataset, arm):  # its search gave it no place in the race
        evidence = evidence.tuning
    tested = len(evidence.finals(dataset, arm))
    planned = len(evidence.cells(dataset, arm))
    if tested == planned:
        return tested
    no_winner = sum(search.winner is None for search in evidence.searches(dataset, arm).values())
    if arm == BASELINE or no_winner == 0:
        return f"{tested} of {planned}"
    if no_winner == planned:
        return f"{tested} of {planned}: no winner"
    return f"{tested} of {planned}: no winner in {no_winner}"


def _steps_entry(finished: Collection[SearchRecord]) -> Entry:
    """Returns the mean steps charged to these searches, as in `90 + 45` if sweeps followed them."""
    if not any(search.swept for search in finished):
        return mean((search.charged for search in finished), ",.0f")
    charged = fmean(search.charged for search in finished)
    swept = fmean(search.swept for search in finished)
    return f"{charged:,.0f} + {swept:,.0f}"


def _metric_columns(evidence: Evidence) -> list[Column]:
    return [metric_label(evidence, metric).column() for metric in evidence.start.metrics]


def _test_scores(evidence: Evidence, dataset: str, arms: Sequence[Arm]) -> list[list[Entry]]:
    """Returns each arm's entries for `_metric_columns`."""
    rows: list[list[Entry]] = [[] for _ in arms]
    for metric in evidence.start.metrics:
        label = metric_label(evidence, metric)
        marks = bold_rows(evidence, dataset, [[arm] for arm in arms], metric)
        for row, arm, bold in zip(rows, arms, marks, strict=True):
            row.append(label.spread(evidence.scores(dataset, arm, metric).values(), bold))
    return rows


def _raced(evidence: Evidence, dataset: str) -> str:
    if not evidence.is_raced(dataset):
        return ""
    return " Each row is one setting on fresh seeds. A row with fewer seeds was retired earlier in the race."
