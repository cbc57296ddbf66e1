"""Chooses among the finals of several seeds, by scores that can be compared."""

from collections.abc import Sequence

from raybench.results.rows import Final, SearchRecord, Start

Candidate = tuple[SearchRecord, Final]


def best_of(candidates: Sequence[Candidate], starts: Sequence[Start], metric: str) -> Candidate | None:
    """Returns the candidate with the best validation score. They are of one dataset, and a tie goes to the earlier."""
    rivals = _on_the_same_pairs(candidates, starts)
    sign = -1 if starts[-1].measures[metric].maximize else 1
    scores = [sign * score for score in comparable_scores([final for _, final in rivals], metric)]
    return rivals[scores.index(min(scores))] if rivals else None


def comparable_scores(finals: Sequence[Final], metric: str) -> list[float]:
    """Returns the finals' validation scores, with the loss summed over the whole text if their tokens differ.

    Seeds may learn different vocabularies, and their losses per token then can't be compared.
    """
    tokens = {final.validation_tokens for final in finals}
    is_summed = metric == "loss" and len(tokens) > 1 and all(tokens)
    return [final.validation[metric] * ((final.validation_tokens or 1) if is_summed else 1) for final in finals]


def is_best_only_in_sum(best: Final, candidates: Sequence[Candidate], starts: Sequence[Start], metric: str) -> bool:
    """Returns whether another candidate has a lower loss per token than the one that `best_of` chose."""
    rivals = _on_the_same_pairs(candidates, starts)
    return metric == "loss" and any(final.validation[metric] < best.validation[metric] for _, final in rivals)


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
