"""Writes the answer in plain sentences. Validation scores name the leaders, and test scores say how sure that is."""

from collections.abc import Iterator
from statistics import fmean

from raybench.params import Params
from raybench.report.evidence import BASELINE, Arm, Evidence, distinct
from raybench.report.formats import entry_text, spread
from raybench.report.ranks import rankings
from raybench.report.statistics import MAX_SEEDS
from raybench.report.text import counted, hyperparameter, listed
from raybench.report.verdicts import Comparison, scopes
from raybench.results.rows import UNTRAINED
from raybench.results.selection import best_of
from raybench.spec.protocol import notice
from raybench.spec.space import OPTIMIZER

_VERDICT_PHRASES = {
    "better": "better than",
    "equivalent": "equivalent to",
    "worse": "worse than",
    "undecided": "undecided against",
    None: "without a verdict against",
}


def opening(evidence: Evidence, comparisons: list[Comparison]) -> list[str]:
    """Returns the paragraphs that open the report: the answer, and with several datasets, what to use on each."""
    paragraphs = []
    protocol_notice = notice(evidence.start.spec)
    if protocol_notice:
        paragraphs.append(protocol_notice)
    planned = [cell for cell in evidence.start.cells if cell.optimizer != UNTRAINED]
    waiting = sum(evidence.records.search(cell) is None for cell in planned)
    if waiting:
        paragraphs.append(
            f"This experiment is not finished: {waiting} of its {len(planned)} searches have no result yet."
        )
    *narrower_scopes, widest_scope = scopes(evidence)
    paragraphs += answer(evidence, widest_scope, comparisons)
    paragraphs += [f"{dataset}: {_recommendation(evidence, dataset, brief=True)}" for dataset in narrower_scopes]
    return paragraphs


def answer(evidence: Evidence, scope: str, comparisons: list[Comparison]) -> list[str]:
    """Returns the answer for one scope: the recommendation, and then a paragraph for each question."""
    datasets = scopes(evidence)[scope]
    comparisons = [comparison for comparison in comparisons if comparison.scope == scope]
    recommendation = _recommendation(evidence, scope) if len(datasets) == 1 else _overall_recommendation(evidence)
    has_model = any(evidence.finals(dataset, arm) for dataset in datasets for arm in evidence.arms)
    if not has_model or not comparisons:
        return [recommendation]
    if not any(comparison.verdict for comparison in comparisons):
        return [recommendation, *_too_few_seeds(evidence, comparisons)]

    def about(question: str) -> list[Comparison]:
        return [comparison for comparison in comparisons if comparison.question == question]

    if len(datasets) > 1:
        recommendation += " The verdicts that follow are on the mean over the datasets."
    return [
        recommendation,
        *_which_optimizer(evidence, datasets, about("optimizer")),
        *_how_much_tuning(about("mode")),
        *_which_strategy(evidence, datasets, about("strategy")),
    ]


def _too_few_seeds(evidence: Evidence, comparisons: list[Comparison]) -> Iterator[str]:
    cause = "One seed gives no verdict" if len(evidence.seeds) == 1 else "No pair has results on two seeds"
    yield f"{cause}, so nothing says which differences are chance. Three seeds or more are best."
    identical = distinct(" with ".join(comparison.sides) for comparison in comparisons if comparison.always_identical)
    if identical:
        yield f"These chose the same configuration: {listed(identical, 4)}."


def _recommendation(evidence: Evidence, dataset: str, *, brief: bool = False) -> str:
    """Says which arm leads on the dataset, with its best seed's hyperparameters and its test score."""
    arm = evidence.leading_arm(dataset)
    if arm is None:
        return _no_recommendation(evidence, dataset)
    searches = evidence.searches(dataset, arm)
    finals = evidence.finals(dataset, arm)
    seeds = list(evidence.scores(dataset, arm, split="validation"))
    best = best_of([(searches[seed], finals[seed]) for seed in seeds], evidence.records.starts, evidence.metric)
    assert best is not None  # the leader has a model
    best_search, best_final = best
    params = dict(best_search.params)
    chosen_optimizer = params.pop(OPTIMIZER, None)
    choice = _describe_arm(evidence, arm, chosen_optimizer)
    scores = _describe_test_score(evidence, dataset, arm)

    if brief:
        tuned = {key: params[key] for key in evidence.space(arm.optimizer, arm.mode) if key in params}
        if tuned:
            choice += f" ({_describe_params(tuned)})"
        return f"use {choice}. Test {scores}."

    other_metrics = [metric for metric in evidence.start.metrics if metric != evidence.metric]
    if other_metrics:
        metric = other_metrics[0]
        trained = _mean_score(evidence, dataset, arm, metric)
        untrained = _mean_score(evidence, dataset, BASELINE, metric)
        scores += f"; its {metric} is {trained}, against {untrained} untrained"
    settings = _describe_params(params)
    if len(seeds) > 1 and arm.mode != "default":
        settings += f" (the best of {len(seeds)} seeds' winners)"
    if best_final.best_step is not None and best_final.best_step < best_final.curve[-1].step:
        settings += f", stopped at step {best_final.best_step:,} of {best_final.curve[-1].step:,}"
    return f"Use {choice}. It leads on validation, with {settings}. Its test {scores}."


def _no_recommendation(evidence: Evidence, dataset: str) -> str:
    trials = evidence.trials(dataset, evidence.arms)
    if trials and all(trial.objective is None for trial in trials):
        statuses = " or ".join(distinct(trial.status for trial in trials))
        return f"Nothing can be recommended: all {counted(len(trials), 'trial')} {statuses}."
    if all(evidence.records.search(cell) for arm in evidence.arms for cell in evidence.cells(dataset, arm)):
        return f"Nothing can be recommended: no search gave a model with a score in {evidence.metric}."
    return "Nothing can be recommended yet: no search has given a model."


def _overall_recommendation(evidence: Evidence) -> str:
    """Says which arm leads over all datasets. It goes by average rank, since their scores differ in scale."""
    options = {str(arm): [arm] for arm in evidence.arms}
    by_dataset = rankings(evidence, options, "validation")
    if not by_dataset:
        return "No dataset has a seed on which every search has finished and one gave a model, so none leads overall."

    def average_rank(arm: Arm) -> float:
        return fmean(ranking.mean_ranks[str(arm)] for ranking in by_dataset.values())

    leader = min(evidence.arms, key=average_rank)
    datasets = f"{len(evidence.datasets)} datasets"
    if len(by_dataset) < len(evidence.datasets):
        datasets = f"{len(by_dataset)} of the {datasets}"
    return (
        f"Over {datasets}, use {_describe_arm(evidence, leader)}. On validation its average rank is "
        f"{average_rank(leader):.1f} of {len(options)}."
    )


def _describe_arm(evidence: Evidence, arm: Arm, chosen_optimizer: object = None) -> str:
    """Names the optimizer and how it was tuned. `chosen_optimizer` is the one that a joint search picked."""
    if arm.mode == "default":
        return f"{arm.optimizer}, untuned"
    tuned = "its learning rate" if arm.mode == "basic" else "everything"
    method = arm.strategy
    if any(search.swept for dataset in evidence.datasets for search in evidence.searches(dataset, arm).values()):
        method += " and the learning-rate sweep"
    return f"{chosen_optimizer or arm.optimizer}, with {tuned} tuned by {method}"


def _describe_params(params: Params) -> str:
    return ", ".join(f"{key} {hyperparameter(value)}" for key, value in params.items())


def _describe_test_score(evidence: Evidence, dataset: str, arm: Arm) -> str:
    """Returns a phrase such as `loss is 1.300 ± 0.020, a gain of 3.800 on the untrained model`."""
    metric = evidence.metric
    phrase = f"{metric} is {_mean_score(evidence, dataset, arm, metric)}"
    gains = evidence.gains(dataset, arm)
    if gains:
        gain = fmean(gains)
        change = "a gain" if gain >= 0 else "a setback"
        phrase += f", {change} of {abs(gain):{evidence.score_format(metric)}} on the untrained model"
    return phrase


def _mean_score(evidence: Evidence, dataset: str, arm: Arm, metric: str) -> str:
    return entry_text(spread(evidence.scores(dataset, arm, metric).values(), evidence.score_format(metric)))


def _which_optimizer(evidence: Evidence, datasets: list[str], comparisons: list[Comparison]) -> Iterator[str]:
    options = {
        optimizer: [(dataset, evidence.arm(optimizer)) for dataset in datasets]
        for optimizer in evidence.optimizers_in(evidence.mode)
    }
    leader = evidence.leader(options)
    if comparisons and leader:
        tuning = "untuned" if evidence.mode == "default" else f"in mode {evidence.mode}, with {evidence.strategy}"
        verdicts = _leader_against_the_rest(leader, comparisons)
        yield f"Optimizer ({tuning}): {leader} leads on validation. On test it is {verdicts}."


def _how_much_tuning(comparisons: list[Comparison]) -> Iterator[str]:
    """Yields a sentence for each pair of modes, with each optimizer's verdict."""
    by_modes: dict[tuple[str, str], list[tuple[str, Comparison]]] = {}
    for comparison in comparisons:
        [(a, b)] = comparison.contrast.pairs
        by_modes.setdefault((a.mode, b.mode), []).append((a.optimizer, comparison))
    for (more_tuned, less_tuned), by_optimizer in by_modes.items():
        clauses = [f"{phrase} {less_tuned} for {names}" for phrase, names in _group_by_verdict(by_optimizer)]
        tuned = "the learning rate" if more_tuned == "basic" else "everything"
        yield f"Tuning {tuned}: {more_tuned} is {'; '.join(clauses)}."


def _which_strategy(evidence: Evidence, datasets: list[str], comparisons: list[Comparison]) -> Iterator[str]:
    options = {
        strategy: [(dataset, arm) for dataset in datasets for arm in evidence.strategy_arms(strategy)]
        for strategy in evidence.strategies
    }
    leader = evidence.leader(options)
    if not comparisons or not leader:
        return
    scores: list[float] = []
    steps: list[int] = []
    for dataset, arm in options[leader]:
        scores += evidence.scores(dataset, arm).values()
        steps += [search.charged for search in evidence.searches(dataset, arm).values()]
    score = format(fmean(scores), evidence.score_format(evidence.metric))
    verdicts = _leader_against_the_rest(leader, comparisons)
    yield (
        f"Strategy (in mode {comparisons[0].contrast.at}): {leader} leads on validation, and reaches test "
        f"{evidence.metric} {score} for {fmean(steps):,.0f} steps a search. It is {verdicts}."
    )


def _leader_against_the_rest(leader: str, comparisons: list[Comparison]) -> str:
    """Returns a phrase such as `better than sgd; equivalent to adamw and nadam`."""
    by_opponent = []
    for comparison in comparisons:
        a, b = comparison.sides
        if a == leader:
            by_opponent.append((b, comparison))
        elif b == leader:
            by_opponent.append((a, comparison.mirrored()))
    return "; ".join(f"{phrase} {names}" for phrase, names in _group_by_verdict(by_opponent))


def _group_by_verdict(named: list[tuple[str, Comparison]]) -> Iterator[tuple[str, str]]:
    """Yields each verdict's phrase, and the names that have that verdict, each with its remarks in brackets."""
    for verdict, phrase in _VERDICT_PHRASES.items():
        names = []
        is_seed_count_explained = False
        for name, comparison in named:
            if comparison.verdict == verdict:
                remarks = _remarks(comparison, brief=is_seed_count_explained)
                names.append(f"{name} ({remarks})" if remarks else name)
                if comparison.more_seeds:
                    is_seed_count_explained = True
        if names:
            yield phrase, listed(names)


def _remarks(comparison: Comparison, *, brief: bool) -> str:
    """Returns what qualifies a verdict. With `brief`, the number of seeds that would decide it is not explained."""
    remarks = comparison.caveats
    if comparison.always_identical:
        remarks.insert(0, "the same configuration was chosen")
    more = comparison.more_seeds
    if more:
        remarks.append(f"about {more}" if brief else f"about {counted(more, 'more seed')} would decide")
    elif comparison.verdict == "undecided" and not comparison.always_identical and not any(comparison.without_model):
        remarks.append(f"not even {MAX_SEEDS:,} seeds would decide")
    return "; ".join(remarks)
