"""The answer, in plain sentences. Validation names the leaders, and test says how sure that is."""

from collections.abc import Iterator
from statistics import fmean

from raybench.report.evidence import BASELINE, Arm, Evidence, distinct
from raybench.report.ranks import rankings
from raybench.report.statistics import MOST_SEEDS
from raybench.report.table import shown, spread
from raybench.report.text import counted, listed, value
from raybench.report.verdicts import Comparison, scopes, strategy_arms
from raybench.results.rows import UNTRAINED, Params
from raybench.results.selection import best_of
from raybench.spec.protocol import notice
from raybench.spec.space import OPTIMIZER

_LINKS = {
    "better": "better than",
    "equivalent": "equivalent to",
    "worse": "worse than",
    "undecided": "undecided against",
    None: "without a verdict against",
}


def opening(evidence: Evidence, comparisons: list[Comparison]) -> list[str]:
    """With several datasets: the answer over all of them, and then what to use on each."""
    *each, whole = scopes(evidence)
    return [
        *filter(None, [notice(evidence.start.spec)]),
        *_progress(evidence),
        *answer(evidence, whole, comparisons),
        *(f"{dataset}: {_recommendation(evidence, dataset, brief=True)}" for dataset in each),
    ]


def answer(evidence: Evidence, scope: str, comparisons: list[Comparison]) -> list[str]:
    datasets, own = scopes(evidence)[scope], [comparison for comparison in comparisons if comparison.dataset == scope]
    sentences = [_recommendation(evidence, scope) if len(datasets) == 1 else _overall(evidence)]
    if not any(evidence.finals(dataset, arm) for dataset in datasets for arm in evidence.arms):
        return sentences
    if own and not any(comparison.verdict for comparison in own):
        same = distinct(" with ".join(c.contrast[:2]) for c in own if c.same == c.searches > 0)
        cause = "One seed gives no verdict" if len(evidence.seeds) == 1 else "No pair has results on two seeds"
        sentences.append(f"{cause}, so nothing says which differences are chance. Three seeds or more are best.")
        return sentences + [f"These chose the same configuration: {listed(same, 4)}."] * bool(same)

    def asked(question: str) -> list[Comparison]:
        return [comparison for comparison in own if comparison.question == question]

    if own and len(datasets) > 1:
        sentences[0] += " The verdicts that follow are on the mean over the datasets."
    sentences += _optimizer(evidence, datasets, asked("optimizer"))
    sentences += _modes(asked("mode"))
    sentences += _strategy(evidence, datasets, asked("strategy"))
    return sentences


def _progress(evidence: Evidence) -> Iterator[str]:
    cells = [cell for cell in evidence.start.cells if cell.optimizer != UNTRAINED]
    if waiting := sum(evidence.records.search(cell) is None for cell in cells):
        yield f"This experiment is not finished: {waiting} of its {len(cells)} searches have no result yet."


def _how(evidence: Evidence, arm: Arm, chosen: object = None) -> str:
    """`chosen` is the optimizer that a joint search came to."""
    if arm.mode == "default":
        return f"{arm.optimizer}, untuned"
    swept = any(search.swept for d in evidence.datasets for search in evidence.searches(d, arm).values())
    what, how = "its rate" if arm.mode == "basic" else "everything", arm.strategy + " and the rate sweep" * swept
    return f"{chosen or arm.optimizer}, with {what} tuned by {how}"


def _recommendation(evidence: Evidence, dataset: str, *, brief: bool = False) -> str:
    arm = evidence.leader({arm: [(dataset, arm)] for arm in evidence.arms_of(dataset)})
    if arm is None or not (validation := evidence.scores(dataset, arm, split="validation")):
        trials = evidence.trials(dataset, evidence.arms)
        if trials and all(trial.objective is None for trial in trials):
            ends = " or ".join(distinct(trial.status for trial in trials))
            return f"Nothing can be recommended: all {counted(len(trials), 'trial')} {ends}."
        if all(evidence.records.search(cell) for arm in evidence.arms for cell in evidence.cells(dataset, arm)):
            return f"Nothing can be recommended: no search gave a model with a score in {evidence.metric}."
        return "Nothing can be recommended yet: no search has given a model."
    searches, finals = evidence.searches(dataset, arm), evidence.finals(dataset, arm)
    best = best_of([(searches[seed], finals[seed]) for seed in validation], evidence.records.starts, evidence.metric)
    assert best is not None
    seed = best[0].cell.seed
    params, metric = dict(evidence.searches(dataset, arm)[seed].params), evidence.metric
    how = _how(evidence, arm, params.pop(OPTIMIZER, None))

    def score(arm: Arm, metric: str) -> str:
        return shown(spread(evidence.scores(dataset, arm, metric).values(), evidence.form(metric)))

    scores = f"{metric} is {score(arm, metric)}"
    if gains := evidence.gains(dataset, arm):
        change = "a gain" if fmean(gains) >= 0 else "a setback"
        scores += f", {change} of {abs(fmean(gains)):{evidence.form(metric)}} on the untrained model"
    if brief:
        tuned = {key: params[key] for key in evidence.space(arm.optimizer, arm.mode) if key in params}
        return f"use {how}{f' ({_settings(tuned)})' * bool(tuned)}. Test {scores}."
    if other := next((name for name in evidence.start.metrics if name != metric), None):
        scores += f"; its {other} is {score(arm, other)}, against {score(BASELINE, other)} untrained"
    whose = f" (the best of {len(validation)} seeds' winners)" * (len(validation) > 1 and arm.mode != "default")
    final = evidence.finals(dataset, arm)[seed]
    if final.best_step is not None and final.best_step < (last := final.curve[-1].step):
        whose += f", stopped at step {final.best_step:,} of {last:,}"
    return f"Use {how}. It leads on validation, with {_settings(params)}{whose}. Its test {scores}."


def _settings(params: Params) -> str:
    return ", ".join(f"{key} {value(setting)}" for key, setting in params.items())


def _overall(evidence: Evidence) -> str:
    """Datasets differ in scale, so the leader over all of them is found by rank."""
    options = {str(arm): [arm] for arm in evidence.arms}
    found = [ranking.means for ranking in rankings(evidence, options, "validation").values()]
    if not found:
        return "No dataset has a seed on which every search has finished and one gave a model, so none leads overall."
    arm = min(evidence.arms, key=lambda arm: fmean(ranks[str(arm)] for ranks in found))
    some = f"{len(found)} of the " * (len(found) < len(evidence.datasets))
    return (
        f"Over {some}{len(evidence.datasets)} datasets, use {_how(evidence, arm)}. On validation its average rank is "
        f"{fmean(ranks[str(arm)] for ranks in found):.1f} of {len(options)}."
    )


def _optimizer(evidence: Evidence, datasets: list[str], comparisons: list[Comparison]) -> Iterator[str]:
    leader = evidence.leader({name: [(d, evidence.arm(name)) for d in datasets] for name in evidence.rivals()})
    if comparisons and leader:
        at = "untuned" if evidence.mode == "default" else f"in mode {evidence.mode}, with {evidence.strategy}"
        yield f"Optimizer ({at}): {leader} leads on validation. On test it is {_standing(leader, comparisons)}."


def _strategy(evidence: Evidence, datasets: list[str], comparisons: list[Comparison]) -> Iterator[str]:
    options = {name: [(d, a) for d in datasets for a in strategy_arms(evidence, name)] for name in evidence.strategies}
    if comparisons and (leader := evidence.leader(options)):
        searches = [search for place in options[leader] for search in evidence.searches(*place).values()]
        scores = [score for place in options[leader] for score in evidence.scores(*place).values()]
        score, steps = format(fmean(scores), evidence.form(evidence.metric)), fmean(s.charged for s in searches)
        yield (
            f"Strategy (in mode {comparisons[0].contrast.at}): {leader} leads on validation, and reaches test "
            f"{evidence.metric} {score} for {steps:,.0f} steps a search. It is {_standing(leader, comparisons)}."
        )


def _standing(leader: str, comparisons: list[Comparison]) -> str:
    own = [c if c.contrast.a == leader else c.mirrored() for c in comparisons if leader in c.contrast[:2]]
    return "; ".join(
        f"{link} {_named([(c.contrast.b, c) for c in own if c.verdict == verdict])}"
        for verdict, link in _LINKS.items()
        if any(c.verdict == verdict for c in own)
    )


def _modes(comparisons: list[Comparison]) -> Iterator[str]:
    def modes(comparison: Comparison) -> tuple[str, str]:
        a, b = comparison.contrast.pairs[0]
        return a.mode, b.mode

    for more, less in distinct(map(modes, comparisons)):
        own = [(c.contrast.pairs[0][0].optimizer, c) for c in comparisons if modes(c) == (more, less)]
        parts = [
            f"{link} {less} for {_named(found)}"
            for verdict, link in _LINKS.items()
            if (found := [(name, c) for name, c in own if c.verdict == verdict])
        ]
        yield f"Tuning {'the rate' if more == 'basic' else 'everything'}: {more} is {'; '.join(parts)}."


def _named(found: list[tuple[str, Comparison]]) -> str:
    """The first that needs more seeds says what the number means."""
    first = next((comparison for _, comparison in found if comparison.more_seeds), None)
    return listed([f"{name} ({remark})" if (remark := _remark(c, c is first)) else name for name, c in found])


def _remark(comparison: Comparison, in_full: bool) -> str:
    alike = comparison.same == comparison.searches > 0
    remarks = ["the same configuration was chosen"] * alike + comparison.caveats
    if more := comparison.more_seeds:
        remarks.append(f"about {counted(more, 'more seed')} would decide" if in_full else f"about {more}")
    elif comparison.verdict == "undecided" and not alike and not any(comparison.lost):
        remarks.append(f"not even {MOST_SEEDS:,} seeds would decide")
    return "; ".join(remarks)
