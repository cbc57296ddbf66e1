"""What the training loop needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from raybench.corpora.dataset import Dataset, Direction
from raybench.spec.model import Generate

Ids = list[int]


class Example(NamedTuple):
    source: Ids
    target: Ids  # with its end mark


class Padded(NamedTuple):
    ids: Tensor  # (sentences, tokens), padded on the right
    mask: Tensor  # True at real tokens

    @classmethod
    def of(cls, rows: Sequence[Ids], device: torch.device, width: int | None = None) -> "Padded":
        lengths = [len(row) for row in rows]
        width = width or max(lengths)
        ids = torch.tensor([row + [0] * (width - len(row)) for row in rows], device=device)
        return cls(ids, torch.arange(width, device=device) < torch.tensor(lengths, device=device)[:, None])


class Output(NamedTuple):
    ids: Ids  # without the end mark
    capped: bool  # stopped by the length limit, not by the model


class Stepper(Protocol):
    """A model that has read a batch of sources. It holds a row for each output under way: at first, one a source."""

    start: int  # the token that the first step reads
    end: int

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """Reads each row's last token. Gives the next one's logits, and any attention, (rows, source tokens)."""

    def keep(self, rows: Tensor) -> None:
        """Goes on with these rows, in this order. A row may be named more than once."""


class Seq2Seq(nn.Module, ABC):
    # The training loss is divided by the batch's sentences if this is true, and else by its target tokens.
    loss_per_sentence: ClassVar[bool]

    vocabulary_size: int  # of the output layer
    token_count: int  # every id, on either side, is below this
    unknown: int | None  # the id of what the vocabulary can't spell
    most_tokens: tuple[int, int]  # a source or a target that has this many ids was cut
    padding: int  # the id that `with_padding` adds
    # Set for a device that compiles: no shape may then depend on a tensor's values, or on the position in an output.
    fixed_shapes = False
    takes_language_tags = False  # if so, a batch that is encoded or decoded holds one direction

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def trainable(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def hidden_matrices(self) -> list[Tensor]:
        """The matrices that are neither an embedding nor the output layer."""
        outer = {module.weight for module in self.modules() if isinstance(module, nn.Embedding)} | {self.output_weight}
        return [weight for weight in self.trainable() if weight.dim() == 2 and weight not in outer]

    @property
    @abstractmethod
    def output_weight(self) -> Tensor: ...

    @property
    @abstractmethod
    def micro_batch_overhead(self) -> int:
        """Starting one more micro-batch on a CPU costs about as much as computing this many tokens."""

    def fingerprint(self) -> str:
        """Names the pretrained weights. Empty for a model that starts from the seed."""
        return ""

    def changes_since_format_1(self, dataset: Dataset) -> list[str]:
        """Returns a sentence for each way in which the same spec trained otherwise in results of format 1."""
        return []

    def select_direction(self, direction: Direction) -> None:
        """Makes a model that takes language tags encode and decode this direction, until another is selected."""

    @property
    @abstractmethod
    def tokenization(self) -> str:
        """A digest of all that decides a text's ids. Tokenized corpora are cached under it."""

    @abstractmethod
    def encode_sources(self, texts: list[str]) -> list[Ids]: ...

    @abstractmethod
    def encode_targets(self, texts: list[str]) -> list[Ids]: ...

    def cut_for_training(self, example: Example) -> Example:
        return example

    def with_padding(self, example: Example) -> Example:
        """The target padded to the most that it may have, with tokens that count as real: `train.loss_on_padding`."""
        return Example(example.source, example.target + [self.padding] * (self.most_tokens[1] - len(example.target)))

    @abstractmethod
    def decode(self, ids: Ids) -> str: ...

    @abstractmethod
    def reset(self, seed: int) -> None:
        """Returns to the weights that a training with this seed starts from."""

    @abstractmethod
    def loss(self, source: Padded, target: Padded, smoothing: float | Tensor = 0.0) -> Tensor:
        """The cross-entropy, summed over real target tokens. Off the CPU, it never waits for a value."""

    @abstractmethod
    def limits(self, source: Padded, settings: Generate) -> Tensor:
        """The most tokens for each source's output, its end mark included."""

    @abstractmethod
    def stepper(self, source: Padded, settings: Generate) -> Stepper: ...

    @abstractmethod
    def save(self, folder: Path, settings: Generate) -> None: ...

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, spec: dict[str, object]) -> Self:
        """Opens what `save` wrote. `spec` is the spec's model section."""

    @classmethod
    @abstractmethod
    def create(cls, spec: dict[str, object], dataset: Dataset, *, weights: bool = True) -> Self:
        """A model for this dataset. Without `weights` it only has shapes, which need no download."""

    def room_for(self, longest: int, share_over_double: float) -> int | None:
        """The default `max_new_tokens`: the longest reference fits in it, with some to spare.

        `share_over_double` is the share of the references that have more than twice their source's tokens.
        """
        return int(1.25 * longest) + 4
