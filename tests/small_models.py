"""Models so small that a test can enumerate their outputs, or train them in a moment."""

import torch
from helpers import bench_and_recipe

from raybench.models.lstm.model import LstmSeq2Seq
from raybench.models.vocabulary import Words
from raybench.spec.model import Lstm
from raybench.training.loop import Training


def tiny_lstm(*, words=6, spread=None, **section):
    """It has the four special tokens and `words` more. With `spread`, every trained weight is uniform in ±spread."""
    vocabulary = Words(map(str, range(words)), tokenized=True)
    model = LstmSeq2Seq(Lstm(**{"units": 6, "dropout": 0} | section), vocabulary, vocabulary, translates=True)
    model.reset(1)
    if spread:
        torch.manual_seed(1)
        for weight in model.trainable():
            weight.detach().uniform_(-spread, spread)
    return model


def trained(section, steps=30):
    overrides = {
        "model": section,
        "train.steps": steps,
        "optimizers.adam.fixed.lr": 0.02,
        "generate.max_new_tokens": 20,
    }
    bench, recipe = bench_and_recipe(overrides)
    Training(bench, recipe).advance(steps)
    bench.model.eval()
    return bench, recipe
