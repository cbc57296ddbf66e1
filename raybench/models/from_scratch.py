"""The base class of models that are trained from scratch, with vocabularies from the corpus."""

from contextlib import nullcontext
from pathlib import Path
from typing import Self

import safetensors.torch
import torch

from raybench.corpora.dataset import Dataset
from raybench.digests import digest
from raybench.models import vocabulary
from raybench.models.config import FromScratchConfig
from raybench.models.contract import Ids, Seq2Seq
from raybench.models.vocabulary import END, PAD, SPECIALS, START, UNKNOWN, Vocabulary, Words, vocabulary_for
from raybench.spec.model import Generate


class FromScratch(Seq2Seq):
    """Builds, tokenizes, saves and loads. A subclass creates its layers in `__init__`, and implements `forward`."""

    unknown = UNKNOWN
    padding = PAD

    def __init__(self, config: FromScratchConfig, sources: Vocabulary, targets: Vocabulary) -> None:
        super().__init__(config, len(targets), START, END)
        self.sources = sources
        self.targets = targets
        self.token_count = max(len(sources), len(targets))
        if config.vocabulary == "words":
            self.advice_on_unknown_tokens = "Set model.vocabulary to subwords, or raise model.vocabulary_size."

    @classmethod
    def create(cls, config: FromScratchConfig, dataset: Dataset, *, weights: bool = True) -> Self:
        sources: Vocabulary
        targets: Vocabulary
        if dataset.is_stand_in:  # its text is unknown, so it is priced at the largest vocabularies
            sources = targets = Words(map(str, range(config.vocabulary_size - len(SPECIALS))), tokenized=False)
        else:
            sources = vocabulary_for(config, dataset.splits["train"], "source")
            targets = vocabulary_for(config, dataset.splits["train"], "target")
        with nullcontext() if weights else torch.device("meta"):
            return cls(config, sources, targets)

    @property
    def tokenization(self) -> str:
        return digest(self.sources.fingerprint, self.targets.fingerprint, self.most_tokens)

    def encode_sources(self, texts: list[str]) -> list[Ids]:
        return [self.sources.encode_source(text)[: self.most_tokens[0]] or [END] for text in texts]

    def encode_targets(self, texts: list[str]) -> list[Ids]:
        return [[*self.targets.encode(text)[: self.most_tokens[1] - 1], END] for text in texts]

    def decode(self, ids: Ids) -> str:
        return self.targets.decode(ids)

    def save(self, folder: Path, settings: Generate) -> None:
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.state_dict().items()}
        safetensors.torch.save_file(weights, folder / "model.safetensors")
        self.sources.save(folder, "source")
        self.targets.save(folder, "target")

    @classmethod
    def load(cls, folder: Path, config: FromScratchConfig) -> Self:
        model = cls(config, vocabulary.load(folder, "source"), vocabulary.load(folder, "target"))
        model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
        return model
