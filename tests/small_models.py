"""Models so small that a test can enumerate their outputs, or train them in a moment."""

import torch
from helpers import model_and_recipe

from raybench.models.families.lstm import LstmConfig
from raybench.models.families.lstm.model import LstmSeq2Seq
from raybench.models.vocabulary import Words
from raybench.training.trainer import Trainer


def tiny_lstm(*, words=6, spread=None, **section):
    """It has the four special tokens and `words` more. With `spread`, every trained weight is uniform in ±spread."""
    vocabulary = Words(map(str, range(words)), tokenized=True)
    model = LstmSeq2Seq(LstmConfig(**{"units": 6, "dropout": 0} | section), vocabulary, vocabulary)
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
    model_and_data, recipe = model_and_recipe(overrides)
    Trainer(model_and_data, recipe).train(steps)
    model_and_data.model.eval()
    return model_and_data, recipe
