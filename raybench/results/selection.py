"""Chooses among the finals of several seeds, by scores that can be compared."""

from collections.abc import Sequence

from raybench.results.rows import Final, SearchRecord, Start

Candidate = tuple[SearchRecord, Final]


def best_of(candidates: Sequence[Candidate], starts: Sequence[Start], metric: str) -> Candidate | None:
    """Returns the candidate with the best validation score. They are of one dataset, and a tie goes to the earlier."""
    rivals = _on_the_same_pairs(candidates, starts)
    sign = -1 if starts[-1].measures[metric].maximize else 1
    # Seeds may learn different vocabularies. The loss of the whole text can then be compared, and that per token can't.
    summed = metric == "loss" and all(final.validation_tokens for _, final in rivals)

    def loss_to_minimize(candidate: Candidate) -> float:
        final = candidate[1]
        return sign * final.validation[metric] * ((final.validation_tokens or 1) if summed else 1)

    return min(rivals, key=loss_to_minimize, default=None)


def _on_the_same_pairs(candidates: Sequence[Candidate], starts: Sequence[Start]) -> Sequence[Candidate]:
    """Returns the candidates that were validated on the same pairs as the first.

    With `data.validation_sample: by_seed`, the seed with the easiest sample would otherwise win.
    """
    if not candidates or starts[0].format == 1:  # that format recorded no samples, and its best model stays
        return candidates
    dataset = candidates[0][0].cell.dataset
    samples: dict[int, str] = {}
    for start in starts:
        samples |= start.data[dataset].validation if dataset in start.data else {}
    first = samples.get(candidates[0][0].cell.seed)
    return [(search, final) for search, final in candidates if samples.get(search.cell.seed) == first]
