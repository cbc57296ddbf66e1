"""A small Transformer, trained from scratch."""

import torch
from torch import Tensor, nn

from raybench.models.config import FromScratchConfig
from raybench.models.contract import Padded
from raybench.models.from_scratch import FromScratch
from raybench.models.vocabulary import Vocabulary


class TransformerConfig(FromScratchConfig):
    width: int = 128  # becomes model.width, which a search may vary
    layers: int = 2
    dropout: float = 0.1

    def model_class(self) -> type["Transformer"]:
        return Transformer


class Transformer(FromScratch):
    def __init__(self, config: TransformerConfig, sources: Vocabulary, targets: Vocabulary) -> None:
        super().__init__(config, sources, targets)
        width = config.width
        self.source_embedding = nn.Embedding(len(sources), width)
        self.target_embedding = nn.Embedding(len(targets), width)
        self.positions = nn.Embedding(max(self.most_tokens), width)
        options = {"nhead": 4, "dim_feedforward": 4 * width, "dropout": config.dropout, "batch_first": True}
        self.encoder = nn.ModuleList(nn.TransformerEncoderLayer(width, **options) for _ in range(config.layers))
        self.decoder = nn.ModuleList(nn.TransformerDecoderLayer(width, **options) for _ in range(config.layers))
        self.output = nn.Linear(width, len(targets))

    def embed(self, embedding: nn.Embedding, ids: Tensor) -> Tensor:
        places = torch.arange(ids.shape[1], device=ids.device).clamp(max=self.positions.num_embeddings - 1)
        return embedding(ids) + self.positions(places)

    def forward(self, source: Padded, previous: Tensor) -> Tensor:
        memory = self.embed(self.source_embedding, source.ids)
        for layer in self.encoder:
            memory = layer(memory, src_key_padding_mask=~source.mask)
        hidden = self.embed(self.target_embedding, previous)
        future = nn.Transformer.generate_square_subsequent_mask(previous.shape[1], previous.device)
        for layer in self.decoder:
            hidden = layer(hidden, memory, tgt_mask=future, memory_key_padding_mask=~source.mask)
        return self.output(hidden)
