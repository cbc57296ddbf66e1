"""What speaks against the choice, though it wins in the primary metric. These sentences follow the answer."""

from collections.abc import Iterator

from raybench.metrics.registry import LOSS
from raybench.report import time_to_target
from raybench.report.evidence import Arm, Evidence
from raybench.report.labels import baseline_name, metric_label
from raybench.report.margins import margin_in, sign_of
from raybench.report.standing import chosen_model
from raybench.report.text import counted, duration, listed
from raybench.report.verdicts import scopes
from raybench.results.rows import Cell, Final


def caveats(evidence: Evidence, scope: str) -> Iterator[str]:
    """Yields the paragraphs for one dataset, or for each of several with its name in front."""
    for dataset in scopes(evidence)[scope]:
        model = chosen_model(evidence, dataset)
        if model:
            search, final = model
            prefix = "" if dataset == scope else f"On {dataset}: "
            paragraphs = [*_worse_text(evidence, search.cell, final), *_slower(evidence, dataset, Arm.of(search.cell))]
            yield from (prefix + paragraph for paragraph in paragraphs)


def _worse_text(evidence: Evidence, cell: Cell, final: Final) -> Iterator[str]:
    """Says so if the chosen model has a better loss than its seed's untrained model, but a worse score of its text."""
    baseline = evidence.records.search(cell.baseline)
    untrained = evidence.records.final_of(baseline) if baseline else None
    if untrained is None:
        return
    gains = {
        metric: sign_of(evidence, metric) * (final.test[metric] - untrained.test[metric])
        for metric in evidence.start.metrics
        if metric in final.test and metric in untrained.test
    }
    fallen = [metric for metric, gain in gains.items() if gain < -margin_in(evidence, metric)]
    if gains.get(LOSS, 0) <= 0 or not fallen:
        return
    changes = []
    for metric in fallen:
        label = metric_label(evidence, metric)
        before, after = label.score(untrained.test[metric]), label.score(final.test[metric])
        changes.append(f"{label.in_sentence} from {before} to {after}")
    advice = "Read its outputs before you use it"
    if evidence.start.objective == LOSS:
        advice += f", or tune for the text with `search.objective: {fallen[0]}`"
    yield (
        f"The chosen model's loss improved, but its text scores worse than the {baseline_name(evidence)} model's: "
        f"test {listed(changes)}. {advice}."
    )


def _slower(evidence: Evidence, dataset: str, choice: Arm) -> Iterator[str]:
    evidence = evidence.for_model[choice.model]
    choice = choice._replace(model="")
    lead = time_to_target.faster_rival(evidence, dataset, choice)
    if lead:
        yield (
            f"By time, {evidence.name(lead.rival)} leads: it reaches {time_to_target.describe(evidence, lead.target)} "
            f"in {_time(lead.seconds)} of training, against {_time(lead.choice_seconds)} for {evidence.name(choice)} "
            f"(medians of {counted(lead.seeds, 'seed')})."
        )


def _time(seconds: float) -> str:
    """Keeps enough digits that two times with a clear ratio never look the same."""
    return f"{seconds:.3g} s" if seconds < 900 else duration(seconds)
