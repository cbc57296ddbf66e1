"""What raybench needs of a model. docs/extending.md shows a model of your own."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from raybench.corpora.dataset import Dataset, Direction
from raybench.digests import digest
from raybench.models.config import ModelConfig
from raybench.models.own import OwnConfig
from raybench.spec.model import Generate

Ids = list[int]

IGNORED = -100  # the label that torch and transformers leave out of a loss


class Example(NamedTuple):
    """A tokenized pair."""

    source: Ids
    target: Ids  # with its end token


class Padded(NamedTuple):
    """One side of a batch."""

    ids: Tensor  # (sentences, tokens), padded on the right with 0
    mask: Tensor  # (sentences, tokens), True at real tokens

    @classmethod
    def of(cls, rows: Sequence[Ids], device: torch.device, width: int | None = None) -> "Padded":
        """Pads the rows to `width` tokens, or else to the longest row."""
        lengths = [len(row) for row in rows]
        width = width or max(lengths)
        ids = torch.tensor([row + [0] * (width - len(row)) for row in rows], device=device)
        return cls(ids, torch.arange(width, device=device) < torch.tensor(lengths, device=device)[:, None])


class Packed(NamedTuple):
    """One side of a batch whose rows each hold several examples, end to end. Every tensor is (rows, tokens)."""

    ids: Tensor  # padded on the right with 0
    segments: Tensor  # 1 at a row's first example, 2 at its second and so on, and 0 at padding
    positions: Tensor  # within the token's example, from 0

    @property
    def mask(self) -> Tensor:
        """True at real tokens."""
        return self.segments > 0

    def attention_to(self, keys: "Packed") -> Tensor:
        """Returns which keys are in each token's own example, as (rows, 1, tokens, keys).

        Padding attends to everything, since attention to nothing is NaN.
        """
        segments = self.segments[:, None, :, None]
        return (segments == keys.segments[:, None, None, :]) | (segments == 0)

    def causal_attention(self, window: int | None = None) -> Tensor:
        """Returns the mask of self-attention that sees no later token, and at most `window` tokens."""
        distances = self.positions[:, None, :, None] - self.positions[:, None, None, :]
        allowed = self.attention_to(self) & (distances >= 0)
        return allowed & (distances < window) if window else allowed


class PaddedBatch(NamedTuple):
    """A micro-batch with one example in each row."""

    source: Padded
    target: Padded

    def loss(self, model: "Seq2Seq", smoothing: float | Tensor = 0.0) -> Tensor:
        return model.loss(self.source, self.target, smoothing)


class PackedBatch(NamedTuple):
    """A micro-batch with several examples in each row. An example has the same row and segment on both sides."""

    source: Packed
    target: Packed
    previous: Tensor  # what `shift_right` makes of each target, in the target's places

    def loss(self, model: "Seq2Seq", smoothing: float | Tensor = 0.0) -> Tensor:
        labels = self.target.ids.masked_fill(~self.target.mask, IGNORED)
        return cross_entropy(model.forward_packed(self), labels, smoothing)


MicroBatch = PaddedBatch | PackedBatch


class Output(NamedTuple):
    """The tokens that were generated for one source."""

    ids: Ids  # without the end token
    capped: bool  # whether the length limit stopped it, and not the model


class Stepper(Protocol):
    """Decodes a batch one token at a time. It has a row for each unfinished hypothesis, at first one per source.

    On a GPU or a TPU, a row that has ended may still be stepped, up to the largest of the batch's limits.
    """

    start: int  # the token that the first step reads
    end: int  # the token that ends an output

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """Reads each row's last token. Returns logits (rows, vocabulary), and any attention (rows, source tokens)."""

    def keep(self, rows: Tensor) -> None:
        """Keeps only these rows, in this order. A row may be listed more than once."""


class Seq2Seq(nn.Module, ABC):
    """A network together with its tokenizer. A family implements the seven abstract methods, and the rest is optional.

    `FromScratch` implements all but `forward` for a model that learns its vocabularies from the corpus.
    """

    # The training loss is divided by the batch's sentences if this is true, and otherwise by its target tokens.
    loss_per_sentence: ClassVar[bool] = False

    unknown: int | None = None  # the id that stands for what the vocabulary can't spell
    padding = 0  # the id that `with_padding` adds
    takes_language_tags = False  # if so, a batch that is encoded or decoded holds one direction
    # These end the warnings about a corpus. Without the first, the characters that the vocabulary lacks are listed.
    advice_on_unknown_tokens = ""
    advice_on_training_cut = ""

    # Set by an accelerator that compiles. No shape should then depend on a tensor's values or on the decoding step.
    fixed_shapes = False
    # Set by the registry: the dataset that the model was created for, or the folder that it was loaded from.
    origin: Dataset | Path

    def __init__(self, config: ModelConfig, vocabulary_size: int, start: int, end: int) -> None:
        """`start` is the id that the decoder reads first, and `end` is the id that ends every target."""
        super().__init__()
        self.config = config
        self.vocabulary_size = vocabulary_size  # the width of the logits
        self.token_count = vocabulary_size  # every id, of sources too, must be below this
        self.start = start
        self.end = end
        self.most_tokens = config.max_source_tokens, config.max_target_tokens  # a side with this many ids was cut

    # What every family implements.

    @classmethod
    @abstractmethod
    def create(cls, config: Any, dataset: Dataset, *, weights: bool = True) -> Self:
        """Builds the model for a dataset. Without `weights`, only its shapes and its tokenizer will be used."""

    @abstractmethod
    def encode_sources(self, texts: list[str]) -> list[Ids]:
        """Tokenizes sources into at least one id each, and at most `most_tokens[0]`."""

    @abstractmethod
    def encode_targets(self, texts: list[str]) -> list[Ids]:
        """Tokenizes targets into at most `most_tokens[1]` ids each, of which the last is the end token."""

    @abstractmethod
    def forward(self, source: Padded, previous: Tensor) -> Tensor:
        """Returns the logits of each next token, (sentences, target tokens, vocabulary), with teacher forcing.

        `previous` is (sentences, target tokens): the start token, and then the target less its last token. A
        position's logits must depend neither on later positions nor on the source's padding.
        """

    @abstractmethod
    def decode(self, ids: Ids) -> str:
        """Turns generated ids, without the end token, into text."""

    @abstractmethod
    def save(self, folder: Path, settings: Generate) -> None:
        """Writes the weights and the tokenizer into an existing folder. The registry writes the config."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, config: Any) -> Self:
        """Opens what `save` wrote."""

    # Training.

    def finish(self) -> None:
        """Is called by the registry after `create`, but not after `load`. An adapter is added here."""

    def switch_to(self, config: ModelConfig) -> bool:
        """Becomes the model of another config, if that is quicker than creating it. Returns whether it did."""
        return False

    def save_adapter(self, folder: Path, config: ModelConfig) -> None:
        """Writes any adapter by itself, beside what `save` wrote. `config` names its base as the user did."""

    def reset(self, seed: int) -> None:
        """Sets the weights that a training with this seed starts from. The default runs `create` under that seed."""
        assert isinstance(self.origin, Dataset), "a saved model is never trained again"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            fresh = self.create(self.config, self.origin)
        self.load_state_dict(fresh.state_dict())

    def shift_right(self, target: Padded) -> Tensor:
        """Returns the `previous` argument of `forward` for these targets."""
        return functional.pad(target.ids[:, :-1], (1, 0), value=self.start)

    def loss(self, source: Padded, target: Padded, smoothing: float | Tensor = 0.0) -> Tensor:
        """Returns the cross-entropy, summed over real target tokens. It must not make the host wait for a device."""
        logits = self(source, self.shift_right(target))
        return cross_entropy(logits, target.ids.masked_fill(~target.mask, IGNORED), smoothing)

    def why_not_packed(self, longest: int) -> str | None:
        """Returns why examples of up to `longest` tokens can't share a row, or None if `forward_packed` takes them."""
        return "this model takes one example in each row"

    def forward_packed(self, batch: PackedBatch) -> Tensor:
        """Returns the logits that `forward` gives each example, as (rows, target tokens, vocabulary).

        A device with fixed shapes trains through this, once it has given the loss and gradients of `loss` on a batch.
        """
        raise NotImplementedError

    def why_not_replayed(self) -> str | None:
        """Returns why a GPU mustn't replay the loss and its backward pass as a graph, or None if it may.

        A graph runs no Python. So the same shapes must always run the same operations, whatever the values or the step,
        and all randomness must be torch's, on the device.
        """
        return "the model is the user's own class, whose Python may do something else at each step"

    def overrides_loss_of(self, family: type["Seq2Seq"]) -> bool:
        """Tells whether this subclass of `family` has a `forward` or a `loss` of its own, which packing would skip."""
        return type(self).forward is not family.forward or type(self).loss is not family.loss

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def trainable(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def restored_weights(self) -> list[Tensor]:
        """Returns the weights of which `reset` keeps a copy, which counts in the memory that a training needs."""
        return []

    def adapted_weights(self) -> list[Tensor]:
        """Returns the frozen weights into which an adapter is merged, in a copy, when the model is saved."""
        return []

    def set_gradient_checkpointing(self, enabled: bool) -> bool:
        """Has the backward pass compute activations again, to save memory. Returns whether it now does.

        The loss and the gradients must stay the same.
        """
        return False

    @property
    def output_weight(self) -> Tensor:
        """The output layer's matrix. The default is the last one that has a row for each token of the vocabulary."""
        matrices = [weight for weight in self.parameters() if weight.dim() == 2]
        return [weight for weight in matrices if len(weight) == self.vocabulary_size][-1]

    def hidden_matrices(self) -> list[Tensor]:
        """Returns the trainable matrices that are neither an embedding nor the output layer, which Muon updates."""
        embeddings = {module.weight for module in self.modules() if isinstance(module, nn.Embedding)}
        excluded = embeddings | {self.output_weight}
        return [weight for weight in self.trainable() if weight.dim() == 2 and weight not in excluded]

    @property
    def micro_batch_overhead(self) -> int:
        """The cost of starting one more micro-batch on a CPU, as a number of tokens that take as long to compute."""
        return 64

    @property
    def enough_micro_batch_tokens(self) -> int | None:
        """The size beyond which a micro-batch on a CPU only takes more memory, if there is one."""
        return None

    @property
    def trains_in_bf16(self) -> bool:
        """Whether a GPU may autocast training. Not for recurrent layers, which cuDNN would then run in fp16."""
        return not any(isinstance(module, nn.RNNBase | nn.RNNCellBase) for module in self.modules())

    def fingerprint(self) -> str:
        """Returns a digest of the pretrained weights. It is empty for a model that is trained from scratch."""
        return ""

    def changes_since_format_1(self, dataset: Dataset) -> list[str]:
        """Returns a sentence for each way in which the same spec trained differently in results of format 1."""
        return []

    # Tokenizing.

    @property
    def tokenization(self) -> str:
        """A digest of all that decides a text's ids. Tokenized corpora are cached under it.

        The default covers the family's source file, its whole config, and its dataset or saved files.
        """
        if isinstance(self.origin, Dataset):
            origin = self.origin.fingerprint
        else:
            origin = digest([(str(path), path.stat().st_mtime_ns) for path in sorted(self.origin.rglob("*"))])
        # The config of a user's own class has the code's fingerprint, and a worker lacks the file.
        code = "" if isinstance(self.config, OwnConfig) else Path(inspect.getfile(type(self))).read_bytes().hex()
        return digest(code, self.config.model_dump(mode="json"), origin)

    def select_direction(self, direction: Direction) -> None:
        """Makes a model that takes language tags encode and decode this direction, until another is selected."""

    def cut_for_training(self, example: Example) -> Example:
        """Returns the part of a training pair that is trained on. The default is all of it."""
        return example

    def with_padding(self, example: Example) -> Example:
        """Pads the target to its limit with tokens that count in the loss, for `train.loss_on_padding`."""
        missing = self.most_tokens[1] - len(example.target)
        return Example(example.source, example.target + [self.padding] * missing)

    # Generating.

    def stepper(self, source: Padded, settings: Generate) -> Stepper:
        """Starts decoding these sources. The default has no cache, and calls `forward` anew for every token."""
        # A GPU compiles nothing, so there padding would only cost time.
        pads = self.fixed_shapes and not source.ids.is_cuda
        return _UncachedStepper(self, source, (settings.max_new_tokens or self.most_tokens[1]) if pads else 0)

    def limits(self, source: Padded, settings: Generate) -> Tensor:
        """Returns the most tokens that each source's output may have, with its end token, as (sentences,)."""
        return source.ids.new_full((len(source.ids),), settings.max_new_tokens or self.most_tokens[1])

    def preceding_tokens(self, source: Padded) -> list[Ids]:
        """Returns, for each source, all that the decoder reads before the output's first token, without padding.

        As in transformers, these count in `generate.repetition_penalty` and `generate.no_repeat_ngram_size`.
        """
        return [[self.start]] * len(source.ids)

    def room_for(self, longest: int, share_over_double: float) -> int | None:
        """Returns the default of `generate.max_new_tokens`, or None to leave it to `limits`.

        `longest` is the longest reference's number of tokens. `share_over_double` is the share of the references that
        have more than twice their source's tokens.
        """
        return int(1.25 * longest) + 4


def room_for_tokens(count: int) -> int:
    """Rounds up to 32, 64, 128 and so on, so that a device that compiles meets few lengths."""
    return max(32, 1 << (count - 1).bit_length())


class _UncachedStepper:
    def __init__(self, model: Seq2Seq, source: Padded, most_padded: int) -> None:
        """The output so far is padded to one of a few lengths, but not beyond `most_padded` tokens."""
        self.start = model.start
        self.end = model.end
        self._model = model
        self._source = source
        self._most_padded = most_padded
        self._previous = source.ids.new_empty(len(source.ids), 0)
        self._length = 0
        self._position = source.ids.new_zeros(1)  # the same as a tensor, which isn't compiled into a program

    def step(self, tokens: Tensor) -> tuple[Tensor, None]:
        self._length += 1
        width = max(self._length, min(room_for_tokens(self._length), self._most_padded))
        previous = functional.pad(self._previous, (0, width - self._previous.shape[1]), value=self.start)
        is_new = torch.arange(width, device=tokens.device) == self._position
        self._previous = torch.where(is_new, tokens[:, None], previous)
        logits = self._model(self._source, self._previous).index_select(1, self._position)[:, 0]
        self._position = self._position + 1
        return logits, None

    def keep(self, rows: Tensor) -> None:
        self._source = Padded(self._source.ids[rows], self._source.mask[rows])
        self._previous = self._previous[rows]


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float | Tensor) -> Tensor:
    """Returns the loss, summed over the labels that aren't IGNORED. `logits` is (*labels.shape, vocabulary)."""
    if not isinstance(smoothing, Tensor):
        return functional.cross_entropy(
            logits.flatten(0, -2), labels.flatten(), reduction="sum", label_smoothing=smoothing
        )
    # torch takes the smoothing only as a number, which a compiler would build into its program.
    log_p = logits.float().log_softmax(-1)
    label_log_p = log_p.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    smoothed = label_log_p + smoothing * (log_p.mean(-1) - label_log_p)
    return -smoothed.masked_fill(labels == IGNORED, 0).sum()
