"""A GRU decoder that sees the source only as the mean of its embeddings."""

from typing import Literal

import torch
from torch import Tensor, nn

from raybench.models.config import FromScratchConfig
from raybench.models.contract import Padded
from raybench.models.from_scratch import FromScratch
from raybench.models.vocabulary import Vocabulary


class ToyConfig(FromScratchConfig):
    family: Literal["toy"] = "toy"  # the file's name
    width: int = 32  # becomes model.width, which a search may vary

    def model_class(self) -> type["ToyModel"]:
        return ToyModel


class ToyModel(FromScratch):
    def __init__(self, config: ToyConfig, sources: Vocabulary, targets: Vocabulary) -> None:
        super().__init__(config, sources, targets)
        self.source_embedding = nn.Embedding(len(sources), config.width)
        self.target_embedding = nn.Embedding(len(targets), config.width)
        self.decoder = nn.GRU(2 * config.width, config.width, batch_first=True)
        self.output = nn.Linear(config.width, len(targets))

    def forward(self, source: Padded, previous: Tensor) -> Tensor:
        mask = source.mask[:, :, None]
        mean = (self.source_embedding(source.ids) * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        embedded = self.target_embedding(previous)
        hidden, _ = self.decoder(torch.cat([embedded, mean.expand_as(embedded)], dim=2))
        logits: Tensor = self.output(hidden)
        return logits
