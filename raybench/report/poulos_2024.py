"""Sets the optimizer study's published scores beside this experiment's, and gives a verdict on each of its claims.

The scores in published/ are those of Tables 5.18 to 5.37 of Poulos 2024, "Performance of Adaptive Stochastic
Gradient Descent Optimization Algorithms in Natural Language Processing Tasks" (MSc thesis, Athens University of
Economics and Business). The caveats beside them are this project's, from reading the thesis and its code.
"""

import csv
from collections.abc import Iterator
from functools import cache
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

from raybench.models import families
from raybench.report.evidence import Arm, Evidence, distinct
from raybench.report.formats import MEAN_AND_DEVIATION, Column, Entry, Header, Label, Spread, Table
from raybench.report.labels import built_in_label, metric_label
from raybench.report.verdicts import Comparison, Contrast, compare, mode_contrast, optimizer_contrast, scopes

ADAPTIVE = ("adam", "adamw", "nadam")
NON_ADAPTIVE = ("sgd", "sgdm")
_OUR_METRIC_NAMES = {"loss_padded": "loss", "bertscore_f1": "bertscore"}

# What a claim can expect of a comparison, as the set of verdicts that agree with it.
_BETTER = {"better"}
_TIED = {"equivalent"}
_NO_BETTER = {"equivalent", "worse"}


class Claim(NamedTuple):
    """One of the study's conclusions, and how to test it."""

    text: str
    expectations: list[tuple[Contrast, set[str]]]  # each comparison, and the verdicts that agree with the claim
    optimizers: tuple[str, ...]  # all that the claim is about, whether or not this experiment has them


@cache
def _published_rows() -> list[dict[str, str]]:
    """Reads the published scores, and gives their metrics raybench's names."""
    with (Path(__file__).parent / "published/poulos_2024_test.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        row["metric"] = _OUR_METRIC_NAMES.get(row["metric"], row["metric"])
    return rows


def _rows_of(dataset: str) -> list[dict[str, str]]:
    """Returns a dataset's published rows. It matches by prefix, for local copies such as `flores200_dataset-en-de`."""
    return [row for row in _published_rows() if dataset.lower().startswith(row["dataset"])]


def _applies_to(evidence: Evidence) -> bool:
    """Returns whether the report shows this study. By default it does for a T5 with its optimizers on its corpora."""
    if evidence.settings.study != "auto":
        return evidence.settings.study != "none"
    shared_optimizers = set(evidence.optimizers) & {*ADAPTIVE, *NON_ADAPTIVE}
    if len(shared_optimizers) < 2 or not any(_rows_of(dataset) for dataset in evidence.datasets):
        return False
    return "poulos_2024" in families.config_class(evidence.start.spec["model"]["family"]).studies


def published(evidence: Evidence, dataset: str) -> Table:
    """Builds the table of this experiment's test scores beside the published ones."""
    published_rows = _rows_of(dataset) if _applies_to(evidence) else []
    metrics = distinct(row["metric"] for row in published_rows)
    rows = [
        _side_by_side(evidence, dataset, arm, row)
        for metric, arm, row in product(metrics, evidence.compared_arms(dataset), published_rows)
        if (row["metric"], row["optimizer"], row["mode"]) == (metric, arm.optimizer, arm.mode)
    ]
    note = (
        f"Test scores. Ours are {MEAN_AND_DEVIATION}, searched by {evidence.strategy}. The published ones are from "
        "Poulos 2024, with T5-small, 5 epochs and 4 seeds. Their ± is as printed, and has more than one meaning there. "
        "That study's loss counts labels padded to 512 tokens, which taught SGD to give empty outputs. Its outputs "
        "stop at 21 tokens, and its learning rates at 0.001, where most of its winners lie. It translates English into "
        "German, French and Romanian with one model. So the two columns agree only under its protocol."
    )
    epochs = evidence.start.spec["train"].get("epochs")
    if epochs not in (None, 5):
        note += f" Ours trained for {epochs:g} epochs, not 5."
    header: Header = [Column("metric", "Metric", "group"), "optimizer", "mode", "seeds", "ours"]
    header += ["published", "its table", Column("caveat", "Caveat", "remark")]
    return evidence.table("published", dataset, "Beside Poulos 2024", header, rows, note, metrics)


def _side_by_side(evidence: Evidence, dataset: str, arm: Arm, row: dict[str, str]) -> list[Entry]:
    metric = row["metric"]
    ours = evidence.scores(dataset, arm, metric).values()
    deviation = float(row["spread"]) if row["spread"] else None
    label = built_in_label(metric, maximize=metric != "loss")
    label = label._replace(decimals=label.decimals + 1)  # as many digits as were published
    theirs = Spread(float(row["mean"]), deviation, f".{label.decimals}f", label.factor)
    caveats = []
    if metric == "loss":
        caveats.append("counts padding")
    if row["caveat"]:
        caveats.append(row["caveat"])
    name = Label(metric, label.with_arrow, label.scale_note)
    return [name, arm.optimizer, arm.mode, len(ours), label.spread(ours), theirs, row["table"], "; ".join(caveats)]


def _claims(evidence: Evidence) -> Iterator[Claim]:
    """Yields the four claims, each with the comparisons that this experiment can make for it."""
    mode = evidence.tuned_mode
    tuned_optimizers = [] if mode == "default" else evidence.optimizers
    adaptive = [name for name in ADAPTIVE if name in tuned_optimizers]
    non_adaptive = [name for name in NON_ADAPTIVE if name in tuned_optimizers]
    has_both_modes = "basic" in evidence.modes and "full" in evidence.modes

    expectations = []
    if has_both_modes:
        expectations = [(mode_contrast(evidence, name, "full", "basic"), _NO_BETTER) for name in adaptive]
    yield Claim("The rate is enough", expectations, ADAPTIVE)

    expectations = [(optimizer_contrast(evidence, a, b, mode), _TIED) for a, b in combinations(adaptive, 2)]
    yield Claim("Adaptive ones tie", expectations, ADAPTIVE)

    expectations = [(optimizer_contrast(evidence, a, b, mode), _BETTER) for a, b in product(adaptive, non_adaptive)]
    yield Claim("They beat SGD and SGDM", expectations, ADAPTIVE + NON_ADAPTIVE)

    expectations = []
    if has_both_modes and len(non_adaptive) == 2:
        expectations = [
            (optimizer_contrast(evidence, "sgdm", "sgd", "basic"), _NO_BETTER),
            (optimizer_contrast(evidence, "sgdm", "sgd", "full"), _BETTER),
        ]
    yield Claim("Momentum needs tuning", expectations, NON_ADAPTIVE)


def claims(evidence: Evidence) -> Table:
    """Builds the table with a verdict on each claim, in each scope."""
    rows: list[list[Entry]] = []
    if _applies_to(evidence):
        for index, claim in enumerate(_claims(evidence), start=1):
            for scope in scopes(evidence):
                rows.append([f"{index}. {claim.text}", scope, *_test_claim(evidence, claim, scope)])
    label = metric_label(evidence)
    note = (
        "The claims are: (1) for adaptive optimizers, tuning the learning rate is as good as tuning everything; (2) "
        "tuned adaptive optimizers tie; (3) they beat SGD and SGDM; (4) SGDM beats SGD only once its momentum is "
        f"tuned. Each is judged on test {label.name}, by its own family of paired intervals, with a margin of "
        f"{label.amount(evidence.margin)}. It is supported if every comparison agrees with it, and contradicted if any "
        "rules it out. A tie is ruled out only by an interval that is wholly beyond the margin. If the experiment "
        "lacks some of a claim's optimizers or modes, the claim is supported in part at most, or not tested. A row for "
        "all datasets is on their mean."
    )
    header: Header = ["claim", "dataset", "seeds", Column("verdict", "Verdict", "name")]
    header.append(Column("grounds", "Grounds", "remark"))
    return evidence.table("claims", None, "The claims of Poulos 2024", header, rows, note, [evidence.metric])


def _test_claim(evidence: Evidence, claim: Claim, scope: str) -> list[Entry]:
    """Returns the entries for the columns `seeds`, `verdict` and `grounds`."""
    if not claim.expectations:
        return [0, "not tested", ""]
    contrasts, expected = zip(*claim.expectations, strict=True)
    comparisons = compare(evidence, "claim", scope, contrasts)
    agreements = [_agrees(evidence, *pair) for pair in zip(comparisons, expected, strict=True)]
    has_every_optimizer = set(claim.optimizers) <= set(evidence.optimizers)
    has_every_dataset = not any(comparison.left_out for comparison in comparisons)
    if False in agreements:
        verdict = "contradicted"
    elif None in agreements:
        verdict = "undecided"
    elif has_every_optimizer and has_every_dataset:
        verdict = "supported"
    else:
        verdict = "supported in part"
    return [min(comparison.seeds for comparison in comparisons), verdict, _grounds(comparisons, agreements)]


def _agrees(evidence: Evidence, comparison: Comparison, expected: set[str]) -> bool | None:
    """Returns True if the comparison supports the claim, False if it rules it out, and None if it does neither."""
    if comparison.interval is None:
        return None
    if comparison.verdict in expected:
        return True
    gain = comparison.interval if evidence.sign > 0 else -comparison.interval
    if comparison.verdict == "undecided":
        # "No better" is one-sided: it holds once a gain beyond the margin is ruled out.
        is_interval_valid = not (any(comparison.without_model) or comparison.always_identical or comparison.lacks_pairs)
        if expected == _NO_BETTER and is_interval_valid and gain.high < evidence.margin:
            return True
        return None
    # A gap that is real may still lie within the margin, and more seeds would then find a tie.
    if expected == _BETTER or gain.low > evidence.margin or gain.high < -evidence.margin:
        return False
    return None


def _grounds(comparisons: list[Comparison], agreements: list[bool | None]) -> str:
    """Lists the comparisons by their result, as in `better: adam full vs sgd; undecided: adam full vs sgdm`."""
    by_result: dict[str, list[str]] = {}
    for comparison, agrees in zip(comparisons, agreements, strict=True):
        result: str = comparison.verdict or "too few seeds"
        if agrees and result == "undecided":
            result = "no better"
        elif agrees is None and result in ("better", "worse"):
            result += ", perhaps within the margin"
        [(a, b)] = comparison.contrast.pairs
        other_side = b.mode if a.mode != b.mode else b.optimizer
        by_result.setdefault(result, []).append(f"{a.optimizer} {a.mode} vs {other_side}")
    return "; ".join(f"{result}: {', '.join(names)}" for result, names in by_result.items())
