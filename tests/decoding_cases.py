"""The models and settings on which decoding in fixed shapes is tested, on a CPU, a GPU and XLA."""

import torch
from own_transformer import Transformer, TransformerConfig

from raybench.models.vocabulary import Words

SOURCES = [[4, 5, 6, 7, 8, 9, 4], [9, 4, 4, 7, 5], [6, 5, 8, 8], [7, 9, 5], [8, 4], [5, 5], [6], [9]]
CONSTRAINTS = {"no_repeat_ngram_size": 3, "repetition_penalty": 1.4, "min_new_tokens": 5}
METHODS = [
    {},
    {"method": "sample", "temperature": 1.5, "seed": 3},
    {"method": "beam", "beam_width": 3, "length_penalty": 1.5, "coverage_penalty": 0.2},
]
SETTINGS = [*METHODS, *(method | CONSTRAINTS for method in METHODS)]


def users_model():
    """It has no stepper of its own."""
    torch.manual_seed(2)
    vocabulary = Words(map(str, range(6)), tokenized=True)
    return Transformer(TransformerConfig(family="own", width=8, layers=1), vocabulary, vocabulary).eval()
