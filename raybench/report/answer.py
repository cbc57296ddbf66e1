"""The answer: what to use, how sure that is, and what it cost. Validation alone chooses."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean

from raybench.params import Params
from raybench.report import questions
from raybench.report.caveats import caveats
from raybench.report.evidence import Arm, Evidence, distinct
from raybench.report.formats import entry_text
from raybench.report.labels import baseline_name, metric_label
from raybench.report.ranks import rankings
from raybench.report.standing import Standing, best_model_of, standing
from raybench.report.text import counted, duration, hyperparameter, listed
from raybench.report.verdicts import Comparison, scopes, within
from raybench.results.rows import UNTRAINED, Final, SearchRecord
from raybench.results.selection import is_best_only_in_sum
from raybench.spec.protocol import notice
from raybench.spec.space import OPTIMIZER


@dataclass(frozen=True)
class Answer:
    """What to use, and whether that is decided. docs/python.md describes each field."""

    dataset: str | None  # None for the answer over several, which has no one model
    choice: str  # the optimizer
    mode: str
    strategy: str
    settings: Params
    decided: bool
    seeds: int
    rivals_left: tuple[str, ...]
    most_lost: float
    metric: str
    score: float | None  # on test, of the one model that has `settings` and is saved
    lines: tuple[str, str, str]  # what to use, how sure that is, and what it cost
    model: str = ""  # its name, where the spec's `model` is a list

    def __str__(self) -> str:
        return "\n".join(self.lines)


def answer_for(evidence: Evidence, scope: str) -> Answer | None:
    """Returns the answer on one dataset, or over all. It is None if no search has given a model."""
    if scope not in evidence.datasets:
        return _answer_over_datasets(evidence)
    now = standing(evidence, scope)
    if now is None:
        return None
    search, final = _model_of(evidence, scope, now)
    settings = dict(search.params)
    optimizer = str(settings.pop(OPTIMIZER, now.choice.optimizer))
    what = (
        f"Use {_describe_choice(evidence, now.choice, optimizer, settings)}. {_model_scores(evidence, search, final)}"
    )
    return Answer(
        dataset=scope,
        choice=optimizer,
        mode=now.choice.mode,
        strategy=now.choice.strategy,
        settings=settings,
        decided=now.decided,
        seeds=now.seeds,
        rivals_left=tuple(map(evidence.name, now.left)),
        most_lost=now.most_lost,
        metric=evidence.metric,
        score=final.test[evidence.metric],
        lines=(what, _how_sure(evidence, scope, now), _cost(evidence, [scope])),
        model=now.choice.model,
    )


def opening(evidence: Evidence, comparisons: list[Comparison]) -> list[str]:
    """Returns the paragraphs that open the report: the answer, and with several datasets, what to use on each."""
    paragraphs = []
    protocol_notice = notice(evidence.start.spec)
    if protocol_notice:
        paragraphs.append(protocol_notice)
    planned = [cell for cell in evidence.start.cells if cell.optimizer != UNTRAINED]
    waiting = sum(evidence.records.search(cell) is None for cell in planned)
    if waiting:
        what = "searches and race trainings" if evidence.records.rounds else "searches"
        paragraphs.append(
            f"This experiment is not finished: {waiting} of its {len(planned)} {what} have no result yet."
        )
    *narrower_scopes, widest_scope = scopes(evidence)
    paragraphs += paragraphs_for(evidence, widest_scope, comparisons)
    for dataset in narrower_scopes:
        answer = answer_for(evidence, dataset)
        text = " ".join(answer.lines[:2]) if answer else _no_recommendation(evidence, dataset)
        paragraphs.append(f"{dataset}: {text}")
    return paragraphs


def paragraphs_for(evidence: Evidence, scope: str, comparisons: list[Comparison]) -> list[str]:
    """Returns one scope's answer in its three lines, and then what bears on it."""
    answer = answer_for(evidence, scope)
    against = list(caveats(evidence, scope))
    if scope not in evidence.datasets:
        if answer is None:
            return ["Nothing leads overall yet: no dataset has a finished seed that gave a model."]
        return [*answer.lines, *_verdicts(evidence, scope, answer, comparisons), *against]
    now = standing(evidence, scope)
    if answer is None or now is None:
        return [_no_recommendation(evidence, scope)]
    verdicts = _verdicts(evidence, scope, answer, comparisons)
    return [*answer.lines, *_about_the_model(evidence, scope, now), *verdicts, *against]


def _verdicts(evidence: Evidence, scope: str, answer: Answer, comparisons: list[Comparison]) -> Iterator[str]:
    """Yields the verdicts between the listed models, and then those on the other questions, for the chosen one."""
    yield from questions.which_model(answer.model, scope, comparisons)
    own = evidence.for_model[answer.model]
    comparisons = within(answer.model, comparisons)
    now = standing(evidence, scope) if evidence.is_raced(scope) else None
    paragraphs: Iterable[str] = []
    if now:
        paragraphs = questions.after_race(own, scope, now.choice._replace(model=""), comparisons)
    elif scope in scopes(own) and (scope in evidence.datasets or not evidence.is_raced()):
        paragraphs = questions.by_question(own, scope, comparisons)
    prefix = f"Within {answer.model}: " if answer.model else ""
    yield from (prefix + paragraph for paragraph in paragraphs)


def _model_of(evidence: Evidence, dataset: str, now: Standing) -> tuple[SearchRecord, Final]:
    model = best_model_of(evidence, dataset, now.choice)
    assert model is not None  # or the arm would not have been chosen
    return model


def _no_recommendation(evidence: Evidence, dataset: str) -> str:
    trials = evidence.trials(dataset, evidence.arms)
    if trials and all(trial.objective is None for trial in trials):
        statuses = " or ".join(distinct(trial.status for trial in trials))
        return f"Nothing can be recommended: all {counted(len(trials), 'trial')} {statuses}."
    if all(evidence.records.search(cell) for arm in evidence.arms for cell in evidence.cells(dataset, arm)):
        return f"Nothing can be recommended: no search gave a model with a score in {evidence.metric}."
    return "Nothing can be recommended yet: no search has given a model."


def _answer_over_datasets(evidence: Evidence) -> Answer | None:
    """Goes by average rank, since the datasets' scores differ in scale. It is decided if all are, on one arm."""
    by_dataset = rankings(evidence, {str(arm): [arm] for arm in evidence.arms}, "validation")
    if not by_dataset:
        return None

    def average_rank(arm: Arm) -> float:
        return fmean(ranking.mean_ranks[str(arm)] for ranking in by_dataset.values())

    standings = [now for now in (standing(evidence, dataset) for dataset in evidence.datasets) if now]
    choice = min(evidence.arms, key=lambda arm: (average_rank(arm), evidence.expense(evidence.datasets[0], arm)))
    choices = {now.choice for now in standings}
    if len(choices) == 1 and len(standings) == len(evidence.datasets):
        [choice] = choices
    datasets = f"{len(evidence.datasets)} datasets"
    if len(by_dataset) < len(evidence.datasets):
        datasets = f"{len(by_dataset)} of the {datasets}"
    what = (
        f"Over {datasets}, use {_describe_choice(evidence, choice, choice.optimizer, {})}. On validation its average "
        f"rank is {average_rank(choice):.1f} of {len(evidence.arms)}."
    )
    agreeing = sum(now.decided and now.choice == choice for now in standings)
    decided = agreeing == len(evidence.datasets)
    fewest = min((now.seeds for now in standings), default=0)
    most = max((now.seeds for now in standings), default=0)
    seeds = counted(most, "fresh seed" if all(map(evidence.is_raced, by_dataset)) else "seed")
    if fewest < most:
        seeds = f"{fewest} to {seeds}"
    if decided:
        how_sure = f"Decided on every dataset, with {seeds} each."
    else:
        how_sure = f"Undecided on {seeds} a dataset: it is the decided choice on {agreeing} of the datasets."
    rivals = distinct(arm for now in standings for arm in (now.choice, *now.left) if arm != choice)
    return Answer(
        dataset=None,
        choice=choice.optimizer,
        mode=choice.mode,
        strategy=choice.strategy,
        settings={},
        decided=decided,
        seeds=fewest,
        rivals_left=tuple(map(evidence.name, rivals)),
        most_lost=0.0 if decided else math.inf,
        metric=evidence.metric,
        score=None,
        lines=(what, f"{how_sure} Each dataset's settings are given below.", _cost(evidence, evidence.datasets)),
        model=choice.model,
    )


def _describe_choice(evidence: Evidence, arm: Arm, optimizer: str, settings: Params) -> str:
    """Names the optimizer, how it was tuned, and those of `settings` that were. A joint search picked `optimizer`."""
    if arm.model:
        method = _describe_choice(evidence.for_model[arm.model], arm._replace(model=""), optimizer, settings)
        return f"the model {arm.model} and {method}"
    if arm.mode == "default":
        learning_rate = f" (lr {hyperparameter(settings['lr'])})" if "lr" in settings else ""
        return f"{optimizer}, untuned{learning_rate}"
    method = arm.strategy
    tuning = evidence.tuning
    if any(search.swept for dataset in tuning.datasets for search in tuning.searches(dataset, arm).values()):
        method += " and the learning-rate sweep"
    keys = [key for key in evidence.space(arm.optimizer, arm.mode) if key in settings]
    values = ", ".join(f"{key} {hyperparameter(settings[key])}" for key in keys)
    tuned = "its learning rate" if arm.mode == "basic" else "everything"
    return f"{optimizer}, with {tuned} tuned by {method}" + (f": {values}" if values else "")


def _model_scores(evidence: Evidence, search: SearchRecord, final: Final) -> str:
    """Gives the test scores of the one saved model, in the primary metric and the next, beside the untrained ones."""
    baseline = evidence.records.search(search.cell.baseline)
    untrained = evidence.records.final_of(baseline) if baseline else None
    metrics = [metric for metric in distinct([evidence.metric, *evidence.start.metrics]) if metric in final.test][:2]
    labels = [metric_label(evidence, metric) for metric in metrics]
    scores = listed([f"{label.in_sentence} {label.score(final.test[label.key])}" for label in labels])
    if untrained is None or not all(metric in untrained.test for metric in metrics):
        return f"Its model has test {scores}."
    before = listed([label.score(untrained.test[label.key]) for label in labels])
    return f"Its model has test {scores}, against {before} {baseline_name(evidence)}."


def _how_sure(evidence: Evidence, dataset: str, now: Standing) -> str:
    is_raced = evidence.is_raced(dataset)
    grounds = counted(now.seeds, "fresh seed" if is_raced else "seed")
    pairs = evidence.pairs_in(dataset, now.split)
    if pairs:
        grounds += f" and {counted(pairs, f'{now.split} pair')}"
    if not now.rivals:
        return f"It had no rival with a model, so there was nothing to decide. It was scored on {grounds}."

    label = metric_label(evidence)
    if now.decided:
        settings = "settings" if now.choice.mode == "default" else "tuned settings"
        subject = f"with these {settings}, it" if is_raced else "it"
        claim = (
            f"{subject} beats every rival in {label.in_sentence}, or is within {label.amount(evidence.margin)} of it"
        )
        equivalent = now.equivalent
        if not equivalent:
            return f"Decided on {grounds}: {claim}."
        is_cheaper = all(evidence.expense(dataset, now.choice) < evidence.expense(dataset, arm) for arm in equivalent)
        price = "is the cheaper" if is_cheaper else "costs no more"
        return f"Decided on {grounds}: {claim}. It is equivalent to {_names(evidence, equivalent)}, and {price}."

    races = evidence.start.spec["seeds"] == "auto"
    if races and not is_raced:
        return "Undecided: the race on fresh seeds has not finished its first round."
    if len(evidence.tuning.seeds) == 1 and not is_raced:
        return f"Undecided on {grounds}. One seed gives no verdict, and `seeds: auto` adds as many as it takes."
    sentences = [f"Undecided on {grounds}: {_names(evidence, now.left)} may be better."]
    gains = evidence.gains(dataset, now.choice, split=now.split)
    exceeds_whole_gain = bool(gains) and now.most_lost > fmean(gains)  # such a bound tells nothing
    if math.isfinite(now.most_lost) and not exceeds_whole_gain:
        sentences.append(f"A wrong pick among these loses at most {label.score(now.most_lost)} in {label.in_sentence}.")
    lack_pairs = now.lack_pairs
    if lack_pairs:
        sentences.append(f"The {now.split} pairs are too few to tell it from {_names(evidence, lack_pairs)}.")
    if now.lacks_only_pairs:
        sentences.append(f"Use more {now.split} pairs, in a new folder.")
    elif not is_raced:
        sentences.append("Add seeds, or set `seeds: auto`.")
    elif now.seeds >= evidence.start.spec["search"]["max_seeds"]:
        sentences.append("To race on, raise search.max_seeds.")
    return " ".join(sentences)


def _names(evidence: Evidence, arms: tuple[Arm, ...]) -> str:
    return listed([evidence.name(arm) for arm in arms], 8)


def _cost(evidence: Evidence, datasets: list[str]) -> str:
    """Counts what was charged, in full trainings, which is the same on any machine. What was shared ran only once."""
    trials = [trial for trial in evidence.records.trials if trial.cell.dataset in datasets]

    def trainings(in_race: bool) -> float:
        chosen = (trial for trial in trials if (trial.stage == "race") == in_race)
        return sum(trial.charged / evidence.start.grids[trial.cell.dataset][-1] for trial in chosen)

    def full_trainings(count: float) -> str:
        return counted(round(count), "full training")

    steps = f"{sum(trial.charged for trial in trials):,} steps"
    if trainings(in_race=True):
        spent = f"{full_trainings(trainings(in_race=False))} to tune and {trainings(in_race=True):,.0f} to race"
    else:
        spent = full_trainings(trainings(in_race=False))
    seconds = sum(job.ended - job.started for job in evidence.records.work)
    has_grown = bool(evidence.records.finals_before_growth)
    cost = f"{'The present spec' if has_grown else 'It'} cost {spent}, or {steps}."
    flat = [search for search in evidence.records.searches if search.flat and search.cell.dataset in datasets]
    unspent = sum((search.budget - search.charged) / evidence.start.grids[search.cell.dataset][-1] for search in flat)
    if flat:
        cost += f" Another {unspent:,.0f} stayed unspent, since more trials could not gain the margin."
    if not seconds or len(datasets) < len(evidence.datasets):
        return cost
    work = "All the folder's work, with that of earlier specs," if has_grown else "All the work"
    return f"{cost} {work} took {duration(seconds)} of one slot."


def _about_the_model(evidence: Evidence, dataset: str, now: Standing) -> Iterator[str]:
    """Says which of the choice's models is the saved one, and what another seed can expect."""
    search, final = _model_of(evidence, dataset, now)
    sentences = []
    scores = evidence.scores(dataset, now.choice)
    if len(scores) > 1:
        label = metric_label(evidence)
        mean = entry_text(label.spread(scores.values()))
        seeds = f"{len(scores)} fresh seeds" if evidence.is_raced(dataset) else f"{len(scores)} seeds"
        if now.choice.mode != "default" and not evidence.is_raced(dataset):
            seeds += ", each with its own winner"
        best = "the best on validation"
        if is_best_only_in_sum(
            final, evidence.tested_finals(dataset, now.choice), evidence.records.starts, evidence.metric
        ):
            best += " by its loss over the whole text, since the seeds' vocabularies differ"
        sentences.append(f"That model is seed {search.cell.seed}'s, {best}.")
        sentences.append(f"Over {seeds}, test {label.in_sentence} is {mean}.")
    if final.best_step is not None and final.best_step < final.curve[-1].step:
        sentences.append(f"The model was stopped at step {final.best_step:,} of {final.curve[-1].step:,}.")
    if sentences:
        yield " ".join(sentences)
