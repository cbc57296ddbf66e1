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
from raybench.digests import digest
from raybench.models import vocabulary
from raybench.models.contract import Example, Ids, Padded, Seq2Seq
from raybench.models.cpu.linear import Linear
from raybench.models.cpu.output import output_loss
from raybench.models.loss import IGNORED, cross_entropy
from raybench.models.lstm.attention import Attention
from raybench.models.lstm.decoders import DecoderState, decoder_for, real_tokens
from raybench.models.lstm.encoders import ENCODERS, reverse
from raybench.models.vocabulary import END, PAD, SPECIALS, START, UNKNOWN, Subwords, Vocabulary, Words, vocabulary_for
from raybench.spec.model import Generate, Lstm

_MOST_SHARE_CUT = 0.01  # of the references, by a limit of twice the source's length


class LstmSeq2Seq(Seq2Seq):
    loss_per_sentence = True  # the tutorial's SGD at rate 1 depends on it
    unknown, padding = UNKNOWN, PAD

    def __init__(self, spec: Lstm, sources: Vocabulary, targets: Vocabulary, translates: bool) -> None:
        super().__init__()
        self.spec, self.sources, self.targets, self.translates = spec, sources, targets, translates
        self.vocabulary_size, self.token_count = len(targets), max(len(sources), len(targets))
        self.most_tokens = spec.max_source_tokens, spec.max_target_tokens
        units = spec.units

        self.source_embedding = nn.Embedding(len(sources), units)
        self.target_embedding = nn.Embedding(len(targets), units)
        self.encoder = ENCODERS[spec.encoder](spec)
        self.decoder = decoder_for(spec, self.encoder.width)
        self.logits = Linear(units, len(targets), bias=False)
        # A cell has one trained bias. PyTorch's second one holds the forget gate's constant +1.
        for name, parameter in self.named_parameters():
            parameter.requires_grad = "bias_hh" not in name

    @classmethod
    def create(cls, spec: dict[str, object], dataset: Dataset, *, weights: bool = True) -> Self:
        section = Lstm.model_validate(spec)
        sources: Vocabulary
        targets: Vocabulary
        if dataset.is_stand_in:  # its text is unknown, so it is priced at the largest vocabularies
            sources = targets = Words(map(str, range(section.vocabulary_size - len(SPECIALS))), tokenized=False)
        else:
            train = dataset.splits["train"]
            sources, targets = vocabulary_for(section, train, "source"), vocabulary_for(section, train, "target")
        with nullcontext() if weights else torch.device("meta"):
            return cls(section, sources, targets, dataset.task == "translation")

    @torch.no_grad()
    def reset(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)  # on the CPU, so that every device starts alike
        for name, parameter in self.named_parameters():
            values = torch.zeros(parameter.shape)
            if "bias" not in name:
                values.uniform_(-0.1, 0.1, generator=generator)
            if "bias_hh" in name:
                values.chunk(4)[1].fill_(1)  # the gates are input, forget, cell, output
            parameter.copy_(values)
        for module in self.modules():
            if isinstance(module, Attention):
                module.reset()

    @property
    def output_weight(self) -> Tensor:
        return self.logits.weight

    @property
    def micro_batch_overhead(self) -> int:
        """Each step of the decoder's loop has a fixed cost, which a narrow model's arithmetic doesn't outweigh."""
        return 2**27 // self.spec.units**2 + 128

    @property
    def tokenization(self) -> str:
        return digest(self.sources.fingerprint, self.targets.fingerprint, self.most_tokens)

    def encode_sources(self, texts: list[str]) -> list[Ids]:
        return [self.sources.encode_source(text)[: self.spec.max_source_tokens] or [END] for text in texts]

    def encode_targets(self, texts: list[str]) -> list[Ids]:
        return [[*self.targets.encode(text)[: self.spec.max_target_tokens - 1], END] for text in texts]

    def cut_for_training(self, example: Example) -> Example:
        if not self.translates:
            return example
        most = self.spec.max_train_tokens
        return Example(example.source[:most], [*example.target[:-1][:most], END])

    def decode(self, ids: Ids) -> str:
        return self.targets.decode(ids)

    def read(self, source: Padded) -> DecoderState:
        embedded = self.source_embedding(source.ids)
        if self.spec.reverse_source:
            embedded = reverse(embedded, source.mask)
        return self.decoder.start(self.encoder(embedded, source.mask), source.mask)

    def _previous(self, target: Padded) -> Tensor:
        embedded: Tensor = self.target_embedding(functional.pad(target.ids[:, :-1], (1, 0), value=START))
        return embedded

    def loss(self, source: Padded, target: Padded, smoothing: float | Tensor = 0.0) -> Tensor:
        if self.fixed_shapes or not target.ids.is_cpu:
            logits = self.logits(self.decoder.padded(self._previous(target), self.read(source)))
            return cross_entropy(logits, target.ids.masked_fill(~target.mask, IGNORED), smoothing)
        order = target.mask.sum(1).argsort(descending=True, stable=True)
        source, target = (Padded(ids[order], mask[order]) for ids, mask in (source, target))
        labels = real_tokens(target.ids, target.mask)
        outputs = self.decoder(self._previous(target), target.mask, self.read(source))
        return output_loss(outputs, self.logits.weight, labels, float(smoothing))

    def limits(self, source: Padded, settings: Generate) -> Tensor:
        limits = 2 * source.mask.sum(1)
        return limits if settings.max_new_tokens is None else torch.full_like(limits, settings.max_new_tokens)

    def stepper(self, source: Padded, settings: Generate) -> "LstmStepper":
        return LstmStepper(self, source)

    def room_for(self, longest: int, share_over_double: float) -> int | None:
        """Returns None for the tutorial's limit, which is twice each source's length."""
        # A subword may be a letter or a whole Chinese clause, so the sides' lengths can be far apart.
        has_subwords = isinstance(self.sources, Subwords) or isinstance(self.targets, Subwords)
        would_cut = has_subwords and share_over_double > _MOST_SHARE_CUT
        return None if self.translates and not would_cut else super().room_for(longest, share_over_double)

    def save(self, folder: Path, settings: Generate) -> None:
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.state_dict().items()}
        safetensors.torch.save_file(weights, folder / "model.safetensors")
        self.sources.save(folder, "source")
        self.targets.save(folder, "target")
        (folder / "task.json").write_text(json.dumps({"translates": self.translates}), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path, spec: dict[str, object]) -> Self:
        task = json.loads((folder / "task.json").read_text(encoding="utf-8"))
        model = cls(
            Lstm.model_validate(spec), vocabulary.load(folder, "source"), vocabulary.load(folder, "target"), **task
        )
        model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
        return model


class LstmStepper:
    start, end = START, END

    def __init__(self, model: LstmSeq2Seq, source: Padded) -> None:
        self._model, self._progress = model, model.read(source)

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        output, self._progress = self._model.decoder.step(self._model.target_embedding(tokens), self._progress)
        return self._model.logits(output), self._progress.attention

    def keep(self, rows: Tensor) -> None:
        self._progress = self._progress.keep(rows)
