"""Holds a model with its tokenized data, and computes its losses, outputs and scores."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch

from raybench.corpora.dataset import SPLITS, Dataset, Pairs, Split
from raybench.metrics.registry import LOSS, LOSS_SIGNATURE, PADDED_LOSS_SIGNATURE, score_by_direction
from raybench.metrics.texts import Score, Texts
from raybench.models import registry as models
from raybench.models.contract import Example, Ids, MicroBatch, Seq2Seq
from raybench.spec.metric import Metric
from raybench.spec.model import Generate, Model
from raybench.training.accelerators import Accelerator
from raybench.training.batches import count_target_tokens
from raybench.training.memory import MicroBatchLimit
from raybench.training.micro_batches import BatchKind, MicroBatcher
from raybench.training.shapes import BatchShape
from raybench.training.tokens import Examples, target_lengths


class DecodedText(NamedTuple):
    """The model's output for one source."""

    text: str
    capped: bool  # it reached the length limit before it ended


class ModelAndData:
    """A model on its device, and a tokenized dataset. A worker keeps it loaded from one training to the next."""

    def __init__(self, spec: Model, dataset: Dataset, accelerator: Accelerator, model: Seq2Seq | None = None) -> None:
        """Builds the spec's model, unless a loaded `model` is given."""
        self.spec = spec
        self.dataset = dataset
        self.data = dataset.fingerprint_for(system_messages=spec.reads_system_messages)  # as in a recipe
        self.accelerator = accelerator
        self.model = accelerator.adopt(model or models.create(spec, dataset))
        self.examples = {s: Examples(self.model, dataset.splits[s], for_training=s == "train") for s in SPLITS}
        # The test split decides nothing, not even the length of the outputs, unless it is all that there is.
        seen = [self.examples[split] for split in SPLITS if split != "test"]
        if not any(seen):
            seen = [self.examples["test"]]
        self._default_max_new_tokens = self.model.room_for(*target_lengths(seen))
        self._evaluation_limit = MicroBatchLimit(accelerator, "evaluation")
        self._decoding_limit = MicroBatchLimit(accelerator, "decoding")
        self.batcher = MicroBatcher(self.model, accelerator, self.examples, self.with_loss_padding)
        self.loss_on_padding = False  # like the weights, it is set by the current `Trainer`

    def switch_to(self, spec: Model) -> bool:
        """Becomes another spec's model if it can keep what it has loaded, as for another adapter. Says if it did."""
        if spec != self.spec and self.model.switch_to(spec):
            self.spec = spec
            self.accelerator.adopt(self.model)
        return spec == self.spec

    def with_loss_padding(self, examples: Iterable[Example]) -> list[Example]:
        """Returns the examples, with their targets padded if the loss counts padding."""
        return list(map(self.model.with_padding, examples) if self.loss_on_padding else examples)

    def largest_shape(self, rows: int, *splits: Split) -> BatchShape:
        """Returns the largest shape that a batch of `rows` examples from these splits can have."""
        sources, targets = zip(*self.with_loss_padding(self.examples[split].longest for split in splits), strict=True)
        return BatchShape(rows, max(map(len, sources)), max(map(len, targets)))

    def _largest_scored_shape(self, split: Split) -> BatchShape:
        """Returns one shape for validation and test, so that a device that compiles needs one set of programs."""
        splits: list[Split] = [split, "validation", "test"]
        return self.largest_shape(max(len(self.examples[name]) for name in splits), *splits)

    def pieces(self, batch: Sequence[Example]) -> Iterator[MicroBatch]:
        """Yields this worker's shard of a batch from any split, as micro-batches."""
        return self.batcher.micro_batches(batch, BatchKind(SPLITS, len(batch)), self._evaluation_limit)

    def with_output_limit(self, settings: Generate) -> Generate:
        """Returns the settings with `max_new_tokens` filled in from the references' lengths, if it was unset."""
        return settings.model_copy(update={"max_new_tokens": settings.max_new_tokens or self._default_max_new_tokens})

    @torch.no_grad()
    def loss(self, split: Split) -> float:
        """Returns the split's mean loss per target token. Every rank must call it."""
        self.model.eval()
        examples = self.with_loss_padding(self.examples[split])
        total = self._evaluation_limit.run(lambda: self._summed_loss(examples, split).item())
        return sum(self.accelerator.all_gather(total)) / count_target_tokens(examples)

    @torch.no_grad()
    def summed_losses(self, split: Split, parts: Sequence[slice]) -> list[tuple[float, int]]:
        """Returns the summed loss and the target tokens of each part of the split. Every rank must call it."""
        self.model.eval()
        examples = self.with_loss_padding(self.examples[split])
        sums = self._evaluation_limit.run(lambda: [self._summed_loss(examples[part], split) for part in parts])
        own = torch.stack(sums).flatten().tolist() if sums else []  # the host waits once, and not for each part
        totals = map(sum, zip(*self.accelerator.all_gather(own), strict=True))
        return [(total, count_target_tokens(examples[part])) for total, part in zip(totals, parts, strict=True)]

    def target_tokens(self, split: Split) -> int:
        """Counts the tokens over which the split's loss is a mean."""
        return count_target_tokens(self.with_loss_padding(self.examples[split]))

    def _summed_loss(self, examples: Sequence[Example], split: Split) -> torch.Tensor:
        # Validation and test share their shapes, so that a device that compiles needs one set of programs.
        splits = tuple(name for name in SPLITS if name in (split, "validation", "test"))
        kind = BatchKind(splits, max(len(self.examples[name]) for name in splits))
        self.batcher.check_packing(examples, kind, self._evaluation_limit)
        total = self.accelerator.loss_accumulator()
        for micro_batch in self.batcher.micro_batches(examples, kind, self._evaluation_limit):
            total += micro_batch.loss(self.model)
            self.accelerator.end_micro_batch(total)
        return total

    def score(
        self, split: Split, metrics: Sequence[Metric], settings: Generate
    ) -> tuple[dict[str, Score], list[DecodedText]]:
        """Returns each metric's score, and the decoded outputs if any metric needed them.

        The references are the raw text, never decoded labels.
        """
        outputs: list[DecodedText] = []
        groups: dict[str, Texts] = {}
        if any(metric.name != LOSS for metric in metrics):
            outputs = self._generate(split, self.with_output_limit(settings))
            groups = _texts_by_direction(self.dataset.splits[split], outputs, self.accelerator)
        padded = PADDED_LOSS_SIGNATURE.format(width=self.model.most_tokens[1])
        signature = padded if self.loss_on_padding else LOSS_SIGNATURE
        scores = {}
        for metric in metrics:
            if metric.name == LOSS:
                scores[metric.name] = Score(self.loss(split), signature)
            else:
                scores[metric.name] = score_by_direction(metric, groups)
        return scores, outputs

    def _generate(self, split: Split, settings: Generate) -> list[DecodedText]:
        sources = [example.source for example in self.examples[split]]
        largest = self._largest_scored_shape(split)
        if not self.model.takes_language_tags:
            return generate(self.model, sources, settings, self.accelerator, self._decoding_limit, largest)
        outputs: list[DecodedText] = []
        for view in filter(len, self.dataset.splits[split].views):
            self.model.select_direction(view.direction)
            view_sources = sources[len(outputs) : len(outputs) + len(view)]
            outputs += generate(self.model, view_sources, settings, self.accelerator, self._decoding_limit, largest)
        return outputs


def _texts_by_direction(pairs: Pairs, outputs: list[DecodedText], accelerator: Accelerator) -> dict[str, Texts]:
    """Groups the outputs, with their sources and references, by language direction."""
    groups = {}
    texts = (output.text for output in outputs)
    for direction in dict.fromkeys(view.direction for view in pairs.views if len(view)):
        in_direction = list(Pairs([view for view in pairs.views if view.direction == direction]))
        sources = [pair.source.removeprefix(direction.prefix) for pair in in_direction]
        references = [pair.references for pair in in_direction]
        hypotheses = list(islice(texts, len(in_direction)))
        groups[str(direction)] = Texts(
            hypotheses, references, direction.target, sources, accelerator.on_progress, accelerator.placement
        )
    return groups


@torch.no_grad()
def generate(
    model: Seq2Seq,
    sources: list[Ids],
    settings: Generate,
    accelerator: Accelerator,
    limit: MicroBatchLimit | None = None,
    largest: BatchShape | None = None,
) -> list[DecodedText]:
    """Decodes in batches of similar length, and returns the outputs in the sources' order. Every rank must call it."""
    model.eval()
    token_limit = limit or MicroBatchLimit(accelerator, "decoding")
    longest_first = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
    shard = list(accelerator.shard(longest_first))
    done: dict[int, DecodedText] = {}  # by index in `sources`
    if largest is None:
        largest = BatchShape(len(sources), max(map(len, sources), default=0), 0)
    largest_with_beams = BatchShape(largest.rows * settings.width, largest.source, 0)

    def decode_next_batch() -> None:
        accelerator.prepare_shapes(model, largest_with_beams, token_limit.tokens)
        start = len(done)
        size = accelerator.decoding_batch_size(len(sources[shard[start]]), settings, token_limit.tokens)
        indices = shard[start : start + size]
        rows = [sources[index] for index in indices]
        token_limit.record_shape(rows, copies=settings.width)
        for index, output in zip(indices, accelerator.decode(model, rows, settings), strict=True):
            done[index] = DecodedText(model.decode(output.ids), output.capped)

    while len(done) < len(shard):
        token_limit.run(decode_next_batch)
        accelerator.on_progress()
    gathered = {index: text for part in accelerator.all_gather(done) for index, text in part.items()}
    return [gathered[index] for index in range(len(sources))]
