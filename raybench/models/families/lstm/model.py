"""The LSTM encoder-decoder."""

import json
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from raybench.corpora.dataset import Dataset
from raybench.models.config import FromScratchConfig
from raybench.models.contract import Example, Padded
from raybench.models.cpu.linear import Linear
from raybench.models.cpu.output import output_loss
from raybench.models.families.lstm.attention import Attention
from raybench.models.families.lstm.config import LstmConfig
from raybench.models.families.lstm.decoders import DecoderState, decoder_for, real_tokens
from raybench.models.families.lstm.encoders import ENCODERS, reverse
from raybench.models.from_scratch import FromScratch
from raybench.models.own import OwnConfig
from raybench.models.vocabulary import END, START, Subwords, Vocabulary
from raybench.spec.model import Generate

_MAX_SHARE_CUT = 0.01  # of the references, by a limit of twice the source's length
_PAIRS_SEARCHED = 5_000  # of a split, for a character that only text in subwords has, and has on most lines


class LstmSeq2Seq(FromScratch):
    """The tutorial's model, with the encoder, attention and decoder that its config names."""

    config: LstmConfig
    loss_per_sentence = True  # the tutorial's SGD at learning rate 1 depends on it
    advice_on_training_cut = "To keep more, raise model.max_train_tokens."

    def __init__(self, config: LstmConfig, sources: Vocabulary, targets: Vocabulary) -> None:
        super().__init__(config, sources, targets)
        self.translates = True  # false for summarization, to which the tutorial's length limits don't apply
        units = config.units

        self.source_embedding = nn.Embedding(len(sources), units)
        self.target_embedding = nn.Embedding(len(targets), units)
        self.encoder = ENCODERS[config.encoder](config)
        self.decoder = decoder_for(config, self.encoder.width)
        self.logits = Linear(units, len(targets), bias=False)
        # A cell has one trained bias. PyTorch's second one holds the forget gate's constant +1.
        for name, parameter in self.named_parameters():
            parameter.requires_grad = "bias_hh" not in name

    @classmethod
    def create(cls, config: FromScratchConfig, dataset: Dataset, *, weights: bool = True) -> Self:
        model = super().create(config, dataset, weights=weights)
        model.translates = dataset.task == "translation"
        return model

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
        return 2**27 // self.config.units**2 + 128

    def cut_for_training(self, example: Example) -> Example:
        if not self.translates:
            return example
        most = self.config.max_train_tokens
        return Example(example.source[:most], [*example.target[:-1][:most], END])

    def read(self, source: Padded) -> DecoderState:
        """Encodes the sources, and returns the state that the decoder starts from."""
        embedded = self.source_embedding(source.ids)
        if self.config.reverse_source:
            embedded = reverse(embedded, source.mask)
        return self.decoder.start(self.encoder(embedded, source.mask), source.mask)

    def forward(self, source: Padded, previous: Tensor) -> Tensor:
        outputs = self.decoder.padded(self.target_embedding(previous), self.read(source))
        logits: Tensor = self.logits(outputs)
        return logits

    def loss(self, source: Padded, target: Padded, smoothing: float | Tensor = 0.0) -> Tensor:
        if self.fixed_shapes or not target.ids.is_cpu:
            return super().loss(source, target, smoothing)
        # On a CPU only the real tokens are computed, for which the decoder needs the longest targets first.
        order = target.mask.sum(1).argsort(descending=True, stable=True)
        source = Padded(source.ids[order], source.mask[order])
        target = Padded(target.ids[order], target.mask[order])
        labels = real_tokens(target.ids, target.mask)
        outputs = self.decoder(self.target_embedding(self.shift_right(target)), target.mask, self.read(source))
        return output_loss(outputs, self.logits.weight, labels, float(smoothing))

    def why_not_replayed(self) -> str | None:
        is_plain = type(self) is LstmSeq2Seq and not isinstance(self.config, OwnConfig)
        return None if is_plain else super().why_not_replayed()

    def limits(self, source: Padded, settings: Generate) -> Tensor:
        limits = 2 * source.mask.sum(1)
        return limits if settings.max_new_tokens is None else torch.full_like(limits, settings.max_new_tokens)

    def stepper(self, source: Padded, settings: Generate) -> "LstmStepper":
        return LstmStepper(self, source)

    def changes_since_format_1(self, dataset: Dataset) -> list[str]:
        sides = [index for index, side in enumerate((self.sources, self.targets)) if isinstance(side, Subwords)]
        pairs = (pair for split in dataset.splits.values() for pair in split.sample(_PAIRS_SEARCHED))
        if sides and any("▁" in str(pair[side]) for pair in pairs for side in sides):
            return ["A subword vocabulary no longer reads the text's own ▁ as a space."]
        return []

    def room_for(self, longest: int, share_over_double: float) -> int | None:
        """Returns None for the tutorial's limit, which is twice each source's length."""
        # A subword may be a letter or a whole Chinese clause, so the sides' lengths can be far apart.
        has_subwords = isinstance(self.sources, Subwords) or isinstance(self.targets, Subwords)
        would_cut = has_subwords and share_over_double > _MAX_SHARE_CUT
        return None if self.translates and not would_cut else super().room_for(longest, share_over_double)

    def save(self, folder: Path, settings: Generate) -> None:
        super().save(folder, settings)
        (folder / "task.json").write_text(json.dumps({"translates": self.translates}), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path, config: FromScratchConfig) -> Self:
        model = super().load(folder, config)
        model.translates = json.loads((folder / "task.json").read_text(encoding="utf-8"))["translates"]
        return model


class LstmStepper:
    """Carries the decoder's state from one token to the next."""

    start = START
    end = END

    def __init__(self, model: LstmSeq2Seq, source: Padded) -> None:
        self._model = model
        self._state = model.read(source)

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        output, self._state = self._model.decoder.step(self._model.target_embedding(tokens), self._state)
        return self._model.logits(output), self._state.attention

    def keep(self, rows: Tensor) -> None:
        self._state = self._state.keep(rows)
