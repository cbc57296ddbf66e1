"""Builds the report's tables from the evidence. `build`, at the end, picks them by name."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from raybench.params import Value
from raybench.report import model_tables, poulos_2024, ranks, rounds, score_tables, time_to_target
from raybench.report.bold import bold_rows
from raybench.report.evidence import Arm, Evidence
from raybench.report.formats import MEAN_AND_DEVIATION, Column, Entry, Header, Number, Table, mean, spread
from raybench.report.labels import metric_label
from raybench.report.spending import finishers
from raybench.report.statistics import CONFIDENCE
from raybench.report.text import hyperparameter_format, modes_explained
from raybench.report.verdicts import QUESTIONS, Comparison, scopes, within
from raybench.spec.space import OPTIMIZER

RACE_LEAVES_OPEN = "The race runs only the seeds that its choice needs, on validation, so these may stay undecided."


def splits(evidence: Evidence, dataset: str) -> Table:
    """Builds the table of each split's size. A journal of format 1 doesn't record those, and gives no rows."""
    rows: list[list[Entry]] = []
    if dataset in evidence.start.data:
        for split, size in evidence.start.data[dataset].splits.items():
            origin = "cut from train" if size.cut_from_train else "the files"
            rows.append([split, origin, size.used, size.available])
    note = "The counts are of text pairs, for the first seed. The available ones are those before data.limit applied."
    return evidence.table("splits", dataset, "The data", ["split", "from", "used", "available"], rows, note)


def hyperparameters(evidence: Evidence, dataset: str) -> Table:
    """Builds the table of the values that the winners have for each tuned hyperparameter."""
    rows: list[list[Entry]] = []
    for arm in evidence.compared_arms(dataset):
        winners = [search.params for search in evidence.searches(dataset, arm).values() if search.winner is not None]
        optimizers = [arm.optimizer]
        joint_choice = evidence.space(arm.optimizer, arm.mode).get(OPTIMIZER)
        if joint_choice and winners:
            chosen = [params[OPTIMIZER] for params in winners]
            rows.append([arm.optimizer, arm.mode, OPTIMIZER, str(joint_choice), len(chosen), *_summarise(chosen)])
            # Each optimizer gets its own rows, since a mean of SGD's learning rate and Adam's would say nothing.
            optimizers = [str(name) for name in joint_choice.values]
        for optimizer in optimizers:
            own_winners = [params for params in winners if params.get(OPTIMIZER, optimizer) == optimizer]
            for key, searched in evidence.space(optimizer, arm.mode).items():
                values = [params[key] for params in own_winners if key in params]
                if values:
                    rows.append([optimizer, arm.mode, key, str(searched), len(values), *_summarise(values)])
    objective = evidence.start.objective
    searched_by = f" Tuned modes were searched by {evidence.strategy}." if evidence.strategies else ""
    note = (
        f"The winners' values: {MEAN_AND_DEVIATION}, and their extremes. A choice shows how often each value won."
        f"{searched_by} Winners are chosen on validation {metric_label(evidence, objective).name}."
    )
    header: Header = [Column("optimizer", "Optimizer", "group"), Column("mode", "Mode", "group")]
    header += [Column("key", "Name", "name"), Column("range", "Range"), "seeds", "value", "lowest", "highest"]
    return evidence.table("hyperparameters", dataset, "Tuned hyperparameters", header, rows, note, [objective])


def _summarise(values: list[Value]) -> list[Entry]:
    """Returns the entries for the columns `value`, `lowest` and `highest`. Values that are no numbers are counted."""
    numbers = [value for value in values if isinstance(value, int | float) and not isinstance(value, bool)]
    if len(numbers) < len(values):
        counts = ", ".join(f"{value} ×{count}" for value, count in Counter(values).most_common())
        return [counts, None, None]
    format_spec = hyperparameter_format(max(numbers))
    return [spread(numbers, format_spec), Number(min(numbers), format_spec), Number(max(numbers), format_spec)]


def strategies(evidence: Evidence, dataset: str) -> Table:
    """Builds the table of what each strategy spent and reached, in each tuned mode."""
    rows: list[list[Entry]] = []
    for mode in evidence.modes:
        arms, seeds = _comparable_arms_and_seeds(evidence, dataset, mode)
        by_strategy = {name: [arm for arm in arms if arm.strategy == name] for name in evidence.strategies}
        by_strategy = {name: own_arms for name, own_arms in by_strategy.items() if own_arms and seeds}
        marks = bold_rows(evidence, dataset, list(by_strategy.values()))
        for (strategy, own_arms), bold in zip(by_strategy.items(), marks, strict=True):
            entries = _strategy_entries(evidence, dataset, own_arms, seeds, bold)
            rows.append([mode, strategy, len(own_arms), len(seeds), *entries])
    objective = metric_label(evidence, evidence.start.objective)
    metric = metric_label(evidence)
    note = (
        f"Each search may spend {evidence.start.spec['search']['budget']:g} full trainings. A seed's value is its mean "
        f"over the optimizers, and scores are {MEAN_AND_DEVIATION}. Only seeds on which every search gave a model "
        "count. Steps to winner is what a search had spent when it finished its best trial. Seconds count training "
        "and evaluation, also where they were shared with other searches. "
        f"The objective is the winner's validation {objective.name} at its last step. The "
        "other two scores are from its best checkpoint"
    )
    if evidence.records.rounds:
        note += ". All are from the searches before the race."
    else:
        note += ", and the recommendation follows the one on validation."
    if evidence.has_sweeps:
        note += " Those two are from after the learning-rate sweep, and the other columns from before it."
    header: Header = [Column("mode", "Mode", "group"), "strategy", "optimizers", "seeds", "trials", "steps"]
    header += ["steps to winner", "seconds"]
    header.append(objective.column()._replace(key="objective", label=f"Objective: {objective.with_arrow}"))
    header += [metric.column("validation"), metric.column("test")]
    metrics = [objective.key, metric.key]
    return evidence.table("strategies", dataset, "Strategies at equal budget", header, rows, note, metrics)


def _comparable_arms_and_seeds(evidence: Evidence, dataset: str, mode: str) -> tuple[list[Arm], list[int]]:
    """Returns the arms of the optimizers that have a model under every strategy, and the seeds that they all have.

    Means over different optimizers or seeds could not be compared.
    """
    arms = [arm for arm in evidence.arms_of(dataset) if arm.mode == mode]
    incomplete = {arm.optimizer for arm in arms if not evidence.scores(dataset, arm)}
    arms = [arm for arm in arms if arm.optimizer not in incomplete]
    seeds = [seed for seed in evidence.seeds if all(seed in evidence.scores(dataset, arm) for arm in arms)]
    return arms, seeds


class _SearchMeasures(NamedTuple):
    """One search's numbers for the table of strategies."""

    trials: float
    steps: float
    steps_to_winner: float
    seconds: float
    objective: float
    validation: float
    test: float


def _measure_search(evidence: Evidence, dataset: str, arm: Arm, seed: int) -> _SearchMeasures:
    records = evidence.records
    search = evidence.searches(dataset, arm)[seed]
    trials = [trial for trial in records.trials_of(search.cell) if trial.stage == "search"]
    full_length = finishers(evidence, search.cell)
    steps_to_winner, winner = min(full_length, key=lambda pair: records.loss_to_minimize(pair[1].objective or 0))
    return _SearchMeasures(
        trials=len(trials),
        steps=search.charged,
        steps_to_winner=steps_to_winner,
        seconds=sum(trial.seconds for trial in trials),
        objective=winner.objective or 0,
        validation=evidence.scores(dataset, arm, split="validation")[seed],
        test=evidence.scores(dataset, arm)[seed],
    )


def _strategy_entries(evidence: Evidence, dataset: str, arms: list[Arm], seeds: list[int], bold: str) -> list[Entry]:
    """Averages each measure over the arms within a seed, and then over the seeds."""
    by_seed = []
    for seed in seeds:
        by_arm = [_measure_search(evidence, dataset, arm, seed) for arm in arms]
        by_seed.append(_SearchMeasures(*map(fmean, zip(*by_arm, strict=True))))
    return [
        mean((each.trials for each in by_seed), ",.1f"),
        mean((each.steps for each in by_seed), ",.0f"),
        mean((each.steps_to_winner for each in by_seed), ",.0f"),
        mean((each.seconds for each in by_seed), ",.1f"),
        metric_label(evidence, evidence.start.objective).spread(each.objective for each in by_seed),
        metric_label(evidence).spread(each.validation for each in by_seed),
        metric_label(evidence).spread((each.test for each in by_seed), bold),
    ]


def cost(evidence: Evidence, dataset: str) -> Table:
    """Builds the table of the steps and seconds that each arm's searches and finals took."""
    rows: list[list[Entry]] = []
    for arm in evidence.arms_of(dataset):
        finished = evidence.searches(dataset, arm).values()
        seconds = [sum(trial.seconds for trial in evidence.records.trials_of(search.cell)) for search in finished]
        curves = [final.curve for final in evidence.finals(dataset, arm).values()]
        rows.append(
            [
                *arm.method,
                len(finished),
                mean((search.charged for search in finished), ",.0f"),
                mean((search.budget - search.charged for search in finished), ",.0f"),
                mean((search.swept for search in finished), ",.0f"),
                spread(seconds, ",.1f"),
                mean((sum(evaluation.train_seconds for evaluation in curve) for curve in curves), ",.1f"),
                mean((sum(evaluation.eval_seconds for evaluation in curve) for curve in curves), ",.1f"),
            ]
        )
    header: Header = ["optimizer", "mode", "strategy", "seeds", "steps charged", "unspent", "swept"]
    header += ["search seconds", "final: training", "final: evaluation"]
    note = (
        f"The values are means over the seeds that have finished. A search's seconds are {MEAN_AND_DEVIATION}, and "
        "include training that it shared with other searches. The final columns are in seconds too, and a final is "
        "not charged to its search."
    )
    if evidence.records.rounds:
        note += " The rows leave the race out."
    note += f" The whole experiment: {steps_spent(evidence)}"
    return evidence.table("cost", dataset, "Cost in steps and seconds", header, rows, note)


def steps_spent(evidence: Evidence) -> str:
    """Totals the experiment's steps in a sentence. More are charged than trained, since searches share trainings."""
    records = evidence.records
    raced = sum(trial.charged for trial in records.trials if trial.stage == "race")
    totals = [f"{sum(search.charged for search in records.searches) - raced:,} steps charged to searches"]
    if raced:
        totals.append(f"{raced:,} to the race")
    if evidence.has_sweeps:
        totals.append(f"{sum(search.swept for search in records.searches):,} to sweeps")
    totals += [
        f"{sum(job.trained for job in records.work):,} trained",
        f"{sum(job.rebuilt for job in records.work):,} rebuilt",
        f"{sum(job.final_steps for job in records.work):,} spent on finals",
    ]
    return ", ".join(totals) + "."


def verdicts(evidence: Evidence, scope: str, comparisons: Iterable[Comparison], name: str = "verdicts") -> Table:
    """Builds the table of a scope's comparisons, without those that have no results yet."""
    label = metric_label(evidence)
    dataset = scope if scope in evidence.datasets else None
    is_raced = evidence.is_raced(dataset)  # then nobody can add the seeds that an open verdict would need
    rows: list[list[Entry]] = []
    for comparison in comparisons:
        if comparison.scope == scope and (comparison.seeds or any(comparison.without_model)):
            interval = comparison.interval or (None, None, None)
            rows.append(
                [
                    comparison.question,
                    *comparison.sides,
                    comparison.contrast.at,
                    comparison.seeds,
                    *(label.number(value, signed=True, extra_digits=1) for value in interval),
                    comparison.verdict,
                    *([] if is_raced else [comparison.more_seeds]),
                    comparison.note,
                ]
            )
    reading = "that may be read after every seed" if evidence.reading == "anytime" else "for a fixed number of seeds"
    better = "higher" if evidence.sign > 0 else "lower"
    note = (
        f"The mean of A − B in test {label.name} over the seeds that both have, where {better} is better. "
        f"Low and high are a {CONFIDENCE:.0%} interval {reading}, with Bonferroni's correction within each question. "
        f"The verdict is on A. Equivalent means within ±{label.amount(evidence.margin)}. "
    )
    difference = Column("difference", "A−B", "value", (label.scale_note, modes_explained(evidence.modes)))
    header: Header = [Column("question", "Question", "group"), "a", "b", Column("at", "Setting", "group")]
    header += ["seeds", difference, "low", "high", Column("verdict", "Verdict", "name"), "more seeds"]
    header.append(Column("note", "Note", "remark"))
    if is_raced:
        header.remove("more seeds")
        note += f"{RACE_LEAVES_OPEN} To settle more pairs, raise search.min_seeds."
    else:
        note += "More seeds is about how many more would decide. One seed gives no verdict."
    title = "Verdicts" if dataset else "Verdicts on the mean over all datasets"
    return evidence.table(name, dataset, title, header, rows, note, [evidence.metric])


# The tables by name. docs/formats.md lists these names, and `raybench.analyse` takes them.
_FOR_EACH_DATASET: dict[str, Callable[[Evidence, str], Table]] = {
    "models": model_tables.models,
    "scores": score_tables.scores,
    "race": score_tables.race,
    "time_to_target": time_to_target.table,
    "hyperparameters": hyperparameters,
    "strategies": strategies,
    "rounds": rounds.rounds,
    "sweep": rounds.sweep,
    "published": poulos_2024.published,
    "searches": score_tables.searches,
    "cost": cost,
    "splits": splits,
}
_OF_TUNING = ("hyperparameters", "strategies", "rounds", "sweep", "cost")  # these leave a race out
_FOR_EACH_SCOPE: dict[str, Sequence[str]] = {  # the questions that each table of verdicts shows
    "verdicts": QUESTIONS,
    **{f"{question}_verdicts": [question] for question in QUESTIONS},
}
_FOR_THE_EXPERIMENT: dict[str, Callable[[Evidence], Table]] = {
    "by_dataset": score_tables.by_dataset,
    "optimizer_ranks": ranks.optimizers,
    "strategy_ranks": ranks.strategies,
    "claims": poulos_2024.claims,
}
NAMES = [*_FOR_EACH_DATASET, *_FOR_EACH_SCOPE, *_FOR_THE_EXPERIMENT]

# Where the spec lists models, these cover them all, and any other table is built for each.
_ACROSS_MODELS = ("models", "race", "splits")


def build(evidence: Evidence, comparisons: Sequence[Comparison], names: Sequence[str]) -> list[Table]:
    """Builds the named tables for each dataset in turn, and then those over all datasets. Empty ones are dropped."""
    if not evidence.models:
        return _build(evidence, comparisons, names)
    tables = [model_tables.by_dataset(evidence)] if "by_dataset" in names else []
    across = [name for name in names if name in _ACROSS_MODELS or name in _FOR_EACH_SCOPE]
    tables += _build(evidence, within("", comparisons), across)
    for model, own in evidence.for_model.items():
        tables += _build(own, within(model, comparisons), [name for name in names if name not in _ACROSS_MODELS])
    return [table for table in tables if table.rows]


def _build(evidence: Evidence, comparisons: Sequence[Comparison], names: Sequence[str]) -> list[Table]:
    tables = []
    for scope in scopes(evidence):
        for name in names:
            if name in _FOR_EACH_SCOPE:
                shown = [comparison for comparison in comparisons if comparison.question in _FOR_EACH_SCOPE[name]]
                tables.append(verdicts(evidence, scope, shown, name))
            elif name in _FOR_EACH_DATASET and scope in evidence.datasets:
                tables.append(_FOR_EACH_DATASET[name](evidence.tuning if name in _OF_TUNING else evidence, scope))
    tables += [_FOR_THE_EXPERIMENT[name](evidence) for name in names if name in _FOR_THE_EXPERIMENT]
    return [table for table in tables if table.rows]
