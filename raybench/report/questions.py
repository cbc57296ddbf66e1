"""Puts the verdicts on each question into sentences, which follow the answer."""

from collections.abc import Iterator
from statistics import fmean

from raybench.report.evidence import Arm, Evidence, distinct
from raybench.report.labels import metric_label
from raybench.report.statistics import MAX_SEEDS
from raybench.report.text import counted, listed
from raybench.report.verdicts import Comparison, Contrast, compare, scopes

_VERDICT_PHRASES = {
    "better": "better than",
    "equivalent": "equivalent to",
    "worse": "worse than",
    "undecided": "undecided against",
    None: "without a verdict against",
}


def by_question(evidence: Evidence, scope: str, comparisons: list[Comparison]) -> Iterator[str]:
    """Yields a paragraph for each question. Validation scores name the leaders, and test scores give the verdicts."""
    datasets = scopes(evidence)[scope]
    comparisons = [comparison for comparison in comparisons if comparison.scope == scope]
    if not any(comparison.verdict for comparison in comparisons):
        identical = distinct(" with ".join(each.sides) for each in comparisons if each.always_identical)
        if identical:
            yield f"These chose the same configuration: {listed(identical, 4)}."
        return

    def about(question: str) -> list[Comparison]:
        return [comparison for comparison in comparisons if comparison.question == question]

    if len(datasets) > 1:
        yield "The verdicts that follow are on the mean over the datasets."
    yield from _which_optimizer(evidence, datasets, about("optimizer"))
    yield from _how_much_tuning(about("mode"))
    yield from _which_strategy(evidence, datasets, about("strategy"))


def which_model(choice: str, scope: str, comparisons: list[Comparison]) -> Iterator[str]:
    """Yields the verdicts between the chosen model and the others, once there are any."""
    between_models = [each for each in comparisons if (each.scope, each.question) == (scope, "model")]
    if any(comparison.verdict for comparison in between_models):
        verdicts = _leader_against_the_rest(choice, between_models)
        yield f"Model (each at its own best settings): on test, {choice} is {verdicts}."


def after_race(evidence: Evidence, dataset: str, choice: Arm, comparisons: list[Comparison]) -> Iterator[str]:
    """Yields the verdicts that a race has brought on test. It runs no seed for their sake, so it leaves many open."""
    rivals = [arm for arm in evidence.arms_of(dataset) if arm != choice]
    contrasts = [Contrast(evidence.name(choice), evidence.name(rival), "", [(choice, rival)]) for rival in rivals]
    settled = _settled(compare(evidence, "choice", dataset, contrasts))
    if settled:
        yield f"On test, it is {_leader_against_the_rest(evidence.name(choice), settled)}."
    of_modes = [each for each in comparisons if each.scope == dataset and each.question == "mode"]
    yield from _how_much_tuning(_settled(of_modes))
    if 0 < len(_settled(of_modes)) < len(of_modes):
        yield "The other comparisons of modes are undecided."
    if len(evidence.strategies) > 1:
        yield "A race can't say which strategy is best. For that, list the seeds, or use `raybench replay`."


def _settled(comparisons: list[Comparison]) -> list[Comparison]:
    return [comparison for comparison in comparisons if comparison.verdict not in (None, "undecided")]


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
    label = metric_label(evidence)
    verdicts = _leader_against_the_rest(leader, comparisons)
    yield (
        f"Strategy (in mode {comparisons[0].contrast.at}): {leader} leads on validation, and reaches test "
        f"{label.in_sentence} {label.score(fmean(scores))} for {fmean(steps):,.0f} steps a search. It is {verdicts}."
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
    elif comparison.verdict == "undecided" and not remarks:
        remarks.append(f"not even {MAX_SEEDS:,} seeds would decide")
    return "; ".join(remarks)
