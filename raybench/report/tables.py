"""The tables of an experiment. Each function gives one table, which may have no rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from raybench.report.evidence import BASELINE, Arm, Evidence
from raybench.report.spending import finishers
from raybench.report.statistics import CONFIDENCE
from raybench.report.table import SPREAD, Entry, Number, Table, mean, number, spread
from raybench.report.text import form_of
from raybench.report.verdicts import Comparison
from raybench.results.rows import UNTRAINED, SearchRecord
from raybench.spec.base import Value
from raybench.spec.space import OPTIMIZER

_SEEDS = "Seeds counts those that gave a model, out of those planned."


def seeds_entry(evidence: Evidence, dataset: str, arm: Arm) -> Entry:
    tested, planned = len(evidence.finals(dataset, arm)), len(evidence.cells(dataset, arm))
    lost = sum(search.winner is None for search in evidence.searches(dataset, arm).values() if arm != BASELINE)
    why = "" if not lost else ": no winner" if lost == planned else f": no winner in {lost}"
    return tested if tested == planned else f"{tested} of {planned}{why}"


def compared_arms(evidence: Evidence, dataset: str) -> list[Arm]:
    """Each optimizer and mode, at the one strategy under which they are compared."""
    return [arm for arm in evidence.arms_of(dataset) if arm == evidence.arm(arm.optimizer, arm.mode)]


def _searched_by(evidence: Evidence) -> str:
    return f" Tuned modes were searched by {evidence.strategy}." if evidence.strategies else ""


def _test_scores(evidence: Evidence, dataset: str, arm: Arm) -> list[Entry]:
    return [spread(evidence.scores(dataset, arm, m).values(), evidence.form(m)) for m in evidence.start.metrics]


def _label(arm: Arm) -> list[Entry]:
    return [UNTRAINED, "", ""] if arm == BASELINE else [*arm]


def scores(evidence: Evidence, dataset: str) -> Table:
    metrics = evidence.start.metrics
    rows = [
        [*_label(arm)[:2], seeds_entry(evidence, dataset, arm), *_test_scores(evidence, dataset, arm)]
        for arm in [BASELINE, *compared_arms(evidence, dataset)]
    ]
    about = f"Scores are on the test split: {SPREAD}.{_searched_by(evidence)} {_SEEDS}"
    header, title = ["optimizer", "mode", "seeds", *metrics], "Test scores by optimizer and mode"
    return evidence.table("scores", dataset, title, header, rows, about, evidence.signatures(metrics, dataset))


def splits(evidence: Evidence, dataset: str) -> Table:
    summary = evidence.start.data.get(dataset)
    rows: list[list[Entry]] = [
        [split, "cut from train" if size.cut_from_train else "the files", size.used, size.available]
        for split, size in (summary.splits.items() if summary else ())
    ]
    about = "Pairs, as the first seed drew them. Those available are what data.limit drew from."
    return evidence.table("splits", dataset, "The data", ["split", "from", "used", "available"], rows, about)


def searches(evidence: Evidence, dataset: str) -> Table:
    def steps(found: Iterable[SearchRecord]) -> Entry:
        charged, swept = mean((s.charged for s in found), ",.0f"), mean((s.swept for s in found), ",.0f")
        return f"{charged.value:,.0f} + {swept.value:,.0f}" if charged and swept and swept.value else charged

    metrics = evidence.start.metrics
    rows = [
        [
            *_label(arm),
            seeds_entry(evidence, dataset, arm),
            steps(evidence.searches(dataset, arm).values()),
            *_test_scores(evidence, dataset, arm),
        ]
        for arm in [BASELINE, *evidence.arms_of(dataset)]
    ]
    swept = ", and to its sweep" * any(search.swept for search in evidence.records.searches)
    about = f"Scores are on the test split: {SPREAD}. Steps are those charged to a search{swept}."
    header = [*Arm._fields, "seeds", "steps", *metrics]
    return evidence.table(
        "searches", dataset, "Every search", header, rows, about, evidence.signatures(metrics, dataset)
    )


def hyperparameters(evidence: Evidence, dataset: str) -> Table:
    rows: list[list[Entry]] = []
    for arm in compared_arms(evidence, dataset):
        winners = [search.params for search in evidence.searches(dataset, arm).values() if search.winner is not None]
        joint = evidence.space(arm.optimizer, arm.mode).get(OPTIMIZER)
        if joint and winners:
            rows.append([*arm[:2], OPTIMIZER, str(joint), len(winners), *_summarised([p[OPTIMIZER] for p in winners])])
        for entry in map(str, joint.values if joint else [arm.optimizer]):  # SGD's rate and Adam's make no mean
            own = [params for params in winners if params.get(OPTIMIZER, entry) == entry]
            for key, searched in evidence.space(entry, arm.mode).items():
                if values := [params[key] for params in own if key in params]:
                    rows.append([entry, arm.mode, key, str(searched), len(values), *_summarised(values)])
    about = f"The winners' values: {SPREAD}, and their extremes. A choice shows how often each value won."
    return evidence.table(
        "hyperparameters",
        dataset,
        "Tuned hyperparameters",
        ["optimizer", "mode", "key", "range", "seeds", "value", "lowest", "highest"],
        rows,
        f"{about}{_searched_by(evidence)} Winners are chosen on validation {evidence.start.objective}.",
        evidence.signatures([evidence.start.objective], dataset),
    )


def _summarised(values: list[Value]) -> list[Entry]:
    numbers = [value for value in values if isinstance(value, int | float) and not isinstance(value, bool)]
    if len(numbers) < len(values):
        return [", ".join(f"{value} ×{count}" for value, count in Counter(values).most_common()), None, None]
    form = form_of(max(numbers))
    return [spread(numbers, form), Number(min(numbers), form), Number(max(numbers), form)]


def strategies(evidence: Evidence, dataset: str) -> Table:
    rows: list[list[Entry]] = []
    for mode in evidence.modes:
        arms = [arm for arm in evidence.arms_of(dataset) if arm.mode == mode != "default"]
        # Means over different optimizers or seeds couldn't be compared.
        modelled = [
            o for o in evidence.rivals(mode) if all(evidence.scores(dataset, a) for a in arms if a.optimizer == o)
        ]
        arms = [arm for arm in arms if arm.optimizer in modelled]
        seeds = [seed for seed in evidence.seeds if all(seed in evidence.scores(dataset, arm) for arm in arms)]
        for strategy in evidence.strategies if seeds else []:
            if own := [arm for arm in arms if arm.strategy == strategy]:
                rows.append([mode, strategy, len(own), len(seeds), *_strategy(evidence, dataset, own, seeds)])
    objective, metric = evidence.start.objective, evidence.metric
    about = (
        f"Each search may spend {evidence.start.spec['search']['budget']:g} full trainings. A seed's value is its mean "
        f"over the optimizers, and scores are {SPREAD}. Only seeds on which every search gave a model count. "
        "Steps to winner is what a search had spent when it finished its best trial. Seconds are of training and "
        f"evaluation, shared or not. The objective is the winner's validation {objective} at its last step. The other "
        "two scores are from its best checkpoint, and the recommendation follows the one on validation."
    )
    if any(search.swept for search in evidence.records.searches):
        about += " Those two are from after the rate sweep, and all else from before it."
    header = ["mode", "strategy", "optimizers", "seeds", "trials", "steps", "steps to winner", "seconds"]
    header += ["objective", f"validation {metric}", f"test {metric}"]
    signatures = evidence.signatures([objective, metric], dataset)
    return evidence.table("strategies", dataset, "Strategies at equal budget", header, rows, about, signatures)


def _strategy(evidence: Evidence, dataset: str, arms: list[Arm], seeds: list[int]) -> list[Entry]:
    def measured(arm: Arm, seed: int) -> Sequence[float]:
        search = evidence.searches(dataset, arm)[seed]
        trials = [trial for trial in evidence.records.trials_of(search.cell) if trial.stage == "search"]
        done = [
            (evidence.records.loss_to_minimize(t.objective or 0), spent)
            for spent, t in finishers(evidence, search.cell)
        ]
        loss, spent = min(done)
        costs = len(trials), search.charged, spent, sum(trial.seconds for trial in trials)
        tested = (evidence.scores(dataset, arm, split=split)[seed] for split in ("validation", "test"))
        return *costs, evidence.records.loss_to_minimize(loss), *tested

    by_seed = [list(map(fmean, zip(*(measured(arm, seed) for arm in arms), strict=True))) for seed in seeds]
    trials, steps, to_winner, seconds, objective, validation, test = zip(*by_seed, strict=True)
    return [
        *(mean(trials, ",.1f"), mean(steps, ",.0f"), mean(to_winner, ",.0f"), mean(seconds, ",.1f")),
        spread(objective, evidence.form(evidence.start.objective)),
        *(spread(validation, evidence.form(evidence.metric)), spread(test, evidence.form(evidence.metric))),
    ]


def cost(evidence: Evidence, dataset: str) -> Table:
    rows: list[list[Entry]] = []
    for arm in evidence.arms_of(dataset):
        found = evidence.searches(dataset, arm).values()
        seconds = [sum(trial.seconds for trial in evidence.records.trials_of(search.cell)) for search in found]
        curves = [final.curve for final in evidence.finals(dataset, arm).values()]
        steps = [(search.charged, search.budget - search.charged, search.swept) for search in found]
        rows.append(
            [
                *(*arm, len(found)),
                *(mean((each[index] for each in steps), ",.0f") for index in range(3)),
                spread(seconds, ",.1f"),
                mean((sum(e.train_seconds for e in curve) for curve in curves), ",.1f"),
                mean((sum(e.eval_seconds for e in curve) for curve in curves), ",.1f"),
            ]
        )
    header = [*Arm._fields, "seeds", "steps charged", "unspent", "swept"]
    header += ["search seconds", "final: training", "final: evaluation"]
    about = (
        f"Means over the seeds that have finished. A search's seconds are {SPREAD}, and count what it shared with "
        f"others. Its final is not charged, and is in seconds too. The whole experiment: {steps_spent(evidence)}"
    )
    return evidence.table("cost", dataset, "Cost in steps and seconds", header, rows, about)


def steps_spent(evidence: Evidence) -> str:
    """Searches are charged for what they share, so fewer steps are trained than charged."""
    found, work = evidence.records.searches, evidence.records.work
    counts = {
        "steps charged to searches": sum(search.charged for search in found),
        "to sweeps": sum(search.swept for search in found) or None,
        "trained": sum(job.trained for job in work),
        "rebuilt": sum(job.rebuilt for job in work),
        "spent on finals": sum(job.final_steps for job in work),
    }
    return f"{', '.join(f'{count:,} {what}' for what, count in counts.items() if count is not None)}."


def verdicts(evidence: Evidence, scope: str, comparisons: Iterable[Comparison], kind: str = "verdicts") -> Table:
    form = "+" + evidence.form(evidence.metric, finer=1)
    rows: list[list[Entry]] = [
        [
            *(c.question, *c.contrast[:3], c.seeds),
            *(number(value, form) for value in c.interval or [None] * 3),
            *(c.verdict, c.more_seeds, c.note),
        ]
        for c in comparisons
        if c.dataset == scope and (c.seeds or any(c.lost))
    ]
    about = (
        f"The mean of a − b in test {evidence.metric} over the seeds that both have, where "
        f"{'higher' if evidence.sign > 0 else 'lower'} is better. Low and high are Student's {CONFIDENCE:.0%} "
        f"interval, with Bonferroni's correction within each question. Equivalent means within "
        f"±{evidence.margin:g}. More seeds is about how many more would decide. One seed gives no verdict."
    )
    header = ["question", "a", "b", "at", "seeds", "difference", "low", "high", "verdict", "more seeds", "note"]
    dataset = scope if scope in evidence.datasets else None
    title = "Verdicts" if dataset else "Verdicts on the mean over all datasets"
    return evidence.table(kind, dataset, title, header, rows, about, evidence.signatures([evidence.metric], dataset))
