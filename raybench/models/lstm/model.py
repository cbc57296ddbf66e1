"""The LSTM encoder-decoder, with its vocabularies."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Self

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from raybench.corpora.dataset import Dataset
from raybench.models.contract import Example, Ids, Output, Padded, Seq2Seq
from raybench.models.lstm.attention import ATTENTIONS, Memory
from raybench.models.lstm.decoders import DECODERS, Progress
from raybench.models.lstm.encoders import ENCODERS
from raybench.models.vocabulary import END, START, UNKNOWN, Vocabulary
from raybench.spec.model import Generate, Lstm
from raybench.spec.recipe import digest


class LstmSeq2Seq(Seq2Seq):
    loss_per_sentence = True  # the tutorial's SGD at rate 1 depends on it
    unknown = UNKNOWN

    def __init__(self, spec: Lstm, sources: Vocabulary, targets: Vocabulary, translates: bool) -> None:
        super().__init__()
        self.spec, self.sources, self.targets, self.translates = spec, sources, targets, translates
        self.vocabulary_size, self.token_count = len(targets), max(len(sources), len(targets))
        self.most_tokens = spec.max_source_tokens, spec.max_target_tokens
        units = spec.units
        # Each step of the decoder's loop has a fixed cost, which a narrow model's arithmetic doesn't outweigh.
        self.micro_batch_overhead = 2**25 // units**2 + 128

        self.source_embedding = nn.Embedding(len(sources), units)
        self.target_embedding = nn.Embedding(len(targets), units)
        self.encoder = ENCODERS[spec.encoder](units, spec.layers, spec.dropout)
        attention = ATTENTIONS[spec.attention](units, self.encoder.width)
        self.decoder = DECODERS[spec.architecture](units, spec.layers, spec.dropout, attention, self.encoder.width)
        self.logits = nn.Linear(units, len(targets), bias=False)
        # A cell has one trained bias. PyTorch's second one holds the forget gate's constant +1.
        for name, parameter in self.named_parameters():
            parameter.requires_grad = "bias_hh" not in name

    @classmethod
    def create(cls, spec: dict[str, object], dataset: Dataset, *, weights: bool = True) -> Self:
        section = Lstm.model_validate(spec)
        train = dataset.splits["train"]
        sources, targets = (Vocabulary.of(train, side, section.vocabulary_size) for side in ("source", "target"))
        with nullcontext() if weights else torch.device("meta"):
            return cls(section, sources, targets, dataset.task == "translation")

    @torch.no_grad()
    def reset(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)  # on the CPU, so that every device starts alike
        for name, parameter in self.named_parameters():
            if "bias" in name:
                parameter.zero_()
            else:
                parameter.copy_(torch.empty(parameter.shape).uniform_(-0.1, 0.1, generator=generator))
            if "bias_hh" in name:
                parameter.chunk(4)[1].fill_(1)  # the gates are input, forget, cell, output
        self.decoder.attention.reset()

    @property
    def output_weight(self) -> Tensor:
        return self.logits.weight

    @property
    def tokenization(self) -> str:
        return digest(self.sources.tokens, self.targets.tokens, self.most_tokens)

    def encode_sources(self, texts: list[str]) -> list[Ids]:
        return [self.sources.encode(text)[: self.spec.max_source_tokens] or [END] for text in texts]

    def encode_targets(self, texts: list[str]) -> list[Ids]:
        return [[*self.targets.encode(text)[: self.spec.max_target_tokens - 1], END] for text in texts]

    def cut_for_training(self, example: Example) -> Example:
        if not self.translates:
            return example
        most = self.spec.max_train_tokens
        return Example(example.source[:most], [*example.target[:-1][:most], END])

    def decode(self, ids: Ids) -> str:
        return self.targets.decode(ids)

    def _read(self, source: Padded) -> tuple[Memory, Progress]:
        encoding = self.encoder(self.source_embedding(source.ids), source.mask)
        return self.decoder.attention.remember(encoding.memory, source.mask), self.decoder.start(encoding.states)

    def loss(self, source: Padded, target: Padded, smoothing: float = 0.0) -> Tensor:
        memory, progress = self._read(source)
        outputs = []
        for embedded in self.target_embedding(functional.pad(target.ids[:, :-1], (1, 0), value=START)).unbind(1):
            progress = self.decoder(embedded, progress, memory)
            outputs.append(progress.output)
        logits = self.logits(torch.stack(outputs, dim=1)[target.mask])
        return functional.cross_entropy(logits, target.ids[target.mask], reduction="sum", label_smoothing=smoothing)

    def generate(self, source: Padded, settings: Generate) -> list[Output]:
        limits = 2 * source.mask.sum(1)
        if settings.max_new_tokens is not None:
            limits = torch.full_like(limits, settings.max_new_tokens)
        memory, progress = self._read(source)
        token = torch.full_like(limits, START)
        finished = torch.zeros_like(limits, dtype=torch.bool)
        tokens: list[Tensor] = []
        while not finished.all():
            progress = self.decoder(self.target_embedding(token), progress, memory)
            token = self.logits(progress.output).argmax(1)
            tokens.append(token)
            finished |= (token == END) | (limits <= len(tokens))
        rows = [row[:limit] for row, limit in zip(torch.stack(tokens, 1).tolist(), limits.tolist(), strict=True)]
        return [Output(row[: row.index(END)], False) if END in row else Output(row, True) for row in rows]

    def room_for(self, longest: int) -> int | None:
        return None if self.translates else super().room_for(longest)  # None: twice each source's length

    def save(self, folder: Path, settings: Generate) -> None:
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.state_dict().items()}
        safetensors.torch.save_file(weights, folder / "model.safetensors")
        text = {"translates": self.translates, "source": self.sources.tokens, "target": self.targets.tokens}
        (folder / "vocabulary.json").write_text(json.dumps(text, ensure_ascii=False), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path, spec: dict[str, object]) -> Self:
        text = json.loads((folder / "vocabulary.json").read_text(encoding="utf-8"))
        model = cls(
            Lstm.model_validate(spec),
            Vocabulary(text["source"]),
            Vocabulary(text["target"]),
            text["translates"],
        )
        model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
        return model
