"""Which scores of a column are in bold: the best, and those that are not shown to be worse."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from statistics import fmean

from raybench.report.evidence import Arm, Evidence
from raybench.report.margins import in_metric
from raybench.report.verdicts import Contrast, compare, scopes
from raybench.results.rows import UNTRAINED

NOT_SHOWN_WORSE = "the best, and those not shown to be worse by a t-test or sign test over seeds (95%, uncorrected)."
BEST_OF_ONE_SEED = "the best on the one seed, which can't show that another is worse."
_SIGN_TEST_SEEDS = 6  # an equal rival loses or wins on all of these in 3% of studies


def bold_rows(evidence: Evidence, scope: str, rows: Sequence[Sequence[Arm]], metric: str | None = None) -> list[str]:
    """Returns the `bold` field of each row's test score. A row is the mean over its arms, and all have as many.

    Each row is compared with the best by the plain paired t-test that papers use, and by the bootstrap over the text
    pairs. The verdicts' wider intervals would, on a race's 3 or 4 seeds, leave a BLEU of 0 in bold beside one of 70.
    The best is taken from the rows with the most seeds, since a mean over fewer may have left out the hard ones.
    """
    evidence = in_metric(evidence, metric or evidence.metric)  # a copy
    evidence.reading = "once"
    scores = [
        [
            score
            for dataset in scopes(evidence)[scope]
            for arm in arms
            for score in evidence.scores(dataset, arm).values()
        ]
        for arms in rows
    ]
    means = {index: evidence.sign * fmean(own) for index, own in enumerate(scores) if own}
    if len(means) < 2:
        return [""] * len(rows)
    most_scores = max(len(scores[index]) for index in means if rows[index][0].optimizer != UNTRAINED)
    best = max((index for index in means if len(scores[index]) >= most_scores), key=means.__getitem__)

    others = [index for index in means if index != best]
    contrasts = [Contrast("", "", "", list(zip(rows[index], rows[best], strict=True))) for index in others]
    comparisons = [compare(evidence, "bold", scope, [contrast])[0] for contrast in contrasts]
    marked = {best}
    for index, comparison in zip(others, comparisons, strict=True):
        is_marked = comparison.verdict != "worse" if comparison.verdict else means[index] >= means[best]
        if is_marked and not _is_behind_on_every_seed(evidence, scope, comparison.contrast):
            marked.add(index)
    meaning = NOT_SHOWN_WORSE if any(comparison.verdict for comparison in comparisons) else BEST_OF_ONE_SEED
    return [meaning if index in marked else "" for index in range(len(rows))]


def _is_behind_on_every_seed(evidence: Evidence, scope: str, contrast: Contrast) -> bool:
    """A sign test, beyond the margin. One very bad seed leaves the t-test unable to show any gap, however large."""
    gaps: dict[int, list[float]] = defaultdict(list)
    for dataset, (row, best) in product(scopes(evidence)[scope], contrast.pairs):
        ours, theirs = evidence.scores(dataset, row), evidence.scores(dataset, best)
        for seed in ours.keys() & theirs.keys():
            gaps[seed].append(evidence.sign * (theirs[seed] - ours[seed]))
    return len(gaps) >= _SIGN_TEST_SEEDS and all(fmean(each) > evidence.margin for each in gaps.values())
