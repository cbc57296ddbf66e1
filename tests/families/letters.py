"""A family that has its own tokenizer and a nested section, and takes every default of `Seq2Seq`."""

from typing import Literal

import safetensors.torch
from torch import nn

from raybench.models.config import ModelConfig
from raybench.models.contract import Seq2Seq
from raybench.spec.base import Section

END = 0


class Bottleneck(Section):
    rank: int = 8


class LettersConfig(ModelConfig):
    family: Literal["letters"] = "letters"
    bottleneck: Bottleneck | None = None

    def model_class(self):
        return LettersModel


class LettersModel(Seq2Seq):
    """Predicts each byte from the byte before it and the source's first byte."""

    def __init__(self, config):
        super().__init__(config, vocabulary_size=256, start=END, end=END)
        rank = config.bottleneck.rank if config.bottleneck else 16
        self.embedding = nn.Embedding(256, 16)
        self.output = nn.Sequential(nn.Linear(16, rank), nn.Linear(rank, 256))

    @classmethod
    def create(cls, config, dataset, *, weights=True):
        return cls(config)

    def encode_sources(self, texts):
        return [list(text.encode())[: self.most_tokens[0]] or [END] for text in texts]

    def encode_targets(self, texts):
        return [[*text.encode()[: self.most_tokens[1] - 1], END] for text in texts]

    def forward(self, source, previous):
        return self.output(self.embedding(previous) + self.embedding(source.ids[:, :1]))

    def decode(self, ids):
        return bytes(ids).decode(errors="replace")

    def save(self, folder, settings):
        safetensors.torch.save_model(self, folder / "model.safetensors")

    @classmethod
    def load(cls, folder, config):
        model = cls(config)
        safetensors.torch.load_model(model, folder / "model.safetensors")
        return model
