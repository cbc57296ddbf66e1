"""Splits a final's scores over the text pairs, so that the report can tell a gap from the luck of those pairs."""

from collections.abc import Mapping
from statistics import fmean

from raybench.corpora.dataset import Split
from raybench.metrics.registry import LOSS
from raybench.metrics.texts import Score
from raybench.results.rows import PairScores
from raybench.training.model_and_data import ModelAndData

# Pair i is in block i % MOST_BLOCKS. The mean of a block varies as that of any sample of pairs does, so a bootstrap
# over blocks stands for one over pairs, and the journal stays small.
MOST_BLOCKS = 50


def pair_scores(loaded: ModelAndData, split: Split, scores: Mapping[str, Score]) -> PairScores:
    """Returns each block's share in each score. It leaves out a metric that has no score for single pairs."""
    pairs = loaded.dataset.splits[split]
    count = min(len(pairs), MOST_BLOCKS)
    blocks = {}
    for name, score in scores.items():
        by_pair = score.pseudo_values or score.examples
        if name == LOSS:
            blocks[name] = _loss_by_block(loaded, split, count, score.value)
        elif by_pair:
            values = by_pair()
            blocks[name] = [fmean(values[block::count]) for block in range(count)]
    rounded = {name: [float(f"{value:.6g}") for value in values] for name, values in blocks.items()}
    return PairScores(fingerprint=pairs.fingerprint, pairs=len(pairs), blocks=rounded)


def _loss_by_block(loaded: ModelAndData, split: Split, count: int, loss: float) -> list[float]:
    """The loss is a mean over tokens, so a block weighs as much as it has tokens."""
    sums = loaded.summed_losses(split, [slice(block, None, count) for block in range(count)])
    mean_tokens = fmean(tokens for _, tokens in sums)
    return [loss + (total - loss * tokens) / mean_tokens for total, tokens in sums]
