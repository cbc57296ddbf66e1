"""The optimizer study: its published figures beside this experiment's, and a verdict on each of its claims.

The figures in published/ are those of Tables 5.18 to 5.37 of Poulos 2024, "Performance of Adaptive Stochastic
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
from raybench.report.evidence import Evidence, distinct
from raybench.report.table import SPREAD, Entry, Spread, Table, spread
from raybench.report.tables import compared_arms
from raybench.report.verdicts import Comparison, Contrast, compare, mode_contrast, optimizer_contrast, scopes

ADAPTIVE, PLAIN = ("adam", "adamw", "nadam"), ("sgd", "sgdm")
_OUR_NAMES = {"loss_padded": "loss", "bertscore_f1": "bertscore"}

_AHEAD, _LEVEL, _NOT_AHEAD = {"better"}, {"equivalent"}, {"equivalent", "worse"}


class Claim(NamedTuple):
    words: str
    needs: list[tuple[Contrast, set[str]]]  # each comparison, and the verdicts that agree with the claim
    optimizers: tuple[str, ...]  # all that it speaks of


@cache
def _published() -> list[dict[str, str]]:
    with (Path(__file__).parent / "published/poulos_2024_test.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _rows_of(dataset: str) -> list[dict[str, str]]:
    """A local copy may be named as in `flores200_dataset-en-de`."""
    return [row for row in _published() if dataset.lower().startswith(row["dataset"])]


def is_the_study(evidence: Evidence) -> bool:
    if evidence.settings.study != "auto":
        return evidence.settings.study != "none"
    shared = set(evidence.optimizers) & {*ADAPTIVE, *PLAIN}
    comparable = len(shared) > 1 and any(map(_rows_of, evidence.datasets))
    return comparable and "poulos_2024" in families.config_class(evidence.start.spec["model"]["family"]).studies


def published(evidence: Evidence, dataset: str) -> Table:
    theirs = _rows_of(dataset) if is_the_study(evidence) else []
    metrics = distinct(_OUR_NAMES.get(row["metric"], row["metric"]) for row in theirs)
    rows: list[list[Entry]] = []
    for metric, arm in product(metrics, compared_arms(evidence, dataset)):
        for row in theirs:
            if (row["optimizer"], row["mode"], _OUR_NAMES.get(row["metric"], row["metric"])) == (*arm[:2], metric):
                ours = evidence.scores(dataset, arm, metric).values()
                figure = Spread(float(row["mean"]), float(row["spread"]) if row["spread"] else None, ".4f")
                caveat = "; ".join(filter(None, ["counts padding" * (metric == "loss"), row["caveat"]]))
                rows.append([metric, *arm[:2], len(ours), spread(ours, ".4f"), figure, row["table"], caveat])
    about = (
        f"Test scores. Ours are {SPREAD}, searched by {evidence.strategy}. The published ones are from Poulos 2024, "
        "with T5-small, 5 epochs and 4 seeds. Their ± is as printed, and has more than one meaning there. That study's "
        "loss counts labels padded to 512 tokens, which taught SGD to give empty outputs. Its outputs stop at 21 "
        "tokens, and its rates at 0.001, where most of its winners lie. It translates English into German, French "
        "and Romanian with one model. So the two columns agree only under its protocol."
    )
    if (epochs := evidence.start.spec["train"].get("epochs")) not in (None, 5):
        about += f" Ours trained for {epochs:g} epochs, not 5."
    header = ["metric", "optimizer", "mode", "seeds", "ours", "published", "its table", "caveat"]
    return evidence.table(
        "published", dataset, "Beside Poulos 2024", header, rows, about, evidence.signatures(metrics, dataset)
    )


def _claims(evidence: Evidence) -> Iterator[Claim]:
    adaptive, plain = ([name for name in names if name in evidence.optimizers] for names in (ADAPTIVE, PLAIN))
    both = {"basic", "full"} <= set(evidence.modes)
    tuned = evidence.tuned_mode
    if tuned == "default":
        adaptive = plain = []
    yield Claim(
        "The rate is enough",
        [(mode_contrast(evidence, name, "full", "basic"), _NOT_AHEAD) for name in adaptive if both],
        ADAPTIVE,
    )
    yield Claim(
        "Adaptive ones tie",
        [(optimizer_contrast(evidence, a, b, tuned), _LEVEL) for a, b in combinations(adaptive, 2)],
        ADAPTIVE,
    )
    yield Claim(
        "They beat SGD and SGDM",
        [(optimizer_contrast(evidence, a, b, tuned), _AHEAD) for a, b in product(adaptive, plain)],
        ADAPTIVE + PLAIN,
    )
    modes = {"basic": _NOT_AHEAD, "full": _AHEAD} if both and len(plain) == 2 else {}
    yield Claim(
        "Momentum needs tuning",
        [(optimizer_contrast(evidence, "sgdm", "sgd", mode), agreeing) for mode, agreeing in modes.items()],
        PLAIN,
    )


def claims(evidence: Evidence) -> Table:
    rows: list[list[Entry]] = []
    for (index, claim), scope in product(enumerate(_claims(evidence), 1), scopes(evidence)):
        found = compare(evidence, "claim", scope, [contrast for contrast, _ in claim.needs])
        agrees = [_agrees(evidence, one, agreeing) for one, (_, agreeing) in zip(found, claim.needs, strict=True)]
        is_whole = set(claim.optimizers) <= set(evidence.optimizers) and not any(one.left_out for one in found)
        supported = "supported" if is_whole else "supported in part"
        verdict = "contradicted" if False in agrees else supported if all(agrees) else "undecided"
        seeds = min((one.seeds for one in found), default=0)
        rows.append(
            [f"{index}. {claim.words}", scope, seeds, verdict if found else "not tested", _grounds(found, agrees)]
        )
    about = (
        "The claims are: (1) for adaptive optimizers, tuning the rate is as good as tuning everything; (2) tuned "
        "adaptive optimizers tie; (3) they beat SGD and SGDM; (4) SGDM beats SGD only once its momentum is tuned. "
        f"Each is judged on test {evidence.metric}, by its own family of paired intervals, with a margin of "
        f"{evidence.margin:g}. It is supported if every comparison agrees with it, and contradicted if any rules it "
        "out: a tie, only by a gap that is surely beyond the margin. Where the experiment lacks its optimizers or "
        "modes, it is supported in part at most, or not tested. A row for all datasets is on their mean."
    )
    header, signatures = ["claim", "dataset", "seeds", "verdict", "grounds"], evidence.signatures([evidence.metric])
    return evidence.table(
        "claims", None, "The claims of Poulos 2024", header, rows * is_the_study(evidence), about, signatures
    )


def _agrees(evidence: Evidence, comparison: Comparison, agreeing: set[str]) -> bool | None:
    """None where the comparison neither bears the claim out nor rules it out."""
    if comparison.interval is None:
        return None
    if comparison.verdict in agreeing:
        return True
    gain, margin = comparison.interval if evidence.sign > 0 else -comparison.interval, evidence.margin
    if comparison.verdict == "undecided":
        # "No better" is one-sided: it holds once a gain beyond the margin is ruled out.
        is_measured = not any(comparison.lost) and comparison.same < comparison.searches
        return True if agreeing == _NOT_AHEAD and is_measured and gain.high < margin else None
    # A gap that is real may still lie within the margin, and more seeds would then find a tie.
    return False if agreeing == _AHEAD or gain.low > margin or gain.high < -margin else None


def _grounds(comparisons: list[Comparison], agrees: list[bool | None]) -> str:
    names: dict[str, list[str]] = {}
    for comparison, agreed in zip(comparisons, agrees, strict=True):
        (a, b), *_ = comparison.contrast.pairs
        found: str = comparison.verdict or "too few seeds"
        if agreed and found == "undecided":
            found = "no better"
        elif agreed is None and found in ("better", "worse"):
            found += ", perhaps within the margin"
        names.setdefault(found, []).append(f"{a.optimizer} {a.mode} vs {b.mode if a.mode != b.mode else b.optimizer}")
    return "; ".join(f"{found}: {', '.join(own)}" for found, own in names.items())
